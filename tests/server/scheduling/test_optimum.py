from dataclasses import replace
from itertools import permutations, product

import numpy as np
import pytest

from benchmarks.optimum import optimum
from benchmarks.scheduler import random_problem
from fedflock_server.scheduling import SchedulingProblem


def enumerate_makespans(problem):
    """Every order of the tasks with every choice of clusters, each task as early as it can go."""
    tasks, clusters = problem.seconds.shape
    needs, depth = problem.parents, []
    for parents in problem.parents:
        depth.append(max((depth[parent] + 1 for parent in parents), default=0))
    if problem.layers:
        needs = [[other for other in range(tasks) if depth[other] < own] for own in depth]
    seconds = problem.seconds.tolist()
    for order in permutations(range(tasks)):
        if all(set(needs[task]) <= set(order[:place]) for place, task in enumerate(order)):
            for where in product(range(clusters), repeat=tasks):
                ends, free = {}, [0] * clusters
                for task, cluster in zip(order, where, strict=True):
                    start = max([free[cluster], *(ends[other] for other in needs[task])])
                    ends[task] = free[cluster] = start + seconds[task][cluster]
                yield max(free)


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.slow
def test_the_search_agrees_with_enumeration(seed):
    tasks, clusters = (6, 2) if seed % 2 else (5, 3)
    problem = random_problem(600 + seed, tasks, clusters, layers=seed % 5 == 0)
    if seed % 3 == 0:  # Small whole numbers, for ties.
        problem = replace(problem, seconds=np.ceil(problem.seconds / 30))
    shortest = min(enumerate_makespans(problem))
    found = optimum(problem)
    assert found.exact
    assert found.seconds == pytest.approx(shortest)
    assert optimum(problem, max_nodes=2).seconds <= shortest + 1e-6


def test_a_search_cut_short_says_that_it_gives_only_a_bound():
    # Three equal tasks on two clusters: the load is 3 each, but one cluster must take two.
    problem = SchedulingProblem(((), (), ()), np.full((3, 2), 2.0))
    cut = optimum(problem, max_nodes=0)
    assert (cut.seconds, cut.exact) == (pytest.approx(3), False)
    assert optimum(problem).seconds == 4
