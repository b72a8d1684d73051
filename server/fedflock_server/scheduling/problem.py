"""The scheduler's inputs and outputs, which HEFT and PPO share."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedflock_common.errors import InputError

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]

MAX_TASKS = 64
MAX_CLUSTERS = 64
# No task is planned to take less than this, so a plan's "at time 0" always means "right now".
SHORTEST_S = 1e-6
LONGEST_S = 1e8


@dataclass(frozen=True)
class RunningTask:
    """The cluster that a running task has to itself, and the task's predicted remaining time."""

    cluster: int
    remaining_s: float  # predicted; zero or less for a task that is overdue

    @property
    def planned_s(self) -> float:
        """`remaining_s`, clamped to be positive and finite because the task is still running."""
        return min(max(self.remaining_s, SHORTEST_S), LONGEST_S)


@dataclass(frozen=True)
class ScheduleState:
    """The progress that the scheduler plans from: which tasks have ended and which are running."""

    done: frozenset[int] = frozenset()  # ended in any way
    running: Mapping[int, RunningTask] = field(default_factory=dict)  # by task


@dataclass(frozen=True)
class SchedulingProblem:
    """A scheduling problem: a task graph, and each task's predicted time on each cluster."""

    parents: tuple[tuple[int, ...], ...]  # tasks are numbered in a topological order
    seconds: Floats  # tasks x clusters; inf where the cluster cannot run the task
    layers: bool = False  # A-CoDa Eq. 52: a task also waits for every shallower task

    def __post_init__(self) -> None:
        shape = self.seconds.shape
        if len(shape) != 2 or shape[0] != len(self.parents):
            raise ValueError(f"{len(self.parents)} tasks need a row of seconds each, not {shape}")
        if not (1 <= shape[0] <= MAX_TASKS and 1 <= shape[1] <= MAX_CLUSTERS):
            raise InputError(
                f"the scheduler takes 1 to {MAX_TASKS} tasks and 1 to {MAX_CLUSTERS} clusters, "
                f"not {shape[0]} and {shape[1]}"
            )
        if not (self.seconds >= 0).all():
            raise ValueError("predicted seconds must not be negative or NaN")
        for task, parents in enumerate(self.parents):
            if not all(0 <= parent < task for parent in parents):
                raise ValueError(f"task {task} must come after its parents {parents}")

    def waiting_tasks(self, situation: ScheduleState) -> Flags:
        """Return a mask of the unstarted tasks, except unrunnable ones and their descendants."""
        waiting = np.zeros(len(self.parents), dtype=np.bool_)
        begun = situation.done | situation.running.keys()
        for task, parents in enumerate(self.parents):
            if task not in begun and np.isfinite(self.seconds[task]).any():
                waiting[task] = all(waiting[parent] or parent in begun for parent in parents)
        return waiting

    def precedence(self) -> tuple[Flags, list[int]]:
        """Return a mask `needs[task, other]` of who waits for whom, and a topological order."""
        needs = np.zeros((len(self.parents),) * 2, dtype=np.bool_)
        depth = np.zeros(len(needs), dtype=np.intp)
        for task, parents in enumerate(self.parents):
            needs[task, list(parents)] = True
            depth[task] = max((depth[parent] + 1 for parent in parents), default=0)
        if self.layers:
            needs = depth[:, None] > depth
        return needs, np.argsort(depth, kind="stable").tolist()

    def upward_ranks(self, cost: Floats) -> Floats:
        """Return the cost of the longest path that starts at each task, the last axis of `cost`."""
        needs, order = self.precedence()
        rank = cost.copy()
        for task in reversed(order):
            rank[..., task] += (rank * needs[:, task]).max(axis=-1)
        return rank

    def mean_ranks(self, seconds: Floats, waiting: Flags) -> Floats:
        """Return HEFT's upward ranks: a waiting task costs its mean time where it can run."""
        finite = np.isfinite(seconds)
        mean = np.where(finite, seconds, 0).sum(axis=-1) / np.maximum(finite.sum(axis=-1), 1)
        return self.upward_ranks(mean * waiting)


@dataclass(frozen=True)
class Placement:
    """The scheduler's decision to start a task on a cluster now, and the method that made it."""

    task: int
    cluster: int
    by: str


@dataclass(frozen=True)
class ScheduledTask:
    """One entry of a schedule: a task, its cluster, and its start and end in seconds from now."""

    task: int
    cluster: int
    start_s: float
    end_s: float


def makespan(plan: list[ScheduledTask]) -> float:
    return max((slot.end_s for slot in plan), default=0.0)
