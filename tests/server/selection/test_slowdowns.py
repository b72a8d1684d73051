"""A device that slows down is chosen less, and is returned to once it recovers."""

import pytest

from fedflock_server.selection.fedcsga import FedCsga
from fedflock_server.selection.fedmix import FedMix
from tests.server.selection.driver import FakeFleet, device, make_round, participation

LINK_AWARE = {
    "fedmix": FedMix(),
    "fedmix-reported": FedMix(probe="reported"),
    "fedcsga": FedCsga(link_aware=True, generations=5),
    "fedcsga-sweep": FedCsga(link_aware=True, solver="sweep"),
}


def fleet_of(selector, victim_cluster=0):
    """The victim is among the fastest and has the highest loss, so it is worth having."""
    devices = {f"d{i}": device(f"d{i}", 0.5 + i / 10, transfer_s=0.5) for i in range(8)}
    devices["victim"] = device("victim", 0.5, transfer_s=0.5, cluster=victim_cluster)
    return FakeFleet(selector, devices, cohort_size=3, losses={"victim": 2.0})


def victim_selections(fleet, rounds, **measured):
    """Whether the victim trains in each round. It is measured in every fifth."""
    chosen = []
    for step in range(rounds):
        if measured and step % 5 == 0:
            fleet.measure("victim", **measured)
        chosen.append("victim" in fleet.run_round().reasons)
    return chosen


@pytest.mark.parametrize("name", LINK_AWARE)
def test_a_collapsed_link_is_avoided_and_returned_to(name):
    fleet = fleet_of(LINK_AWARE[name])
    before = victim_selections(fleet, 20)
    during = victim_selections(fleet, 20, transfer_s=100)
    after = victim_selections(fleet, 20, transfer_s=0.5)
    assert sum(before) >= 15
    assert sum(during) <= sum(before) / 2
    assert after[0] and sum(after) >= 12


def test_plain_fedcsga_does_not_see_the_link():
    calm, hit = (fleet_of(FedCsga(solver="sweep")) for _ in range(2))
    assert victim_selections(calm, 20) == victim_selections(hit, 20, transfer_s=100)


@pytest.mark.parametrize("selector", [FedMix(), FedCsga(generations=5)], ids=["fedmix", "fedcsga"])
def test_a_slowed_processor_is_chosen_less(selector):
    calm, hit = fleet_of(selector), fleet_of(selector)
    assert victim_selections(calm, 5) == victim_selections(hit, 5)
    assert sum(victim_selections(hit, 20, seconds_per_sample=0.1)) < 0.7 * sum(
        victim_selections(calm, 20)
    )


def test_the_published_utility_alone_keeps_a_collapsed_device_whose_loss_is_high():
    fleet = fleet_of(FedMix(collapse_ratio=None))
    victim_selections(fleet, 20)
    assert sum(victim_selections(fleet, 20, transfer_s=100)) >= 10


@pytest.mark.parametrize("cluster", [0, 1])
def test_fedmix_neither_probes_nor_recruits_a_collapsed_device(cluster):
    fleet = fleet_of(FedMix(min_budget=1), cluster)
    assert sum(victim_selections(fleet, 8)) >= 6
    for _ in range(8):
        assert victim_selections(fleet, 1, transfer_s=100) == [False]
        assert "victim" not in fleet.probed
    assert victim_selections(fleet, 1, transfer_s=0.5) == [True]


def test_a_collapsed_member_does_not_flatten_the_others_latencies():
    selector = FedMix(ratio=1)
    healthy = [device("a", 1, probe_loss=1.0), device("b", 2, probe_loss=1.0)]
    selector.choose(make_round([*healthy, device("c", 1)], 3))
    reasons = selector.choose(
        make_round([*healthy, device("c", 100, measurements=1)], 3, 2)
    ).reasons
    assert "latency 1.00" in reasons["b"]
    assert reasons["c"] == "collapsed, but needed"


def test_a_device_that_was_always_slow_is_not_treated_as_collapsed():
    fleet = fleet_of(FedMix())
    fleet.measure("victim", transfer_s=100)
    assert any(victim_selections(fleet, 5))


def test_one_bad_round_does_not_bar_a_device_that_nobody_measures_again():
    fleet = fleet_of(FedMix())
    assert victim_selections(fleet, 1) == [True]
    fleet.selector.learn(fleet.round, [participation("victim", 100, counted=False)])
    assert victim_selections(fleet, 11) == [False] * 10 + [True]


def test_a_probe_does_not_prolong_the_bar_on_a_device_that_trained_slowly():
    fleet = fleet_of(FedMix())
    fleet.losses["victim"] = 5.0
    assert victim_selections(fleet, 1) == [True]
    # Only training would show that its processor has recovered.
    fleet.measure("victim", seconds_per_sample=1.0)
    assert victim_selections(fleet, 12) == [False] * 11 + [True]


def test_a_stall_of_a_tenth_of_a_second_is_no_collapse():
    selector, members = FedMix(), [device(id, 0.01) for id in "abc"]
    round = make_round(members, 1)
    selector.choose(round)
    selector.learn(round, [participation("a", 0.1)])
    assert "a" in selector.to_probe(make_round(members, 1, number=2)).devices
