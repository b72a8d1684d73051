"""Decides which ready task starts on which idle cluster. Only training needs more than numpy."""

import numpy as np

from fedflock_server.scheduling.heft import plan_heft
from fedflock_server.scheduling.policy import Policy, plan_policy
from fedflock_server.scheduling.problem import (
    Placement,
    RunningTask,
    ScheduleState,
    SchedulingProblem,
    makespan,
)

__all__ = [
    "Placement",
    "Policy",
    "RunningTask",
    "ScheduleState",
    "SchedulingProblem",
    "assign",
    "has_choice",
]


def assign(
    problem: SchedulingProblem, situation: ScheduleState, policy: Policy | None
) -> list[Placement]:
    """Return the tasks to start now. The list is empty only if a task runs or none can start."""
    plan, by = plan_heft(problem, situation), "heft"
    if policy is not None:
        learned = plan_policy(problem, situation, policy)
        running_s = max((task.planned_s for task in situation.running.values()), default=0.0)
        # The margin keeps rounding from breaking a tie.
        if max(makespan(plan), running_s) < makespan(learned) * (1 - 1e-9):
            by = "heft (predicted better than ppo)"
        else:
            plan, by = learned, "ppo"
    return [Placement(slot.task, slot.cluster, by) for slot in plan if slot.start_s == 0]


def has_choice(problem: SchedulingProblem) -> bool:
    """Whether two or more clusters can run tasks. Otherwise every order takes equally long."""
    return bool(np.isfinite(problem.seconds).any(axis=0).sum() > 1)
