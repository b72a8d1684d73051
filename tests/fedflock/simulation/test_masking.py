"""Secure aggregation in the simulator, with the features that it must work with."""

import json
import secrets

import numpy as np
import pytest

import fedflock
from fedflock_common.errors import InputError
from fedflock_common.tensors.weights import decode
from tests.fedflock.flower import test_plain_clients as flower

MASKED = {"secure_aggregation": True}


def simulate(out, devices=4, top=None, **task):
    task = {"dataset": "digits", "model": "mlp", "privacy": MASKED, "max_rounds": 6} | task
    settings = {"fleet": {"devices": devices}, "tasks": {"t": task}, **(top or {})}
    return fedflock.simulate(settings, out)


def model(result):
    return decode((result.folder / "models/t.safetensors").read_bytes())


def accuracy(result):
    return result.summary.tasks["t"].validation_accuracy


def test_it_learns_as_well_as_without_masks_and_a_resumed_run_is_the_same(tmp_path):
    fixed = {"selector": "random", "server_optimizer": "whitened", "max_rounds": 4}
    plain = simulate(tmp_path / "plain", privacy={}, **fixed)
    whole = simulate(tmp_path / "whole", **fixed)
    assert accuracy(whole) > accuracy(plain) - 0.02 > 0.8
    simulate(tmp_path / "resumed", **fixed | {"max_rounds": 2})
    resumed = model(simulate(tmp_path / "resumed", **fixed))
    for name, tensor in model(whole).items():
        np.testing.assert_array_equal(resumed[name], tensor)


def test_times_and_bytes_do_not_depend_on_the_random_order_ids(tmp_path, monkeypatch):
    top, rounds = {"fleet": {"devices": 4, "links": {"rate": "200kbit"}}}, []
    for name, draw in (("low", lambda bits: 1), ("high", lambda bits: 2**bits - 1)):
        monkeypatch.setattr(secrets, "randbits", draw)
        rounds.append(simulate(tmp_path / name, top=top, max_rounds=1).rounds())
    assert rounds[0] == rounds[1]


@pytest.mark.slow
@pytest.mark.parametrize(
    "task", [{}, {"work_plan": "fitted", "deadline_s": 5}, {"privacy": MASKED | {"sparse": True}}]
)
def test_it_goes_on_while_devices_of_unlike_speed_come_and_go(tmp_path, task):
    fleet = {"devices": 12, "samples_per_second": [100, 400], "links": {"rate": "2Mbit"}}
    top = {"fleet": fleet, "simulation": {"dropout": {"present_s": 8, "absent_s": 3}}}
    result = simulate(tmp_path, top=top, max_rounds=10, **task)
    outcomes = [[each.outcome for each in round.devices] for round in result.rounds()]
    assert any(set(each) != {"accepted"} for each in outcomes)
    assert all(each.count("accepted") not in (1, 2) for each in outcomes)
    assert accuracy(result) > 0.6


def test_two_tasks_on_small_clusters_borrow_each_others_devices(tmp_path):
    task = {"dataset": "digits", "model": "mlp", "privacy": MASKED, "max_rounds": 2}
    top = {"clusters": 2, "scheduler": "heft", "tasks": {"t": task, "u": task}}
    result = simulate(tmp_path, top=top)
    assert result.summary.status == "completed"
    assert all(len(round.devices) >= 3 for round in result.rounds())
    assert "masked_sum_lost" not in [warning.kind for warning in result.warnings]


def test_flower_clients_fit_once_a_round_and_are_weighted_by_their_examples(tmp_path):
    sites = [(1.0, 20), (2.0, 30), (-3.0, 150), (9.0, 0)]
    flower.simulate(tmp_path, sites=sites, privacy=MASKED)
    mean = np.average([value for value, _ in sites], weights=[size for _, size in sites])
    flower.assert_is_fedavg(flower.final(tmp_path), 3, mean, tolerance=0.02)
    assert [call["server-round"] for call in flower.calls(tmp_path)] == [1, 2, 3]


@pytest.mark.slow
@pytest.mark.parametrize("unit", ["record", "device"])
def test_it_combines_with_differential_privacy(tmp_path, unit):
    budget = {"epsilon": 200 if unit == "device" else 8, "unit": unit}
    result = simulate(tmp_path, privacy=MASKED | budget, max_rounds=2, devices=3)
    summary = json.loads((result.folder / "summary.json").read_text())["tasks"]["t"]
    assert 0 < summary["epsilon"] <= budget["epsilon"]
    assert summary["rounds"] == 2
    assert accuracy(result) > 0.3


@pytest.mark.parametrize(
    ("task", "cause"),
    [
        ({"aggregation": "robust"}, "robust compares single updates"),
        ({"codec": "topk"}, "set `sparse: true`"),
        ({"selector": "greedyfed"}, "greedyfed scores single updates"),
        ({"devices_per_round": 2}, "needs 3 to 1024 devices in a round"),
        ({"devices": 2}, "needs at least 3 devices"),
        ({"privacy": {"sparse": True}}, "sparse needs `secure_aggregation: true`"),
        ({"privacy": MASKED | {"roster": "absent.json"}}, "cannot read the roster"),
    ],
)
def test_what_masking_excludes_is_refused_with_the_reason(tmp_path, task, cause):
    with pytest.raises(InputError, match=cause):
        simulate(tmp_path, **task)
