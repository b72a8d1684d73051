"""Each baseline's rule. `intra` and `inter` are tested with FedMIX."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from fedflock_server.selection import SELECTORS
from fedflock_server.selection.psi import stability_index
from fedflock_server.selection.tdcfl import sketch
from tests.server.selection.driver import (
    FakeFleet,
    VectorUpdates,
    device,
    frequencies,
    make_round,
    participation,
)


def make_devices(count, **fields):
    return [device(f"d{i:02}", **fields) for i in range(count)]


def chosen(name, members, cohort_size, **options):
    return set(SELECTORS[name](**options).choose(make_round(members, cohort_size)).reasons)


def test_random_is_uniform():
    members = [device(f"d{i}", 1 + i, loss=float(i)) for i in range(5)]
    shares = frequencies(SELECTORS["random"](), members, 2)
    assert list(shares.values()) == pytest.approx([0.4] * 5, abs=0.07)


def test_greedyfl_takes_the_top_resources_whatever_their_history():
    # Resources: 0.505, 0.67, 0.2575 and 0.5875.
    members = [
        device("a", 1, loss=1.0),
        device("b", 2, loss=3.0, times_chosen=1000),
        device("c", 4, loss=2.0),
        device("d", 8 / 3),
    ]
    assert chosen("greedyfl", members, 2) == {"b", "d"}


@pytest.mark.parametrize(
    ("cohort_size", "options", "probed"),
    [(10, {}, 20), (3, {}, 20), (15, {}, 30), (10, {"candidates": 5}, 10), (50, {}, 0)],
)
def test_powd_probes_d_devices(cohort_size, options, probed):
    probe = SELECTORS["powd"](**options).to_probe(make_round(make_devices(50), cohort_size))
    assert len(set(probe.devices)) == probed


def test_powd_takes_the_highest_probed_losses_and_fills_up_if_too_few_answered():
    members = [device("a", probe_loss=1.0), device("b", probe_loss=3.0), device("c", loss=9.0)]
    members += [device("d", probe_loss=2.0), device("e")]
    assert chosen("powd", members, 2) == {"b", "d"}
    assert chosen("powd", members, 4) > {"a", "b", "d"}


def test_afl_drops_the_lowest_three_quarters_and_weighs_the_rest():
    # Values are 200 and 100, so the odds are e to 1.
    members = [
        *make_devices(6, loss=9.0),
        device("x", samples=400, loss=10.0),
        device("y", loss=10.0),
    ]
    shares = frequencies(SELECTORS["afl"](uniform_fraction=0), members, 1)
    assert shares["x"] == pytest.approx(0.731, abs=0.05)
    assert shares["x"] + shares["y"] == pytest.approx(1)


@pytest.mark.parametrize(("cohort_size", "uniform"), [(10, 1), (4, 0.4)])
def test_afl_draws_a_tenth_of_the_cohort_uniformly(cohort_size, uniform):
    selector, members = SELECTORS["afl"](), make_devices(40, loss=1e6)
    choices = [selector.choose(make_round(members, cohort_size, seed=seed)) for seed in range(200)]
    counts = [list(choice.reasons.values()).count("at random") for choice in choices]
    assert np.mean(counts) == pytest.approx(uniform, abs=0.08)


class SubsetLossUpdates:
    """Updates whose validation loss is a given function of the subset."""

    def __init__(self, devices, loss):
        self.devices, self.loss, self.calls = list(devices), loss, []

    def validation_loss(self, devices):
        self.calls.append(frozenset(devices))
        return self.loss(set(devices))


def shapley(game, **options):
    values = SELECTORS["greedyfed"](**options).appraise(game, np.random.default_rng(0))
    return {id: value for id, (value,) in values.items()}


def test_greedyfed_finds_the_shapley_values_of_the_glove_game():
    # The loss falls only with a left glove and one of the two right ones.
    game = SubsetLossUpdates(["left", "r1", "r2"], lambda s: 1.0 - ("left" in s and len(s) > 1))
    values = shapley(game, permutations=500, convergence=0)
    assert values == pytest.approx({"left": 2 / 3, "r1": 1 / 6, "r2": 1 / 6}, abs=0.02)
    assert len(game.calls) == len(set(game.calls)) == 8


def test_greedyfed_stops_sampling_once_the_values_hold_still():
    worth = {f"d{i}": (i + 1) / 100 for i in range(10)}
    game = SubsetLossUpdates(worth, lambda s: 1 - sum(worth[id] for id in s))
    assert shapley(game) == pytest.approx(worth)
    assert len(game.calls) < 200  # Two passes, of the 50 allowed.


def test_greedyfed_truncates_permutations_that_reach_the_final_loss():
    idle = SubsetLossUpdates("abcdef", lambda s: 1 - 1e-5 * len(s))
    assert shapley(idle) == dict.fromkeys("abcdef", 0)
    assert len(idle.calls) == 2
    anyone = SubsetLossUpdates("abcdef", lambda s: 0.4 if s else 1.0)
    assert shapley(anyone) == pytest.approx(dict.fromkeys("abcdef", 0.1))
    assert len(anyone.calls) == 8


def test_greedyfed_keeps_no_value_from_a_loss_that_overflowed():
    assert (
        shapley(SubsetLossUpdates("ab", lambda s: float("nan") if s == {"a"} else 2.0 - len(s)))
        == {}
    )


def test_greedyfed_tries_everyone_once():
    fleet = FakeFleet(SELECTORS["greedyfed"](), {c.id: c for c in make_devices(9)}, cohort_size=3)
    assert sorted(id for _ in range(3) for id in fleet.run_round().reasons) == list(fleet.devices)


def test_greedyfed_then_takes_the_top_mean_value():
    selector, round = SELECTORS["greedyfed"](), make_round(make_devices(3, times_chosen=1), 1)
    selector.learn(
        round, [participation("d00", appraisal=[0.1]), participation("d01", appraisal=[0.4])]
    )
    selector.learn(
        round, [participation("d00", appraisal=[0.5]), participation("d02", counted=False)]
    )
    assert selector.choose(round).reasons == {"d01": "Shapley value 0.4000"}


def test_fedcs_takes_those_within_the_deadline():
    members = [device("a", 1), device("b", 1, transfer_s=9), device("c", 3), device("d", 4)]
    assert chosen("fedcs", members, 4) == {"a", "c"}
    assert chosen("fedcs", members, 4, deadline_s=4) == {"a", "c", "d"}
    assert chosen("fedcs", members, 4, deadline_s=0.5) == {"a"}
    shares = frequencies(SELECTORS["fedcs"](), members, 1)
    assert shares == pytest.approx({"a": 0.5, "b": 0, "c": 0.5, "d": 0}, abs=0.06)


def test_coda_takes_the_whole_cluster_and_nobody_else():
    round = make_round(make_devices(3), 1, outsiders=[device("x", cluster=1)])
    assert set(SELECTORS["coda"]().choose(round).reasons) == {"d00", "d01", "d02"}


def oort_after(utilities, number=1, **options):
    selector = SELECTORS["oort"](**options)
    results = [participation(id, samples_seen=100, rms_loss=u / 100) for id, u in utilities.items()]
    selector.learn(make_round(make_devices(1), 1, number), results)
    return selector


def test_oort_scores_by_utility_staleness_and_speed():
    selector = oort_after({"a": 100, "b": 149, "c": 200}, number=2)
    members = [device("a", 1), device("b", 1), device("c", 2)]
    # The 0.98 quantile is 197.96, T is 1 s, and staleness is sqrt(0.1 ln 10 / 2) = 0.339.
    assert selector.choose(make_round(members, 3, number=10)).reasons == {
        "a": "score 0.34: utility 0.00, staleness 0.34, speed 1.00",
        "b": "score 0.84: utility 0.50, staleness 0.34, speed 1.00",
        "c": "score 0.33: utility 1.00, staleness 0.34, speed 0.25",
    }


def test_oort_draws_in_proportion_above_the_cut_off():
    selector = oort_after({"a": 0, "b": 69, "c": 71, "d": 100}, clip=1)
    shares = frequencies(selector, [device(id) for id in "abcd"], 1)
    assert shares == pytest.approx({"a": 0, "b": 0, "c": 0.415, "d": 0.585}, abs=0.05)


@pytest.mark.parametrize(("number", "share"), [(1, 0.9), (3, 0.81225), (100, 0.2)])
def test_oort_explores_less_and_less_and_over_selects(number, share):
    members = make_devices(40)
    selector = oort_after({c.id: 100 for c in members[:20]})
    choices = [selector.choose(make_round(members, 10, number, seed)) for seed in range(100)]
    assert {(len(choice.reasons), choice.enough) for choice in choices} == {(11, 10)}
    untried = [sum(id >= "d20" for id in choice.reasons) for choice in choices]
    assert np.mean(untried) == pytest.approx(11 * share, abs=0.15)


def test_oort_explores_by_size_and_speed():
    members = [device("a", 1), device("b", 2), device("c", 1, samples=275)]
    shares = frequencies(SELECTORS["oort"](), members, 1, draws=2000)
    assert shares == pytest.approx({"a": 0.25, "b": 0.0625, "c": 0.6875}, abs=0.03)


def test_oort_gives_the_mean_to_a_device_that_was_cut_off():
    selector = SELECTORS["oort"]()
    results = [participation(id, samples_seen=n, rms_loss=2.0) for id, n in (("a", 10), ("b", 30))]
    selector.learn(make_round(make_devices(1), 1, 7), [*results, participation("c", counted=False)])
    assert selector.memory.tried == {"a": (20, 7), "b": (60, 7), "c": (40, 7)}


@pytest.mark.parametrize(("later", "preferred_s"), [(0.91, 2.5), (0.89, 2.0), (1.11, 2.0)])
def test_oorts_pacer_waits_longer_when_utility_levels_off(later, preferred_s):
    selector, members = SELECTORS["oort"](), [device(f"d{i}", 1 + i) for i in range(11)]
    for number in range(1, 41):
        result = participation("d0", samples_seen=100, rms_loss=1.0 if number <= 20 else later)
        selector.learn(make_round(members, 1, number), [result])
    assert selector.choose(make_round(members, 1, 41)).notes["preferred_s"] == preferred_s


def test_the_stability_index_matches_values_worked_by_hand():
    # 0.3 ln(0.8 / 0.5) - 0.3 ln(0.2 / 0.5), and 0.5 ln 2 + 0.5 ln(0.5 / 1e-6).
    indices = stability_index([(5, 5), (8, 2), (3, 0)], (50, 50))
    assert indices == pytest.approx([0, 0.415888, 6.907755], abs=1e-5)


def test_psi_keeps_the_typical_half_of_all_clusters_for_good():
    a, b, c, d = (
        device(id, labels=(n, 100 - n)) for id, n in zip("abcd", (45, 90, 5, 60), strict=True)
    )
    selector = SELECTORS["psi"]()

    def kept(members, **fields):
        return set(selector.choose(make_round(members, 1, **fields)).reasons)

    assert kept([a, b], outsiders=[c, d]) == {"a", "d"}
    assert kept([b, c, d]) == {"d"}
    assert kept([a, d, device("new", labels=(1, 1)), device("shy")]) == {"a", "d", "new", "shy"}
    assert kept([b, c]) == {"b"}  # Somebody has to train.


def test_sketches_keep_cosines():
    rng = np.random.default_rng(0)
    one, other = rng.normal(1, 1, 10_001), rng.normal(-1, 1, 10_001)  # Their cosine is -0.5.
    a, b, c = (np.array(sketch(v.astype(np.float32))) for v in (one, 3 * one, other))
    assert len(a) == 64
    assert a @ b == pytest.approx(1, abs=1e-3)
    assert a @ c == pytest.approx(-0.5, abs=0.25)
    assert sketch(np.zeros(5, dtype=np.float32)) == []


def tdcfl_after(deltas, **options):
    selector = SELECTORS["tdcfl-like"](**options)
    sketches = selector.appraise(VectorUpdates(deltas), np.random.default_rng(0))
    selector.learn(
        make_round(make_devices(1), 1),
        [participation(id, appraisal=s) for id, s in sketches.items()],
    )
    return selector


@pytest.mark.parametrize(("number", "mixed"), [(1, 0.325), (2, 0.3925), (100, 0.85)])
def test_the_tdcfl_like_distance_shifts_from_labels_to_updates(number, mixed):
    selector = tdcfl_after({"a": [1, 0], "b": [-2, 0], "shy": [0, 1]})
    devices = [device("a", labels=(1, 1)), device("b", labels=(3, 1))]
    devices += [device("untried", labels=(0, 4)), device("shy")]
    # From a to b, labels give 0.25 and updates 1. Labels weigh 0.9, 0.81 and 0.2.
    distances = selector.distances(devices, number)
    assert distances[1] == pytest.approx([mixed, 0, 0.75, 0.5])


def test_tdcfl_like_gives_each_group_its_share_of_the_cohort():
    members = make_devices(6, labels=(9, 1))
    outsiders = [device(f"x{i}", cluster=1, labels=(1, 9)) for i in range(3)]
    selector = SELECTORS["tdcfl-like"](groups=2)
    for seed in range(20):
        reasons = selector.choose(make_round(members, 3, seed=seed, outsiders=outsiders)).reasons
        assert sorted(id[0] for id in reasons) == ["d", "d", "x"]


def test_tdcfl_like_regroups_by_updates_every_fifth_round():
    selector = tdcfl_after({"a": [1], "b": [-1], "c": [1], "d": [-1]}, groups=2)
    members = [device(id, labels=(1, 0) if id in "ab" else (0, 1)) for id in "abcd"]
    for number, expected in [(1, [0, 0, 1, 1]), (10, [0, 0, 1, 1]), (11, [0, 1, 0, 1])]:
        selector.choose(make_round(members, 2, number))
        assert list(selector.memory.groups.values()) == expected


def test_the_example_selector_keeps_the_fastest_and_rotates_the_rest():
    example = Path(__file__).parents[3] / "examples" / "fastest_first.py"
    devices = {f"d{i}": device(f"d{i}", 1 + i) for i in range(4)}
    fleet = FakeFleet(runpy.run_path(str(example))["FastestFirst"](), devices, cohort_size=2)
    assert [list(fleet.run_round().reasons) for _ in range(3)] == [
        ["d0", f"d{i}"] for i in (1, 2, 3)
    ]
