from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

from benchmarks.optimum import optimum
from benchmarks.scheduler import random_problem
from fedflock_server.scheduling import Placement, ScheduleState, SchedulingProblem, assign
from fedflock_server.scheduling.environment import SchedulingEnv
from fedflock_server.scheduling.heft import plan_heft
from fedflock_server.scheduling.policy import action_logits, plan_policy
from fedflock_server.scheduling.problem import makespan
from fedflock_server.scheduling.training import actor_weights, build_model, train_policy

pytestmark = pytest.mark.slow

# HEFT gives the longer task the cluster that the other one needs, and ends at 4 + 3 = 7.
# Swapping them ends at 5 (task 0 on cluster 1, task 1 on cluster 0).
TRAP = SchedulingProblem(((), (), (0,)), np.array([[3.0, 4.0], [4.0, 9.0], [9.0, 1.0]]))


def policy_seconds(problem, policy):
    return makespan(plan_policy(problem, ScheduleState(), policy))


def test_ppo_beats_heft_where_the_earliest_finish_is_a_trap():
    assert makespan(plan_heft(TRAP, ScheduleState())) == 7
    stored = safetensors.numpy.save(train_policy(TRAP, seed=0))
    policy = safetensors.numpy.load(stored)
    assert policy_seconds(TRAP, policy) == 5
    for factor in (1e-3, 1, 1e4):
        started = assign(replace(TRAP, seconds=TRAP.seconds * factor), ScheduleState(), policy)
        assert set(started) == {Placement(0, 1, "ppo"), Placement(1, 0, "ppo")}


@pytest.mark.parametrize(
    ("seed", "tasks", "clusters", "layers"),
    [(700, 4, 3, False), (701, 6, 2, False), (702, 7, 3, True)],
)
def test_ppo_reaches_the_optimum_of_small_dags(seed, tasks, clusters, layers):
    problem = random_problem(seed, tasks, clusters, layers)
    best = optimum(problem)
    assert best.exact
    assert policy_seconds(problem, train_policy(problem, seed)) == pytest.approx(best.seconds)


def test_ppo_improves_on_its_untrained_self():
    problem = random_problem(710, tasks=12, clusters=3)
    before = policy_seconds(problem, train_policy(problem, seed=0, steps=0))
    after = policy_seconds(problem, train_policy(problem, seed=0, steps=16_000))
    assert after < 0.8 * before


def test_the_numpy_actor_agrees_with_stable_baselines():
    model = build_model(random_problem(720, tasks=10, clusters=4), seed=0)
    generator = torch.Generator().manual_seed(0)
    for weight in model.policy.parameters():
        weight.data.normal_(0, 0.3, generator=generator)
    policy, env = actor_weights(model), model.get_env()
    observation = env.reset()
    for _ in range(15):
        masks = env.action_masks()
        theirs = model.policy.get_distribution(torch.from_numpy(observation), masks)
        ours = torch.from_numpy(action_logits(policy, env.observed)).softmax(dim=1)
        torch.testing.assert_close(ours, theirs.distribution.probs, atol=1e-5, rtol=0)
        observation, *_ = env.step(ours.multinomial(1, generator=generator)[:, 0].numpy())


def test_an_episodes_rewards_add_up_to_minus_its_makespan():
    # The first bound is 4, the longest path. HEFT takes 7. Row 0 is free of error.
    env = SchedulingEnv(TRAP, 2, np.random.default_rng(0))
    total = 0
    # Task 0 on cluster 0, wait, task 1 on cluster 0, task 2 on cluster 0 (after a wait): 3 + 4 + 9.
    for move, last in ((0, False), (-1, False), (2, False), (-1, False), (4, True)):
        action = np.flatnonzero((env.observed.actions[0] == move) & env.observed.mask[0]).item()
        _, rewards, done, _ = env.step(np.array([action, env.observed.mask[1].argmax()]))
        total += rewards[0]
        assert done[0] == last
    assert total == pytest.approx(-10 * (16 - 4) / 7)


def test_training_depends_on_its_seed_alone_and_leaves_global_state_as_it_was():
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    torch_state, numpy_state = torch.get_rng_state(), np.random.get_state()
    try:
        first = train_policy(TRAP, seed=2**62, steps=1)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(torch.get_rng_state(), torch_state)
    np.testing.assert_equal(np.random.get_state(), numpy_state)

    torch.rand(1), np.random.rand()
    np.testing.assert_equal(train_policy(TRAP, seed=2**62, steps=1), first)
    other = train_policy(TRAP, seed=1, steps=1)
    assert not np.array_equal(other["score.weight"], first["score.weight"])
