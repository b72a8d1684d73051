"""The robust rule on quadratic losses: ten devices, each with an optimum of its own."""

from dataclasses import replace

import numpy as np
import pytest

from fedflock_server.aggregation.base import RoundReview
from fedflock_server.aggregation.robust import Robust
from fedflock_server.aggregation.screening import Verdict, Workload, measure
from fedflock_server.aggregation.sketch import sketch, unit

SIZE = 2000
IDS = [f"d{n}" for n in range(10)]


def review(base, updates, weights=None, reputations=None, position=""):
    sizes = {id: measure(each, base, ["w"], Workload()) for id, each in updates.items()}
    round = RoundReview(
        base=base,
        parameters=["w"],
        read=updates.__getitem__,
        verdicts={id: Verdict(size) for id, size in sizes.items()},
        weights=dict.fromkeys(updates, 1.0) | (weights or {}),
        reputations=reputations or {},
        position=position,
        earlier={},
    )
    return Robust().review(round)


def one_round(size=SIZE):
    rng = np.random.default_rng(0)
    base = {"w": rng.normal(size=size), "running_mean": np.zeros(8)}
    return base, {id: {n: t + rng.normal(0, 0.1, t.shape) for n, t in base.items()} for id in IDS}


def descend(attack):
    """The last verdicts, and the distance from the honest optimum as a share of the first."""
    rng = np.random.default_rng(0)
    optima = rng.normal(size=SIZE) + rng.normal(size=(10, SIZE))
    model, reputations, position = np.zeros(SIZE), {}, ""
    for _ in range(25):
        deltas = 0.2 * (optima - model)
        deltas[:2] = attack(deltas)
        updates = {id: {"w": model + delta} for id, delta in zip(IDS, deltas, strict=True)}
        verdicts = review({"w": model}, updates, reputations=reputations, position=position)
        position = verdicts["d0"].position
        reputations = {id: each.reputation for id, each in verdicts.items()}
        scales, weights = np.array([(v.scale, v.weight) for v in verdicts.values()]).T
        model = model + (scales * weights) @ deltas / weights.sum()
    honest = optima[2:].mean(0)
    return verdicts, np.linalg.norm(model - honest) / np.linalg.norm(honest)


def test_honest_devices_with_different_optima_keep_their_weight():
    verdicts, _ = descend(lambda deltas: deltas[:2])
    assert {(v.fault, v.scale, v.weight) for v in verdicts.values()} == {("", 1, 1)}


@pytest.mark.parametrize(
    ("attack", "reason"),
    [
        (lambda deltas: -deltas[:2], "against gradient descent"),
        (lambda deltas: -10 * deltas[:2], "against gradient descent"),
        (lambda deltas: deltas[2:].mean(0) - deltas[2:].std(0), "same as another"),
    ],
)
def test_two_attackers_are_blamed_and_the_model_reaches_the_honest_optimum(attack, reason):
    verdicts, distance = descend(attack)
    assert [id for id, each in verdicts.items() if each.fault] == IDS[:2]
    assert reason in verdicts["d0"].fault
    assert distance < 0.02


@pytest.mark.parametrize(("size", "model", "weight"), [(1.2, 1, 0.1), (0.8, 1, 1), (1.2, -1, 1)])
def test_a_large_update_that_opposes_the_majority_and_the_model_loses_weight(size, model, weight):
    rng, reputations, weights = np.random.default_rng(0), {}, []
    shared = rng.normal(size=SIZE)
    base = {"w": model * shared}
    for _ in range(9):
        deltas = 0.5 * shared + rng.normal(size=(10, SIZE))
        deltas[0] *= -size
        verdicts = review(
            base, {id: {"w": base["w"] + deltas[n]} for n, id in enumerate(IDS)}, None, reputations
        )
        # Every device is given a good score, so that only dissent can take weight.
        reputations = {
            id: replace(v.reputation, score=1, evidence=100) for id, v in verdicts.items()
        }
        weights.append(verdicts["d0"].weight)
    assert weights == pytest.approx([1] * 8 + [weight])


def test_a_claimed_weight_counts_for_at_most_twice_the_median():
    assert review(*one_round(), weights={"d0": 1000})["d0"].weight == pytest.approx(2 / 1000)


def test_a_scaled_update_has_less_effect_than_an_honest_one():
    base, updates = one_round()
    updates["d0"]["w"] += 9 * (updates["d0"]["w"] - base["w"])
    verdict = review(base, updates)["d0"]
    assert 10 * verdict.scale * verdict.weight < 0.2


def test_a_large_update_loses_weight_only_if_it_undoes_the_model():
    base, updates = one_round()
    updates["d0"]["w"], updates["d1"]["w"] = 0.8 * base["w"], 1.2 * base["w"]
    verdicts = review(base, updates)
    assert (verdicts["d0"].weight, verdicts["d1"].weight) == (0.25, 1)


def test_a_poisoned_buffer_is_ignored():
    base, updates = one_round()
    updates["d3"]["running_mean"] += 2
    assert [id for id, each in review(base, updates).items() if each.ignore_buffers] == ["d3"]


def test_parallel_updates_of_a_tiny_model_are_not_taken_for_collusion():
    assert all(each.scale > 0 for each in review(*one_round(size=1)).values())


def test_a_sketch_keeps_the_angle_between_two_models():
    one, noise = np.random.default_rng(0).normal(size=(2, 100_000))
    sketches = [
        unit(sketch({"a": each[:70_000], "b": each[70_000:]}, ["a", "b"]))
        for each in (one, 0.8 * one + 0.6 * noise)
    ]
    assert sketches[0] @ sketches[1] == pytest.approx(0.8, abs=0.05)
