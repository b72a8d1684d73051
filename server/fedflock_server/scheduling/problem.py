"""The scheduler's vocabulary: what is to be done, how far it has got, and what to start."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from fedflock_common.errors import InputError

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Indices = NDArray[np.intp]

MAX_TASKS = 64
MAX_CLUSTERS = 64
# Nothing is planned to take less, so a plan's "at time 0" always means "right now".
SHORTEST_S = 1e-6
LONGEST_S = 1e8


@dataclass(frozen=True)
class Problem:
    """Tasks are indices in a topological order. A cluster runs one task at a time."""

    parents: tuple[tuple[int, ...], ...]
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


@dataclass(frozen=True)
class Running:
    cluster: int
    remaining_s: float  # predicted; zero or less for a task that is overdue

    @property
    def planned_s(self) -> float:
        """`remaining_s`, made positive and finite: the task has not ended, and it will."""
        return min(max(self.remaining_s, SHORTEST_S), LONGEST_S)


@dataclass(frozen=True)
class Situation:
    done: frozenset[int] = frozenset()  # ended in any way
    running: Mapping[int, Running] = field(default_factory=dict)  # by task


@dataclass(frozen=True)
class Placement:
    task: int
    cluster: int
    by: str


@dataclass(frozen=True)
class Slot:
    """A task's place in a plan, in seconds from now."""

    task: int
    cluster: int
    start_s: float
    end_s: float


def makespan(plan: list[Slot]) -> float:
    return max((slot.end_s for slot in plan), default=0.0)


def waiting_tasks(problem: Problem, situation: Situation) -> Flags:
    """The tasks yet to start, less those that no cluster can run and their descendants."""
    waiting = np.zeros(len(problem.parents), dtype=np.bool_)
    begun = situation.done | situation.running.keys()
    for task, parents in enumerate(problem.parents):
        if task not in begun and np.isfinite(problem.seconds[task]).any():
            waiting[task] = all(waiting[parent] or parent in begun for parent in parents)
    return waiting


def precedence(problem: Problem) -> tuple[Flags, list[int]]:
    """`needs[task, other]`, true if `task` waits for `other`, and an order that respects it."""
    needs = np.zeros((len(problem.parents),) * 2, dtype=np.bool_)
    depth = np.zeros(len(needs), dtype=np.intp)
    for task, parents in enumerate(problem.parents):
        needs[task, list(parents)] = True
        depth[task] = max((depth[parent] + 1 for parent in parents), default=0)
    if problem.layers:
        needs = depth[:, None] > depth
    return needs, np.argsort(depth, kind="stable").tolist()


def mean_seconds(seconds: Floats) -> Floats:
    """Each task's mean time over the clusters that can run it; 0 if there are none."""
    finite = np.isfinite(seconds)
    mean: Floats = np.where(finite, seconds, 0).sum(axis=-1) / np.maximum(finite.sum(axis=-1), 1)
    return mean


def upward_ranks(problem: Problem, cost: Floats) -> Floats:
    """The costliest path from each task, itself included. The last axis of `cost` is the task."""
    needs, order = precedence(problem)
    rank = cost.copy()
    for task in reversed(order):
        rank[..., task] += (rank * needs[:, task]).max(axis=-1)
    return rank
