"""The game that the policy plays, many copies at once, and what the policy sees of it.

A move starts a ready task on an idle cluster, or waits for the next task to end. Training and
real assignments both go through this module, so the policy sees the same features in each.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedflock_server.scheduling.problem import (
    SHORTEST_S,
    Flags,
    Floats,
    Indices,
    Problem,
    Situation,
    mean_seconds,
    precedence,
    upward_ranks,
    waiting_tasks,
)

# The most (task, cluster) pairs on offer in a move, so that its cost is bounded on wide problems.
OFFERS = 24
FEATURES = 14
WAIT = -1


@dataclass(frozen=True)
class View:
    """A row for each episode. The last column of `moves` and `legal` is WAIT."""

    moves: Indices  # task * clusters + cluster
    legal: Flags
    features: NDArray[np.float32]  # episodes x offers x FEATURES
    context: NDArray[np.float32]
    bound_s: Floats  # a lower bound on the predicted time still needed


class Episodes:
    """Runs of `problem` from `situation`, one for each matrix in `predicted`.

    The policy sees `predicted`; tasks really take `actual`, which starts as a copy of it.
    """

    def __init__(self, problem: Problem, situation: Situation, predicted: Floats) -> None:
        count, tasks, self.clusters = predicted.shape
        self._situation = situation
        self._to_do = waiting_tasks(problem, situation)
        self._needs = precedence(problem)[0].T.astype(np.float32)
        self.predicted = np.maximum(predicted, SHORTEST_S)
        self.actual = self.predicted.copy()

        self._best = np.where(self._to_do, self.predicted.min(axis=2), 0)
        self._path = upward_ranks(problem, self._best)
        self._rank = upward_ranks(problem, mean_seconds(self.predicted) * self._to_do)
        self._regret = self.predicted - self._best[..., None]
        # Each task's work, shared among the clusters that are about its fastest.
        share = (self._best[..., None] / self.predicted) ** 6
        self._work = self._best[..., None] * share / np.maximum(share.sum(2, keepdims=True), 1)

        self.now = np.zeros(count)
        self.waiting = np.zeros((count, tasks), dtype=np.bool_)
        self._unfinished = np.zeros((count, tasks), dtype=np.bool_)
        # By cluster: its task (-1 if idle), when that is predicted to end, and when it will.
        self._task = np.zeros((count, self.clusters), dtype=np.intp)
        self._due = np.zeros((count, self.clusters))
        self._ends = np.zeros((count, self.clusters))
        self.restart(np.ones(count, dtype=np.bool_))

    @property
    def over(self) -> Flags:
        return np.asarray(~self._unfinished.any(axis=1))

    def restart(self, rows: Flags) -> None:
        self.now[rows] = self._due[rows] = 0
        self.waiting[rows] = self._unfinished[rows] = self._to_do
        self._task[rows], self._ends[rows] = -1, np.inf
        for task, running in self._situation.running.items():
            where = rows, running.cluster
            self._unfinished[rows, task] = True
            self._task[where] = task
            self._due[where] = self._ends[where] = running.planned_s
        if self._situation.running:
            self._skip_forced_waits()

    def play(self, moves: Indices) -> None:
        """Make a move in each episode, and go on to its next choice or its end."""
        rows = np.flatnonzero(moves != WAIT)
        task, cluster = np.divmod(moves[rows], self.clusters)
        self.waiting[rows, task] = False
        self._task[rows, cluster] = task
        self._due[rows, cluster] = self.now[rows] + self.predicted[rows, task, cluster]
        self._ends[rows, cluster] = self.now[rows] + self.actual[rows, task, cluster]
        self._wait((moves == WAIT) & ~self.over)
        self._skip_forced_waits()

    def _wait(self, rows: Flags) -> None:
        self.now[rows] = self._ends[rows].min(axis=1)
        row, cluster = np.nonzero(self._ends <= self.now[:, None])
        self._unfinished[row, self._task[row, cluster]] = False
        self._task[row, cluster], self._due[row, cluster], self._ends[row, cluster] = -1, 0, np.inf

    def _skip_forced_waits(self) -> None:
        while (forced := ~self._startable().any(axis=(1, 2)) & ~self.over).any():
            self._wait(forced)

    def _clear_of(self, others: Flags) -> Flags:
        """The waiting tasks that need none of `others`."""
        return np.asarray(self.waiting & (others.astype(np.float32) @ self._needs == 0))

    def _startable(self) -> Flags:
        ready, idle = self._clear_of(self._unfinished), self._task < 0
        return np.asarray(ready[..., None] & idle[:, None] & np.isfinite(self.predicted))

    def view(self) -> View:
        """Times are in units of a waiting task's mean best time: a common factor cancels."""
        count, clusters = self._task.shape
        every = np.arange(count)[:, None]
        ready, idle = self._clear_of(self._unfinished), self._task < 0
        left = np.maximum(self._due - self.now[:, None], 0)
        work = (self._best * self.waiting).sum(axis=1)
        unit = np.maximum(work / np.maximum(self.waiting.sum(axis=1), 1), SHORTEST_S)

        after = self._path - self._best
        running_path = left + after[every, self._task] * ~idle
        path = np.maximum((self._path * self.waiting).max(axis=1), running_path.max(axis=1))
        load = (work + left.sum(axis=1)) / clusters
        bound = np.maximum(path, load)
        demand = left + (self.waiting[:, None] @ self._work)[:, 0]
        next_end = np.where(idle, left.max(axis=1, keepdims=True), left).min(axis=1)

        promise = np.where(self._startable(), self._rank[..., None] - self._regret, -np.inf)
        promise = promise.reshape(count, -1)
        offers = np.argsort(-promise, axis=1, kind="stable")[:, :OFFERS]
        offered = np.isfinite(promise[every, offers])
        row = np.nonzero(offered)[0]
        task, cluster = np.divmod(offers[offered], clusters)
        each = np.arange(len(row))

        seconds = self.predicted[row, task, cluster]
        elsewhere = left[row] + self.predicted[row, task]
        elsewhere[each, cluster] = np.inf
        # The longest path through another task that wants this cluster and would be held up.
        rivals = self._path[row] - 2 * self._regret[row, :, cluster]
        rivals[each, task] = -np.inf
        upcoming = self._clear_of(self.waiting) & ~ready
        times = [
            seconds,
            self._regret[row, task, cluster],
            seconds - elsewhere.min(axis=1),
            seconds - next_end[row],
            seconds + after[row, task] - bound[row],
            self._path[row, task] - path[row],
            self._rank[row, task] - (self._rank * ready).max(axis=1)[row],
            demand[row, cluster] - self._work[row, task, cluster] + seconds - bound[row],
            seconds + np.where(ready[row], rivals, -np.inf).max(axis=1) - bound[row],
            seconds + np.where(upcoming[row], rivals, -np.inf).max(axis=1) - bound[row],
            (path - load)[row],
            next_end[row],
        ]
        counts = [ready.sum(axis=1)[row] / clusters, idle.sum(axis=1)[row] / clusters]
        features = np.zeros((*offers.shape, FEATURES), dtype=np.float32)
        features[offered] = _squash(np.vstack([2 * np.array(times) / unit[row], *counts]).T)

        spans = np.column_stack([left, demand - bound[:, None], path - load]) / unit[:, None]
        return View(
            moves=np.column_stack([offers, np.full(count, WAIT)]),
            legal=np.column_stack([offered, ~idle.all(axis=1) | self.over]),
            features=features,
            context=np.hstack([self.waiting, ready, _squash(spans)], dtype=np.float32),
            bound_s=bound,
        )


def _squash(values: Floats) -> Floats:
    """Linear near 0, logarithmic beyond, and finite even for "no cluster" or "no rival"."""
    return np.arcsinh(np.clip(values, -20, 20))
