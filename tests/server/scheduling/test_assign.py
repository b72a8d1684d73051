import subprocess
import sys
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
import pytest

from benchmarks.scheduler import execute, ppo_alone, random_problem
from fedflock_common.errors import InputError
from fedflock_server.scheduling import (
    Placement,
    RunningTask,
    ScheduleState,
    SchedulingProblem,
    assign,
    has_choice,
)
from fedflock_server.scheduling.heft import plan_heft
from fedflock_server.scheduling.problem import ScheduledTask
from fedflock_server.scheduling.training import train_policy

INF = np.inf
DIAMOND = ((), (0,), (0,), (1, 2))


def problem_of(parents, seconds, layers=False):
    return SchedulingProblem(parents, np.array(seconds, dtype=float), layers)


def constant_policy(problem, score):
    """Every start gets `score`, so it always takes the first action, or waits whenever it may."""
    policy = train_policy(problem, seed=0, steps=0)
    policy["score.weight"][:] = 0
    policy["score.bias"][:] = score
    return policy


def test_heft_gives_the_schedule_worked_by_hand():
    # Mean times 4, 7, 5, 3, 2.5 give ranks 14, 10, 8, 3, 2.5. Task 2 would end at 11 behind
    # task 1, so it takes cluster 1. Task 4 is placed last, into the gap before task 2.
    problem = problem_of((*DIAMOND, ()), [[3, 5], [4, 10], [4, 6], [4, 2], [2, 3]])
    assert plan_heft(problem, ScheduleState()) == [
        ScheduledTask(0, 0, 0, 3),
        ScheduledTask(1, 0, 3, 7),
        ScheduledTask(2, 1, 3, 9),
        ScheduledTask(3, 1, 9, 11),
        ScheduledTask(4, 1, 0, 3),
    ]
    assert assign(problem, ScheduleState(), None) == [
        Placement(0, 0, "heft"),
        Placement(4, 1, "heft"),
    ]


@pytest.mark.parametrize(
    ("remaining_s", "clusters"), [(-5, []), (0, []), (7, []), (9, [1]), (INF, [1])]
)
def test_heft_waits_for_a_busy_cluster_only_if_that_ends_sooner(remaining_s, clusters):
    problem = problem_of(((), ()), [[5, 5], [2, 10]])
    started = assign(problem, ScheduleState(running={0: RunningTask(0, remaining_s)}), None)
    assert [new.cluster for new in started] == clusters


def test_a_barrier_holds_back_a_task_whose_parent_is_done():
    problem = problem_of(((), (), (0,)), np.ones((3, 2)))
    situation = ScheduleState(frozenset({0}), {1: RunningTask(1, 5)})
    assert assign(problem, situation, None) == [Placement(2, 0, "heft")]
    assert assign(replace(problem, layers=True), situation, None) == []


def test_heft_takes_over_only_when_its_plan_is_strictly_better():
    problem = problem_of(((), ()), [[2, 3], [3, 2]])
    eager = assign(problem, ScheduleState(), constant_policy(problem, +1))
    assert eager == [Placement(0, 0, "ppo"), Placement(1, 1, "ppo")]
    by = "heft (predicted better than ppo)"
    lazy = assign(problem, ScheduleState(), constant_policy(problem, -1))
    assert lazy == [Placement(0, 0, by), Placement(1, 1, by)]


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.slow
def test_schedules_are_valid_when_tasks_end_early_or_late(seed):
    rng = np.random.default_rng(seed)
    tasks, clusters = int(rng.integers(1, 13)), int(rng.integers(1, 6))
    problem = random_problem(500 + seed, tasks, clusters, layers=seed % 2 == 0)
    policy = train_policy(problem, seed, steps=0)
    seconds = problem.seconds * 1000 * rng.lognormal(0, 0.3, (tasks, clusters))
    seconds[rng.random(tasks) < 0.1] = 0
    seconds[rng.random((tasks, clusters)) < 0.15] = INF
    problem = replace(problem, seconds=seconds)
    actual = (seconds + 1) * rng.lognormal(0, 0.7, (tasks, clusters))

    possible, depth = set(), []
    for task, parents in enumerate(problem.parents):
        depth.append(max((depth[parent] + 1 for parent in parents), default=0))
        if seconds[task].min() < INF and possible.issuperset(parents):
            possible.add(task)

    for scheduler, weights in ((assign, None), (assign, policy), (ppo_alone, policy)):
        slots = execute(problem, actual, partial(scheduler, policy=weights))
        assert sorted(slot.task for slot in slots) == sorted(possible)
        assert all(seconds[slot.task, slot.cluster] < INF for slot in slots)
        for first, later in combinations(slots, 2):
            assert later.task not in problem.parents[first.task]
            if problem.layers:
                assert depth[first.task] <= depth[later.task]
            if (
                first.cluster == later.cluster
                or first.task in problem.parents[later.task]
                or (problem.layers and depth[first.task] < depth[later.task])
            ):
                assert first.end_s <= later.start_s


@pytest.mark.parametrize("remaining_s", [-1, 4, INF])
def test_a_running_task_whose_cluster_lost_its_data_still_holds_it(remaining_s):
    problem = problem_of(DIAMOND, [[1, 1], [INF, INF], [INF, 3], [1, 1]])
    policy = constant_policy(problem, +1)
    situation = ScheduleState(frozenset({0}), {1: RunningTask(0, remaining_s)})
    assert assign(problem, situation, policy) == [Placement(2, 1, "ppo")]
    assert assign(problem, replace(situation, done=frozenset({0, 2})), policy) == []


def test_the_largest_problem_is_scheduled():
    problem = problem_of(((),) * 64, 2 - np.eye(64))
    started = ppo_alone(problem, ScheduleState(), constant_policy(problem, +1))
    assert [(new.task, new.cluster) for new in started] == [(task, task) for task in range(64)]


def test_there_is_a_choice_only_with_two_usable_clusters():
    assert not has_choice(problem_of(((), ()), [[1], [2]]))
    assert not has_choice(problem_of(((), ()), [[1, INF], [2, INF]]))
    assert has_choice(problem_of(((), ()), [[1, INF], [2, 3]]))


@pytest.mark.parametrize(
    ("parents", "seconds", "error", "message"),
    [
        (((),) * 65, np.ones((65, 2)), InputError, "1 to 64 tasks"),
        (((),), np.ones((1, 65)), InputError, "1 to 64 clusters"),
        (((), ()), [[1]], ValueError, "a row of seconds each"),
        (((),), [[np.nan]], ValueError, "NaN"),
        (((1,), ()), [[1], [1]], ValueError, "after its parents"),
    ],
)
def test_a_bad_problem_is_refused(parents, seconds, error, message):
    with pytest.raises(error, match=message):
        problem_of(parents, seconds)


def test_a_policy_for_another_problem_is_refused():
    policy = train_policy(problem_of(DIAMOND, np.ones((4, 2))), seed=0, steps=0)
    with pytest.raises(ValueError, match="another number of tasks or clusters"):
        assign(problem_of(DIAMOND, np.ones((4, 3))), ScheduleState(), policy)


def test_assigning_imports_no_learning_library():
    code = "import sys, fedflock_server.scheduling; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torch", "gymnasium", "stable_baselines3"} & set(loaded)
