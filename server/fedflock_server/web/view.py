"""All that the page and the report draw. Unlike `Status`, it may change with any release."""

from pydantic import BaseModel

from fedflock_server.state.records import Summary
from fedflock_server.web.completion import outlook
from fedflock_server.web.diagnosis import diagnose
from fedflock_server.web.history import Curve, History, RoundTimeline
from fedflock_server.web.snapshot import FleetSnapshot, TaskSnapshot
from fedflock_server.web.status import DeviceStatus, Status, TaskState

MAX_POINTS = 300
"""Of one task's curve."""
LAPS_AT_ONCE = 8
_MAX_CLASSES = 20
"""The weakest are shown."""


class TaskView(TaskSnapshot):
    name: str
    share_done: float
    points: list[tuple[int, float, float]]
    """Round, time and score."""
    class_count: int
    awaited_count: int


class View(BaseModel):
    name: str
    status: Status
    stopped: bool
    tasks: list[TaskView]
    spent_s: dict[str, float]
    rounds: int
    laps: list[RoundTimeline]
    """The last rounds, and then those under way."""
    refresh_s: float = 1.0


def compose(
    name: str,
    summary: Summary,
    snapshot: FleetSnapshot,
    history: History,
    *,
    live: bool = False,
    page: str | None = None,
) -> View:
    """It fills in the scene, which must be the caller's own."""
    for task in summary.tasks:
        snapshot.tasks.setdefault(task, TaskSnapshot())
    known = {device.id for device in snapshot.devices}
    snapshot.devices += [DeviceStatus(id=id) for id in sorted(history.tallies.keys() - known)]
    for device in snapshot.devices:
        if tally := history.tallies.get(device.id):
            device.rounds, device.rounds_missed = tally.rounds, tally.missed
            device.rounds_ended = tally.ended
    if snapshot.elapsed_s is None and history.rounds:
        snapshot.elapsed_s = max(curve.times_s[-1] for curve in history.curves.values())
    ahead = outlook(summary, snapshot, history)
    status = Status(
        **summary.model_dump(exclude={"tasks"}),
        tasks={
            task: TaskState(**figures.model_dump(), remaining_s=ahead.remaining_s.get(task))
            for task, figures in summary.tasks.items()
        },
        live=live,
        page=page,
        elapsed_s=summary.completion_s or snapshot.elapsed_s or 0.0,
        remaining_s=max(ahead.remaining_s.values(), default=None),
        diagnosis=diagnose(summary, snapshot, history, ahead, live),
        devices=snapshot.devices,
    )
    under_way = [
        lap
        for lap in snapshot.under_way
        if lap.round > len(history.curves.get(lap.task, Curve()).scores)
    ]
    return View(
        name=name,
        status=status,
        stopped=bool(snapshot.stopped) and summary.status == "running",
        tasks=[_task(task, status, snapshot.tasks[task], history) for task in summary.tasks],
        spent_s=history.spent_s,
        rounds=history.rounds,
        laps=[*history.laps(history.rounds, LAPS_AT_ONCE), *under_way],
    )


def _task(name: str, status: Status, snapshot: TaskSnapshot, history: History) -> TaskView:
    curve, classes = history.curves.get(name, Curve()), snapshot.classes
    rounds = len(curve.scores)
    # Counted from the first round, so that the points stay where they are as the curve grows.
    kept = dict.fromkeys([*range(0, rounds, rounds // MAX_POINTS + 1), *range(rounds)[-1:]])
    if len(classes) > _MAX_CLASSES:
        classes = sorted(classes, key=lambda pair: pair[1])[:_MAX_CLASSES]
    return TaskView(
        **dict(snapshot) | {"classes": classes, "awaited": snapshot.awaited[:1]},
        name=name,
        share_done=status.tasks[name].share_done,
        points=[(n + 1, round(curve.times_s[n], 3), curve.scores[n]) for n in kept],
        class_count=len(snapshot.classes),
        awaited_count=len(snapshot.awaited),
    )
