"""When each task will finish, going by its recent rounds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, linear_regression

from fedflock_server.coordinator.forecast import GUESSED_ROUNDS
from fedflock_server.state.records import Summary, TaskSummary
from fedflock_server.web.history import Curve, History
from fedflock_server.web.snapshot import FleetSnapshot

_RECENT = 10


@dataclass(frozen=True)
class CompletionEstimate:
    remaining_s: dict[str, float]
    """By task that has not ended. Empty until a round has been timed."""
    longest_s: float
    """If every task ran to its `max_rounds`."""
    doubtful: list[str]
    """Tasks that will not reach their targets at the present rate."""


def outlook(summary: Summary, snapshot: FleetSnapshot, history: History) -> CompletionEstimate:
    tasks = {name: t for name, t in summary.tasks.items() if t.status in ("waiting", "running")}
    paces = {
        name: fmean(curve.durations_s[-_RECENT:])
        for name, curve in history.curves.items()
        if curve.durations_s
    }
    if not (tasks and paces):
        return CompletionEstimate({}, 0, [])
    reached = [t.rounds for t in summary.tasks.values() if t.status == "completed" and _aim(t)]
    usual_rounds, usual_pace = fmean(reached or [GUESSED_ROUNDS]), fmean(paces.values())
    likely, longest, doubtful = {}, {}, []
    for name, task in tasks.items():
        allowed, pace = max(1, task.max_rounds - task.rounds), paces.get(name, usual_pace)
        needed = _rounds_needed(task, history.curves.get(name, Curve()), usual_rounds)
        if _aim(task) and needed > allowed and task.rounds >= _RECENT:
            doubtful.append(name)
        likely[name], longest[name] = pace * math.ceil(min(needed, allowed)), pace * allowed
    longest_s = max(_finishes(longest, tasks, snapshot).values())
    return CompletionEstimate(_finishes(likely, tasks, snapshot), longest_s, doubtful)


def _aim(task: TaskSummary) -> float | None:
    return task.standing[1]


def _rounds_needed(task: TaskSummary, curve: Curve, usual_rounds: float) -> float:
    """By a line through the last quarter of its scores."""
    if (target := _aim(task)) is None:
        return math.inf
    recent = curve.scores[-min(max(6, len(curve.scores) // 4), 500) :]
    if len(recent) < 3:
        return max(1, usual_rounds - len(recent))
    sign = -1 if task.metric == "error" else 1
    gain = sign * linear_regression(range(len(recent)), recent).slope
    return max(1, sign * (target - recent[-1]) / gain) if gain > 1e-12 else math.inf


def _finishes(
    work_s: Mapping[str, float], tasks: Mapping[str, TaskSummary], snapshot: FleetSnapshot
) -> dict[str, float]:
    """Each task waits for its parents, and then for the first cluster that is free."""
    finish = {name: work_s[name] for name, task in tasks.items() if task.status == "running"}
    free = [*finish.values(), *[0.0] * (snapshot.clusters - len(finish))]
    layer = {name: snapshot.tasks[name].layer for name in tasks}
    for name in sorted(tasks.keys() - finish.keys(), key=lambda name: (layer[name], name)):
        earlier = [other for other in finish if snapshot.layers and layer[other] < layer[name]]
        waits = (finish.get(other, 0.0) for other in (*snapshot.tasks[name].after, *earlier))
        free.sort()
        finish[name] = free[0] = max([free[0], *waits]) + work_s[name]
    return finish
