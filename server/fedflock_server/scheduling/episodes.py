"""Simulates many scheduling episodes at once, and builds the policy's observations.

An action starts a ready task on an idle cluster, or waits for the next task to end. Training and
real scheduling both use this module, so the policy sees the same features in each.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from fedflock_server.scheduling.problem import (
    SHORTEST_S,
    Flags,
    Floats,
    ScheduleState,
    SchedulingProblem,
)

Indices = NDArray[np.intp]

# A step considers at most this many (task, cluster) pairs, which bounds its cost on wide problems.
MAX_CANDIDATES = 24
FEATURES = 14
WAIT = -1


@dataclass(frozen=True)
class Observation:
    """What the scheduling policy sees at one step, with a row for each episode."""

    actions: Indices  # task * clusters + cluster; the last column, here and in `mask`, is WAIT
    mask: Flags
    features: NDArray[np.float32]  # episodes x candidates x FEATURES
    context: NDArray[np.float32]
    bound_s: Floats  # a lower bound on the predicted time still needed


class EpisodeBatch:
    """Simulated executions of a scheduling problem, stepped together for the PPO policy.

    Each has a matrix in `predicted`, which the policy sees. Tasks take `actual`, at first a copy.
    """

    def __init__(
        self, problem: SchedulingProblem, situation: ScheduleState, predicted: Floats
    ) -> None:
        count, tasks, self.clusters = predicted.shape
        self._situation = situation
        self._unstarted = problem.waiting_tasks(situation)
        self._needs = problem.precedence()[0].T.astype(np.float32)
        self.predicted = np.maximum(predicted, SHORTEST_S)
        self.actual = self.predicted.copy()

        self._best = np.where(self._unstarted, self.predicted.min(axis=2), 0)
        self._path = problem.upward_ranks(self._best)
        self._rank = problem.mean_ranks(self.predicted, self._unstarted)
        self._regret = self.predicted - self._best[..., None]
        # Each task's work is divided among the clusters on which it runs about fastest.
        share = (self._best[..., None] / self.predicted) ** 6
        self._work = self._best[..., None] * share / np.maximum(share.sum(2, keepdims=True), 1)

        self.now = np.zeros(count)
        self.waiting = np.zeros((count, tasks), dtype=np.bool_)
        self._unfinished = np.zeros((count, tasks), dtype=np.bool_)
        # These three are indexed by episode and cluster. An idle cluster's task is -1.
        self._task = np.zeros((count, self.clusters), dtype=np.intp)
        self._predicted_end = np.zeros((count, self.clusters))
        self._actual_end = np.zeros((count, self.clusters))
        self.restart(np.ones(count, dtype=np.bool_))

    @property
    def done(self) -> Flags:
        return np.asarray(~self._unfinished.any(axis=1))

    def restart(self, rows: Flags) -> None:
        self.now[rows] = self._predicted_end[rows] = 0
        self.waiting[rows] = self._unfinished[rows] = self._unstarted
        self._task[rows], self._actual_end[rows] = -1, np.inf
        for task, running in self._situation.running.items():
            where = rows, running.cluster
            self._unfinished[rows, task] = True
            self._task[where] = task
            self._predicted_end[where] = self._actual_end[where] = running.planned_s
        if self._situation.running:
            self._skip_forced_waits()

    def step(self, actions: Indices) -> None:
        """Take one action in each episode, and advance it to its next decision or its end."""
        rows = np.flatnonzero(actions != WAIT)
        task, cluster = np.divmod(actions[rows], self.clusters)
        self.waiting[rows, task] = False
        self._task[rows, cluster] = task
        self._predicted_end[rows, cluster] = self.now[rows] + self.predicted[rows, task, cluster]
        self._actual_end[rows, cluster] = self.now[rows] + self.actual[rows, task, cluster]
        self._wait((actions == WAIT) & ~self.done)
        self._skip_forced_waits()

    def _wait(self, rows: Flags) -> None:
        self.now[rows] = self._actual_end[rows].min(axis=1)
        row, cluster = np.nonzero(self._actual_end <= self.now[:, None])
        self._unfinished[row, self._task[row, cluster]] = False
        self._task[row, cluster] = -1
        self._predicted_end[row, cluster], self._actual_end[row, cluster] = 0, np.inf

    def _skip_forced_waits(self) -> None:
        while (forced := ~self._startable().any(axis=(1, 2)) & ~self.done).any():
            self._wait(forced)

    def _independent_of(self, others: Flags) -> Flags:
        """Return a mask of the waiting tasks that depend on none of `others`."""
        return np.asarray(self.waiting & (others.astype(np.float32) @ self._needs == 0))

    def _startable(self) -> Flags:
        ready, idle = self._independent_of(self._unfinished), self._task < 0
        return np.asarray(ready[..., None] & idle[:, None] & np.isfinite(self.predicted))

    def observe(self) -> Observation:
        """Build the features. Times are relative to the waiting tasks' mean best time."""
        count, clusters = self._task.shape
        every = np.arange(count)[:, None]
        ready, idle = self._independent_of(self._unfinished), self._task < 0
        left = np.maximum(self._predicted_end - self.now[:, None], 0)
        work = (self._best * self.waiting).sum(axis=1)
        unit = np.maximum(work / np.maximum(self.waiting.sum(axis=1), 1), SHORTEST_S)

        after = self._path - self._best
        running_path = left + after[every, self._task] * ~idle
        path = np.maximum((self._path * self.waiting).max(axis=1), running_path.max(axis=1))
        load = (work + left.sum(axis=1)) / clusters
        bound = np.maximum(path, load)
        demand = left + (self.waiting[:, None] @ self._work)[:, 0]
        next_end = np.where(idle, left.max(axis=1, keepdims=True), left).min(axis=1)

        priority = np.where(self._startable(), self._rank[..., None] - self._regret, -np.inf)
        priority = priority.reshape(count, -1)
        candidates = np.argsort(-priority, axis=1, kind="stable")[:, :MAX_CANDIDATES]
        valid = np.isfinite(priority[every, candidates])
        row = np.nonzero(valid)[0]
        task, cluster = np.divmod(candidates[valid], clusters)
        each = np.arange(len(row))

        seconds = self.predicted[row, task, cluster]
        elsewhere = left[row] + self.predicted[row, task]
        elsewhere[each, cluster] = np.inf
        # The longest path through another task that wants this cluster and would be held up.
        competing = self._path[row] - 2 * self._regret[row, :, cluster]
        competing[each, task] = -np.inf
        upcoming = self._independent_of(self.waiting) & ~ready
        times = [
            seconds,
            self._regret[row, task, cluster],
            seconds - elsewhere.min(axis=1),
            seconds - next_end[row],
            seconds + after[row, task] - bound[row],
            self._path[row, task] - path[row],
            self._rank[row, task] - (self._rank * ready).max(axis=1)[row],
            demand[row, cluster] - self._work[row, task, cluster] + seconds - bound[row],
            seconds + np.where(ready[row], competing, -np.inf).max(axis=1) - bound[row],
            seconds + np.where(upcoming[row], competing, -np.inf).max(axis=1) - bound[row],
            (path - load)[row],
            next_end[row],
        ]
        counts = [ready.sum(axis=1)[row] / clusters, idle.sum(axis=1)[row] / clusters]
        features = np.zeros((*candidates.shape, FEATURES), dtype=np.float32)
        features[valid] = _squash(np.vstack([2 * np.array(times) / unit[row], *counts]).T)

        spans = np.column_stack([left, demand - bound[:, None], path - load]) / unit[:, None]
        return Observation(
            actions=np.column_stack([candidates, np.full(count, WAIT)]),
            mask=np.column_stack([valid, ~idle.all(axis=1) | self.done]),
            features=features,
            context=np.hstack([self.waiting, ready, _squash(spans)], dtype=np.float32),
            bound_s=bound,
        )


def _squash(values: Floats) -> Floats:
    """Compress values: linear near 0, logarithmic beyond, and finite even for infinite input."""
    return np.arcsinh(np.clip(values, -20, 20))
