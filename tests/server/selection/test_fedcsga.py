from itertools import combinations

import numpy as np
import pytest
from pydantic import ValidationError

from fedflock_server.selection.fedcsga import FedCsga
from fedflock_server.selection.subsets import crossover, fitness, genetic_search, mutate, sweep
from tests.server.selection.driver import device, frequencies, make_round

# Samples x loss is 100, 200, 300 and unknown. Speed is 100, 50, 25 and 25 samples a second.
FOUR = [
    device("a", samples=100, loss=1.0, seconds_per_sample=0.01),
    device("b", samples=400, loss=0.5, seconds_per_sample=0.02),
    device("c", samples=150, loss=2.0, seconds_per_sample=0.04),
    device("d", samples=10, seconds_per_sample=0.04),
]
PUBLISHED = {"population": 30, "generations": 30, "parents": 15, "tournament": 15}


def instance(size, seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(0, 60, size)
    return rng.uniform(0.01, 1, size), np.exp(-0.03 * (counts - counts.min())), rng


def optimum(resources, weights, cohort_size):
    subsets = np.array(list(combinations(range(len(resources)), cohort_size)))
    return (resources[subsets].sum(axis=1) * weights[subsets].mean(axis=1)).max()


def test_resources_follow_eqs_6_9_and_10():
    resources = FedCsga(statistical_weight=0.75, system_weight=0.25).resources(FOUR)
    assert resources.statistical == pytest.approx([0.01, 0.505, 1, 1])
    assert resources.system == pytest.approx([1, 0.34, 0.01, 0.01])
    assert resources.total == pytest.approx([0.2575, 0.46375, 0.7525, 0.7525])


def test_a_resource_that_is_equal_on_all_devices_scores_a_half():
    resources = FedCsga().resources([device("a", loss=1.0), device("b", loss=1.0)])
    assert resources.total == pytest.approx([0.5, 0.5])


def test_rounding_does_not_tell_equal_speeds_apart():
    members = [device("a", seconds_per_sample=0.3), device("b", seconds_per_sample=0.1 + 0.2)]
    assert FedCsga().resources(members).system == pytest.approx([0.5, 0.5])


def test_link_aware_spreads_transfer_time_over_the_samples_trained():
    members = [device("a"), device("b", transfer_s=2, epochs=2), device("c", transfer_s=3)]
    assert FedCsga().resources(members).system == pytest.approx([0.5] * 3)
    # 0.01, 0.02 and 0.04 seconds a sample.
    assert FedCsga(link_aware=True).resources(members).system == pytest.approx([1, 0.34, 0.01])


def test_fitness_follows_eqs_5_and_7():
    members = [device("a", 1, times_chosen=2), device("b", 2, times_chosen=12)]
    choice = FedCsga().choose(make_round(members, cohort_size=5))
    # (1 + 0.505) x (1 + exp(-0.3)) / 2
    assert choice.notes["fitness"] == pytest.approx(1.309966, abs=1e-6)
    assert choice.reasons["b"] == "resource 0.51: data 1.00, speed 0.01; history 0.74"


@pytest.mark.parametrize("solver", ["ga", "sweep"])
@pytest.mark.parametrize(("times_chosen", "winner"), [(22, "fast"), (23, "slow")])
def test_history_outweighs_resources_in_the_end(solver, times_chosen, winner):
    # Resources are 1 and 0.505, and ln(1 / 0.505) / 0.03 = 22.8.
    members = [
        device("fast", 1, times_chosen=10**6 + times_chosen),
        device("slow", 2, times_chosen=10**6),
    ]
    assert list(FedCsga(solver=solver).choose(make_round(members, 1)).reasons) == [winner]


def test_a_late_joiner_starts_at_the_median_count():
    selector = FedCsga()
    selector.choose(make_round([device(id) for id in "abc"], 1))
    old = [device(id, times_chosen=n) for id, n in zip("abc", (10, 20, 60), strict=True)]
    reasons = selector.choose(make_round([*old, device("new")], 4, number=90)).reasons
    assert reasons["new"].endswith("history 0.74")  # exp(-0.03 x (20 - 10))
    reasons = selector.choose(
        make_round([*old, device("new", times_chosen=10)], 4, number=99)
    ).reasons
    assert reasons["new"].endswith("history 0.55")


@pytest.mark.parametrize("solver", ["ga", "sweep"])
def test_equals_are_chosen_equally_often(solver):
    selector = FedCsga(solver=solver, generations=1)
    shares = frequencies(selector, [device(id) for id in "abcd"], 1, draws=200)
    assert list(shares.values()) == pytest.approx([0.25] * 4, abs=0.1)


def test_crossover_keeps_a_prefix_and_the_other_parents_order():
    assert crossover([4, 1, 7, 2], [9, 4, 3, 1], 2) == [4, 1, 9, 3]
    assert crossover([9, 4, 3, 1], [4, 1, 7, 2], 2) == [9, 4, 1, 7]
    assert crossover([4, 1, 7, 2], [9, 4, 3, 1], 4) == [4, 1, 7, 2]


def test_mutation_replaces_one_gene_on_average_and_never_repeats():
    rng, genes = np.random.default_rng(0), [5, 0, 3, 1, 4]
    children = [mutate(genes, 7, rng) for _ in range(2000)]
    assert all(len(set(child)) == 5 for child in children)
    assert set(np.ravel(children)) == set(range(7))
    assert (np.array(children) != genes).mean(axis=0) == pytest.approx([0.2] * 5, abs=0.03)


def test_the_ga_finds_the_brute_force_optimum_on_small_instances():
    shares = []
    for seed in range(20):
        resources, weights, rng = instance(14, seed)
        subset = genetic_search(resources, weights, 4, rng, **PUBLISHED)
        assert len(set(subset)) == 4
        shares.append(fitness(resources, weights, subset) / optimum(resources, weights, 4))
    assert min(shares) > 0.95
    assert sum(share > 1 - 1e-9 for share in shares) >= 17


def test_generations_improve_on_the_first_population():
    resources, weights, _ = instance(100, 0)
    first, last = (
        genetic_search(
            resources, weights, 10, np.random.default_rng(0), **PUBLISHED | {"generations": g}
        )
        for g in (0, 30)
    )
    assert fitness(resources, weights, last) > 1.3 * fitness(resources, weights, first)


@pytest.mark.parametrize("population", [2, 3, 30])
@pytest.mark.parametrize("parents", [0.01, 0.5, 1])
@pytest.mark.parametrize("children", [0.01, 1])
def test_any_fractions_give_a_full_subset(population, parents, children):
    selector = FedCsga(population=population, parent_fraction=parents, child_fraction=children)
    assert len(selector.choose(make_round(FOUR, 3)).reasons) == 3


def test_the_sweep_and_its_bound_enclose_the_brute_force_optimum():
    shares = []
    for seed in range(200):
        resources, weights, rng = instance(12, seed)
        cohort_size = 1 + seed % 6
        subset, bound = sweep(resources, weights, cohort_size, rng)
        best = optimum(resources, weights, cohort_size)
        assert len(set(subset)) == cohort_size
        assert best <= bound * (1 + 1e-9)
        shares.append(fitness(resources, weights, subset) / best)
    assert min(shares) > 0.95
    assert sum(share > 1 - 1e-9 for share in shares) >= 190


def test_the_sweep_mixes_two_kinds_of_device():
    resources, weights = np.array([1] * 4 + [0.1] * 4), np.array([0.1] * 4 + [1] * 4)
    subset, bound = sweep(resources, weights, 4, np.random.default_rng(0))
    # Either kind alone gives 0.4, and two of each give 2.2 x 0.55.
    assert fitness(resources, weights, subset) == pytest.approx(1.21)
    assert bound == pytest.approx(1.21, rel=1e-4)


def test_the_sweep_meets_its_bound_among_ten_thousand():
    resources, weights, rng = instance(10_000, 0)
    subset, bound = sweep(resources, weights, 100, rng)
    assert len(set(subset)) == 100
    assert fitness(resources, weights, subset) == pytest.approx(bound, rel=1e-4)


def test_both_weights_cannot_be_zero():
    with pytest.raises(ValidationError, match="cannot both be 0"):
        FedCsga(statistical_weight=0, system_weight=0)
