"""The shortest possible makespan of a scheduling problem, by best-first branch and bound."""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf

import numpy as np
from scipy.optimize import linprog

from fedflock_server.scheduling.heft import plan_heft
from fedflock_server.scheduling.problem import ScheduleState, SchedulingProblem, makespan

# The last (start, task) placed, each task's end (0 until placed), when each cluster is free.
Node = tuple[tuple[float, int], tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class Bound:
    seconds: float
    exact: bool  # False: the search ran out of nodes, and `seconds` is only a lower bound


def optimum(problem: SchedulingProblem, max_nodes: int = 100_000) -> Bound:
    """Every task must take a positive time, and a finite one on some cluster."""
    search = _Search(problem)
    tasks, clusters = problem.seconds.shape
    heft_s = makespan(plan_heft(problem, ScheduleState()))
    root: Node = ((0.0, -1), (0.0,) * tasks, (0.0,) * clusters)
    # Among equal bounds, the node with the fewest tasks left comes first.
    heap = [(search.bound(root), tasks, root)]
    for _ in range(max_nodes):
        if not heap:
            return Bound(heft_s, exact=True)
        bound, left, node = heapq.heappop(heap)
        if left == 0:
            return Bound(max(node[1]), exact=True)
        for child in search.children(node):
            if (child_bound := max(bound, round(search.bound(child), 9))) < heft_s - 1e-8:
                heapq.heappush(heap, (child_bound, left - 1, child))
    return Bound(heap[0][0], exact=False) if heap else Bound(heft_s, exact=True)


class _Search:
    """Tasks are placed in order of (start, index), so each schedule is met once."""

    def __init__(self, problem: SchedulingProblem) -> None:
        needs, self.order = problem.precedence()
        self.needs = [np.flatnonzero(row).tolist() for row in needs]
        self.options = [
            [(cluster, seconds) for cluster, seconds in enumerate(row) if seconds < inf]
            for row in problem.seconds.tolist()
        ]
        self.weights = _cluster_weights(problem)
        self.work = (problem.seconds * self.weights).min(axis=1).tolist()
        best = problem.seconds.min(axis=1)
        self.after = (problem.upward_ranks(best) - best).tolist()

    def children(self, node: Node) -> Iterator[Node]:
        last, ends, free = node
        moves = []
        for task, needs in enumerate(self.needs):
            if not ends[task] and all(ends[other] for other in needs):
                ready = max((ends[other] for other in needs), default=0.0)
                for cluster, seconds in self.options[task]:
                    start = max(ready, free[cluster])
                    moves.append((start + seconds, start, task, cluster))
        # If a whole task fits before a move starts, placing that one first is no worse.
        first_end = min(moves)[0]
        for end, start, task, cluster in moves:
            if start < first_end and (start, task) > last:
                yield (
                    (start, task),
                    (*ends[:task], end, *ends[task + 1 :]),
                    (*free[:cluster], end, *free[cluster + 1 :]),
                )

    def bound(self, node: Node) -> float:
        """The greater of the longest path and the weighted work that is left after some time."""
        (now, _), ends = node[0], list(node[1])
        free = [max(time, now) for time in node[2]]
        releases = []
        for task in self.order:
            if not ends[task]:
                ready = max([ends[other] for other in self.needs[task]], default=0.0)
                ends[task] = min([max(ready, free[c]) + s for c, s in self.options[task]])
                releases.append((ready, task))
        bound, work, after = max(ends), 0.0, inf
        for ready, task in sorted(releases, reverse=True):
            work, after = work + self.work[task], min(after, self.after[task])
            # A cluster that is busy past the end of these tasks does not hold them up, so the
            # time that follows them counts only where the clusters' own starts do not.
            start = sum([w * max(ready, time) for w, time in zip(self.weights, free, strict=True)])
            bound = max(bound, work + max(start, max(ready, now) + after))
        return bound


def _cluster_weights(problem: SchedulingProblem) -> list[float]:
    """Any weights that sum to 1 bound the makespan by the weighted load. These bound it best."""
    tasks, clusters = problem.seconds.shape
    task, cluster = np.nonzero(np.isfinite(problem.seconds))
    limits = np.hstack(
        [np.eye(tasks)[task], -np.eye(clusters)[cluster] * problem.seconds[task, cluster, None]]
    )
    is_weight = np.arange(tasks + clusters) >= tasks
    solution = linprog(is_weight - 1.0, limits, np.zeros(len(task)), [is_weight * 1.0], [1.0])
    weights = np.maximum(solution.x[tasks:], 1e-9)  # 0 x inf would be NaN
    return [float(weight) for weight in weights / weights.sum()]
