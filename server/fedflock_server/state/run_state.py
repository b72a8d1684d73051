"""All that a run must remember to go on after a restart. It is saved with every commit."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import AliasChoices, Field, TypeAdapter

from fedflock_common.models.score import Score
from fedflock_common.wire.orders import ShardSummary, Transfer
from fedflock_server.rounds.selection_record import SelectionRecord
from fedflock_server.state.records import TaskStatus

_SHARDS_KEY = AliasChoices("shards", "holdings")  # format 1 stored the second


@dataclass
class LinkMeasurements:
    """One direction of a device's link."""

    last: Transfer | None = None
    best: Transfer | None = None


@dataclass
class DeviceProfile:
    shards: Annotated[dict[str, ShardSummary], Field(validation_alias=_SHARDS_KEY)]
    down: LinkMeasurements = field(default_factory=LinkMeasurements)
    up: LinkMeasurements = field(default_factory=LinkMeasurements)
    measurements: int = 0
    times_late: int = 0
    """In a row. Each doubles its next deadline."""
    connected: bool = False


@dataclass
class ParticipationHistory:
    """One device's committed part in one task."""

    times_chosen: int = 0
    last_round: int | None = None
    loss: float | None = None
    rms_loss: float | None = None
    loss_before: float | None = None


@dataclass
class TaskProgress:
    """One task's committed rounds."""

    status: TaskStatus = "waiting"
    cluster: int | None = None
    assigned_by: str | None = None
    started_s: float | None = None
    finished_s: float | None = None
    accuracies: list[float] = field(default_factory=list)
    """`Task.standing` after each round."""
    durations_s: list[float] = field(default_factory=list)
    validation: Score | None = None
    test: Score | None = None
    history: dict[str, ParticipationHistory] = field(default_factory=dict)
    selector_memory: dict[str, Any] | None = None

    @property
    def rounds(self) -> int:
        return len(self.accuracies)

    @property
    def ended(self) -> bool:
        return self.status not in ("waiting", "running")


@dataclass
class RunState:
    clock_s: float = 0.0
    """The driver's clock goes on from here after a restart."""
    origin_s: float | None = None
    """When planning began, on that clock. Times in records and in `TaskProgress` count from it."""
    devices: dict[str, DeviceProfile] = field(default_factory=dict)
    clusters: dict[str, int] = field(default_factory=dict)
    cluster_count: int = 0
    tasks: dict[str, TaskProgress] = field(default_factory=dict)
    bytes_up: int = 0
    bytes_down: int = 0

    def __post_init__(self) -> None:
        self.decisions: dict[str, SelectionRecord] = {}
        """Each task's last. They are only shown, and so are no field, and are not saved."""

    def elapsed(self, now: float) -> float:
        return round(now - (self.origin_s or 0.0), 6)


STATE_JSON = TypeAdapter(RunState)
