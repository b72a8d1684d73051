"""What the page shows of the fleet, beyond `summary.json` and `rounds.jsonl`.

A run stores its last snapshot when it ends, so that its report can be written again.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from fedflock_common.wire.orders import Transfer
from fedflock_server.state.run_state import DeviceProfile, RunState
from fedflock_server.web.history import RoundTimeline
from fedflock_server.web.status import DeviceStatus

FORMAT = 1
SNAPSHOT_KEY = "scene"
"""The key under which `run.db` holds it."""


class SelectionReason(BaseModel):
    """Why one device was or was not chosen in a round, as the page shows it."""

    id: str
    verdict: str
    facts: str


class SelectionSummary(BaseModel):
    """A task's last selection as the page shows it: counts by verdict, and some examples."""

    round: int
    cluster: int
    counts: dict[str, int]
    devices: list[SelectionReason]


class AwaitedDevice(BaseModel):
    """A device that a round is waiting for."""

    id: str
    doing: str
    for_s: float


class TaskSnapshot(BaseModel):
    """One task's live details for the page: its place in the workflow, selection and problems."""

    after: list[str] = []
    layer: int = 0
    selector: str | None = None
    classes: list[tuple[str, float]] = []
    """Validation accuracy by class."""
    selection: SelectionSummary | None = None
    awaited: list[AwaitedDevice] = []
    """The longest wait first."""
    starved: bool = False
    """No device that has its data is available."""
    problem: str | None = None
    """Why it failed, or why devices are failing at its first round."""


class FleetSnapshot(BaseModel):
    """The state of every device and task at one moment, for the page and the report."""

    format: int = FORMAT
    elapsed_s: float | None = None
    """None until training starts."""
    stopped: str | None = None
    """Why the run broke off, if the summary says that it is still running."""
    expected: int = 0
    """How many devices the workflow expects."""
    clusters: int = 1
    layers: bool = False
    tasks: dict[str, TaskSnapshot] = {}
    devices: list[DeviceStatus] = []
    under_way: list[RoundTimeline] = []


def snapshot_of(
    settings: Mapping[str, Any], state: RunState, classes: Mapping[str, Sequence[str]]
) -> FleetSnapshot:
    """A snapshot from the saved state alone. `settings` is the workflow as it is stored."""
    tasks: dict[str, TaskSnapshot] = {}
    for name, spec in settings["tasks"].items():  # parents come first
        score = state.tasks[name].validation if name in state.tasks else None
        names = classes.get(name)
        tasks[name] = TaskSnapshot(
            after=spec["after"],
            layer=max((tasks[parent].layer + 1 for parent in spec["after"]), default=0),
            selector=spec["selector"]["name"],
            classes=[
                (names[number] if names else f"class {number}", accuracy)
                for number, accuracy in enumerate(score.class_accuracies if score else [])
                if accuracy is not None
            ],
        )
    # Speeds compare only within one task, so all are given for the one that started last.
    order = sorted(state.tasks, key=lambda name: -(state.tasks[name].started_s or 0))
    return FleetSnapshot(
        elapsed_s=None if state.origin_s is None else max(0, state.elapsed(state.clock_s)),
        expected=max(settings["fleet"]["devices"], settings["min_devices"]),
        clusters=state.cluster_count or 1,
        layers=settings["layers"],
        tasks=tasks,
        devices=[
            _measured(id, device, state.clusters.get(id), order)
            for id, device in sorted(state.devices.copy().items())
        ],
    )


def _measured(
    id: str, device: DeviceProfile, cluster: int | None, tasks: Sequence[str]
) -> DeviceStatus:
    shards = device.shards
    pace = next((shards[task].seconds_per_sample[0] for task in tasks if task in shards), 0)
    return DeviceStatus(
        id=id,
        state="idle" if device.connected else "away",
        cluster=cluster,
        samples_per_second=round(1 / pace, 2) if pace else None,
        uplink_bits_per_second=_rate(device.up.last),
        downlink_bits_per_second=_rate(device.down.last),
    )


def _rate(transfer: Transfer | None) -> float | None:
    return round(8 * transfer.size / transfer.seconds) if transfer and transfer.seconds else None
