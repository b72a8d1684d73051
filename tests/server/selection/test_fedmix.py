import math
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from pydantic import ValidationError

from fedflock_server.selection.fedmix import FedMix, congested
from fedflock_server.selection.inter import Inter
from fedflock_server.selection.intra import Intra, ucb_bonus
from tests.server.selection.driver import (
    FakeFleet,
    device,
    frequencies,
    make_round,
    mixed_devices,
    participation,
    random_subset,
)

MEMBERS = [device(f"m{i}", probe_loss=1 + i / 10) for i in range(8)]
# In cluster 1, x2 ties on samples and is faster.
OUTSIDERS = [
    device("x0", 1, cluster=1, samples=100),
    device("x1", 3, cluster=1, samples=200),
    device("x2", 2, cluster=1, samples=200),
    device("y", 2, cluster=2),
    device("z", 2, cluster=3),
]


def answered(**losses):
    return [replace(c, probe_loss=losses.get(c.id)) for c in OUTSIDERS]


def recruits(choice):
    return {id for id, reason in choice.reasons.items() if reason.startswith("recruit")}


def fixed(budget, **options):
    return FedMix(min_budget=budget, max_budget=budget, **options)


def test_the_bonus_follows_eq_41():
    assert ucb_bonus(1, 0) == pytest.approx(0.832555, abs=1e-6)  # sqrt(ln 2)
    assert ucb_bonus(9, 3) == pytest.approx(0.758714, abs=1e-6)  # sqrt(ln 10 / 4)


def test_utility_follows_eqs_42_and_43():
    # The bonuses are as 1 : 1/2 : 1/3.
    members = [
        device("a", 5, probe_loss=3.0, times_chosen=8),
        device("b", 2, probe_loss=2.5, times_chosen=3),
        device("c", 1, probe_loss=1.0),
    ]
    assert list(FedMix(latency_weight=0.4).choose(make_round(members, 3)).reasons.items()) == [
        ("b", "utility 0.70: loss 0.75, latency 0.25, uncertainty 0.25"),
        ("a", "utility 0.60: loss 1.00, latency 1.00, uncertainty 0.00"),
    ]


def test_of_two_equal_utilities_the_faster_wins():
    members = [device("a", 2, probe_loss=2.0), device("b", 1, probe_loss=1.0)]
    assert list(FedMix(latency_weight=1).choose(make_round(members, 1)).reasons) == ["b"]


@pytest.mark.parametrize(
    ("ratio", "members", "cohort_size", "expected"),
    [(0.5, 7, 10, 4), (0.5, 30, 10, 10), (0.28, 25, 10, 7), (0.01, 3, 10, 1), (1, 3, 10, 3)],
)
def test_the_number_of_members_follows_eq_37(ratio, members, cohort_size, expected):
    round = make_round([device(f"m{i}") for i in range(members)], cohort_size)
    assert len(FedMix(ratio=ratio).choose(round).reasons) == expected


def test_fresh_losses_and_latencies_are_averaged_by_eq_39():
    selector = FedMix()
    round = make_round([device("a", 2, probe_loss=2.0)], 1)
    selector.choose(round)
    selector.learn(round, [participation("a", 4.0, loss=0.1, loss_before=9.0)])
    selector.choose(make_round([device("a", 4, probe_loss=1.0, measurements=1)], 1, number=2))
    estimate = selector.memory.devices["a"]
    assert estimate.loss == pytest.approx(0.7 * 2 + 0.3 * 1)
    assert estimate.latency_s == pytest.approx(0.7 * 2 + 0.3 * 4)  # Observed once, not twice.


def test_a_measurement_outside_training_is_one_observation():
    selector = FedMix()
    selector.choose(make_round([device("a", 2)], 1))
    for number in (2, 3):
        round = make_round([device("a", 4, measurements=1)], 1, number=number)
        selector.to_probe(round)
        selector.choose(round)
        assert selector.memory.devices["a"].latency_s == pytest.approx(2.6)


@pytest.mark.parametrize(("given_up_s", "expected"), [(0.1, 2.0), (4.0, 2.6)])
def test_a_failure_can_only_make_a_device_look_slower(given_up_s, expected):
    selector, round = FedMix(), make_round([device("a", 2)], 1)
    selector.choose(round)
    selector.learn(round, [participation("a", given_up_s, counted=False)])
    assert selector.memory.devices["a"].latency_s == pytest.approx(expected)


