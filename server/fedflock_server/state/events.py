"""What a driver tells the coordinator."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fedflock_common.models.score import Score
from fedflock_common.wire.orders import Report, ShardSummary
from fedflock_server.scheduling import Policy


@dataclass(frozen=True)
class Joined:
    device: str
    shards: Mapping[str, ShardSummary]
    """By task. Only tasks for which it has samples."""
    order: int | None = None
    """The order that it is still working on, after a reconnect."""


@dataclass(frozen=True)
class Expected:
    """The fleet has been gathered already, to agree on its data. These are about to join."""

    devices: frozenset[str]


@dataclass(frozen=True)
class Left:
    device: str


@dataclass(frozen=True)
class Heard:
    """A sign of life: a heartbeat, or a piece of a model."""

    device: str
    bytes_up: int = 0
    bytes_down: int = 0


@dataclass(frozen=True)
class Reported:
    """If training is reported done, the driver holds the update and has checked it."""

    device: str
    report: Report


@dataclass(frozen=True)
class Averaged:
    """Orders now carry the new model. The server is scoring it, and `Evaluated` will follow."""

    task: str


@dataclass(frozen=True, kw_only=True)
class Evaluated:
    """The answer to `Aggregate`."""

    task: str
    validation: Score | None
    """None if the server has no data. If its loss is not finite, the earlier model was kept."""
    test: Score | None = None
    appraisals: Mapping[str, Sequence[float]] = field(default_factory=dict)


@dataclass(frozen=True)
class PolicyTrained:
    """The answer to `TrainPolicy`."""

    policy: Policy


@dataclass(frozen=True)
class TimePassed:
    """Due at `Coordinator.wake_s`, and harmless at any other time."""


Event = (
    Expected | Joined | Left | Heard | Reported | Averaged | Evaluated | PolicyTrained | TimePassed
)
