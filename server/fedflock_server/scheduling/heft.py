"""Heterogeneous Earliest Finish Time (Topcuoglu, Hariri and Wu, 2002), with insertion."""

from bisect import insort

import numpy as np

from fedflock_server.scheduling.problem import (
    SHORTEST_S,
    ScheduledTask,
    ScheduleState,
    SchedulingProblem,
)


def plan_heft(problem: SchedulingProblem, situation: ScheduleState) -> list[ScheduledTask]:
    """Place each waiting task, by falling upward rank, on the cluster where it would end first."""
    seconds = np.maximum(problem.seconds, SHORTEST_S)
    waiting = problem.waiting_tasks(situation)
    needs, _ = problem.precedence()
    rank = problem.mean_ranks(seconds, waiting)

    ends = np.zeros(len(waiting))
    booked: list[list[tuple[float, float]]] = [[] for _ in range(seconds.shape[1])]
    for task, running in situation.running.items():
        ends[task] = running.planned_s
        booked[running.cluster].append((0.0, float(ends[task])))

    plan = []
    for task in sorted(np.flatnonzero(waiting).tolist(), key=lambda task: -rank[task]):
        ready_s = float(ends[needs[task]].max(initial=0))
        options = []
        for cluster, duration in enumerate(seconds[task].tolist()):
            start_s = _first_gap(booked[cluster], ready_s, duration)
            options.append((start_s + duration, cluster, start_s))
        end_s, cluster, start_s = min(options)
        ends[task] = end_s
        insort(booked[cluster], (start_s, end_s))
        plan.append(ScheduledTask(task, cluster, start_s, end_s))
    return plan


def _first_gap(booked: list[tuple[float, float]], start_s: float, duration: float) -> float:
    for begins, ends in booked:
        if start_s + duration <= begins:
            break
        start_s = max(start_s, ends)
    return start_s