def test_reported_losses_need_no_probe_and_the_untried_go_first():
    selector = FedMix(probe="reported", ratio=0.3, uncertainty_weight=0, max_budget=0)
    round = make_round([device(id) for id in "abc"], 1, outsiders=OUTSIDERS)
    assert not selector.to_probe(round).devices
    selector.choose(round)
    selector.learn(round, [participation("a", loss=0.1, loss_before=2.0)])
    selector.learn(round, [participation("a", loss=0.1, loss_before=1.0)])
    assert selector.memory.devices["a"].loss == pytest.approx(1.7)
    assert list(selector.choose(round).reasons) == ["b"]


@pytest.mark.parametrize(
    ("durations_s", "expected"),
    [
        ([1, 1, 9], False),
        ([1, 2, 9, 2.5], False),
        ([1, 2, 9, 2.6], True),
        ([9, 9, 9, 1, 1, 1, 9, 9, 2], True),
    ],
)
def test_a_round_far_slower_than_the_recent_median_is_congestion(durations_s, expected):
    assert congested(durations_s) == expected


FLAT = [0.6, 0.1, 0.2, 0.3, 0.4, 0.604]


@pytest.mark.parametrize(
    ("options", "state", "budget"),
    [
        ({}, {}, 1),  # The bonus is sqrt(ln 2).
        ({}, {"number": 2}, 2),  # The bonus is sqrt(ln 3), over 1.
        ({}, {"accuracies": [0.6] * 5}, 1),
        ({}, {"accuracies": FLAT}, 2),
        ({}, {"accuracies": [*FLAT[:-1], 0.606]}, 1),
        ({}, {"durations_s": [1, 1, 1, 2]}, 0),
        ({}, {"number": 7, "accuracies": FLAT}, 3),
        ({"max_budget": 2}, {"number": 7, "accuracies": FLAT}, 2),
        ({"min_budget": 1}, {"durations_s": [1, 1, 1, 2]}, 1),
    ],
)
def test_the_budget_follows_eq_47(options, state, budget):
    round = make_round(MEMBERS, 4, outsiders=answered(x2=1.0, y=1.0, z=1.0), **state)
    choice = FedMix(**options).choose(round)
    assert choice.notes["budget"] == len(recruits(choice)) == budget
    assert len(choice.reasons) == 4  # Members fill the places that recruits left.


def test_recruiting_lowers_uncertainty():
    selector = fixed(3)
    round = make_round(MEMBERS, 4, number=2, outsiders=answered(x2=1.0, y=1.0, z=1.0))
    assert [selector.choose(round).notes["uncertainty"] for _ in range(2)] == [1, 0]


def test_demand_follows_eq_46():
    notes = FedMix().choose(make_round(MEMBERS, 4, accuracies=FLAT, target_accuracy=0.8)).notes
    assert notes["demand"] == pytest.approx(0.245)  # (0.8 - 0.604) / 0.8


@pytest.mark.parametrize(
    ("selector", "expected"),
    [
        (FedMix(), {"m0", "m1", "x2", "y", "z"}),
        (FedMix(base_budget=0), {"m0", "m1"}),
        (Intra(), {"m0", "m1"}),
        (Inter(), {"x2", "y", "z"}),
    ],
)
def test_only_devices_that_could_be_selected_are_probed(selector, expected):
    assert (
        set(selector.to_probe(make_round(MEMBERS[:2], 4, outsiders=OUTSIDERS)).devices) == expected
    )


def test_the_clusters_with_the_highest_scores_give_one_recruit_each():
    choice = fixed(2).choose(make_round(MEMBERS, 4, outsiders=answered(x2=2.0, y=1.0, z=3.0)))
    assert recruits(choice) == {"x2", "z"}
    assert choice.reasons["x2"] == (
        "recruit from cluster 1, utility 0.50: loss 0.50, latency 0.00, uncertainty 0.00"
    )


def test_a_cluster_whose_representative_did_not_answer_gives_no_recruit():
    assert recruits(fixed(3).choose(make_round(MEMBERS, 4, outsiders=answered(y=1.0)))) == {"y"}


@pytest.mark.parametrize(("kappa", "expected"), [(0, {"x2", "y", "z"}), (1.2, {"z"}), (1.3, set())])
def test_the_loss_threshold_excludes_clusters_with_low_loss(kappa, expected):
    # The mean is 2 and the deviation 0.816, so z is 1.22 deviations above.
    round = make_round(MEMBERS, 4, outsiders=answered(x2=2.0, y=1.0, z=3.0))
    assert recruits(fixed(3, loss_threshold=kappa).choose(round)) == expected


def test_reported_losses_steer_recruiting():
    devices = {c.id: c for c in [device("m"), *OUTSIDERS[2:]]}
    selector = fixed(1, probe="reported", lifetime=1)
    fleet = FakeFleet(selector, devices, cohort_size=2, losses={"x2": 2.0, "y": 1.0, "z": 3.0})
    taken = [recruits(fleet.run_round()).pop() for _ in range(7)]
    assert sorted(taken[:3]) == ["x2", "y", "z"]
    assert sorted(taken[3:]) == ["x2", "x2", "z", "z"]


@pytest.mark.parametrize("probe", ["fresh", "reported"])
def test_a_recruit_serves_its_lifetime_and_rests_a_round(probe):
    fleet = FakeFleet(
        fixed(1, probe=probe), {"m": device("m"), "x": device("x", cluster=1)}, cohort_size=2
    )
    assert [len(recruits(fleet.run_round())) for _ in range(8)] == [1, 1, 1, 0, 1, 1, 1, 0]


def test_a_recruit_that_fails_skips_the_next_round():
    fleet = FakeFleet(fixed(1), {"m": device("m"), "x": device("x", cluster=1)}, cohort_size=2)
    assert [len(recruits(fleet.run_round(failing={"x"}))) for _ in range(4)] == [1, 0, 1, 0]


@pytest.mark.parametrize("kind", [FedMix, Inter])
@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_eq_53_holds_in_every_round(kind, seed):
    rng = np.random.default_rng(seed)
    low, base, high = sorted(rng.integers(0, 5, 3).tolist())
    selector = kind(
        ratio=rng.integers(1, 5) / 4,
        min_budget=low,
        base_budget=base,
        max_budget=max(high, 1),
        lifetime=int(rng.integers(1, 5)),
        probe=str(rng.choice(["fresh", "reported"])),
    )
    cohort_size = int(rng.integers(2, 12))
    fleet = FakeFleet(selector, mixed_devices(30, int(rng.integers(2, 7)), rng), cohort_size, seed)
    streaks, total = Counter(), 0
    for _ in range(30):
        faults = [random_subset(fleet.devices, 0.1, rng) for _ in range(3)]
        if (choice := fleet.run_round(*faults)) is None:
            continue
        outside = recruits(choice)
        inside = choice.reasons.keys() - outside
        members, outsiders = fleet.round.members, fleet.round.outsiders
        quota = math.ceil(selector.ratio * len(members))
        assert inside <= {c.id for c in members}
        assert 1 <= len(inside) == min(quota, cohort_size - len(outside))  # 53d
        assert outside <= {c.id for c in outsiders}
        assert len(outside) <= choice.notes["budget"]  # 53e
        assert selector.min_budget <= choice.notes["budget"] <= selector.max_budget
        assert len(choice.reasons) <= cohort_size  # 53g
        streaks = Counter({id: streaks[id] + 1 for id in outside})
        assert max(streaks.values(), default=0) <= selector.lifetime  # 53h
        assert len({fleet.devices[id].cluster for id in outside}) == len(outside)
        total += len(outside)
    assert total > 0


def test_intra_is_fedmix_without_recruits():
    round = make_round(MEMBERS, 3, outsiders=answered(x2=9.0, y=9.0, z=9.0))
    assert list(Intra().choose(round).reasons) == ["m7", "m6", "m5"]


def test_inter_draws_members_uniformly_and_recruits_by_score():
    shares = frequencies(Inter(), MEMBERS, 3, outsiders=answered(x2=2.0, y=1.0, z=3.0))
    assert [shares[c.id] for c in MEMBERS] == pytest.approx([0.25] * 8, abs=0.07)
    assert shares["z"] == 1


def test_budgets_must_be_in_order():
    with pytest.raises(ValidationError, match="min_budget 4 exceeds max_budget 3"):
        FedMix(min_budget=4)
