"""Simulations of the default method on sites that differ in their inputs and speeds."""

import json

import numpy as np
import pytest

import fedflock
from tests.sites import sites_workflow

pytestmark = pytest.mark.slow


def simulate(folder, selector, **task):
    """Each site has the same four classes in other places."""
    rng, speeds, task = np.random.default_rng(0), [5000, 5000, 50], task | {"selector": selector}
    centres = 1.5 * rng.normal(size=(len(speeds), 4, 12))
    for name, count in {"train": 400 * len(speeds), "validation": 600}.items():
        site, y = np.arange(count) % len(speeds), rng.integers(4, size=count)
        x = rng.normal(centres[site, y])
        np.savez(folder / name, x=x.astype(np.float32), y=y, site=site)
    dataset = {"path": str(folder / "train.npz"), "validation": str(folder / "validation.npz")}
    workflow = {
        "fleet": {"devices": len(speeds), "partition": "natural", "samples_per_second": speeds},
        "tasks": {"t": {"dataset": dataset | {"subject": "site"}, "model": "mlp", **task}},
    }
    return fedflock.simulate(workflow, folder / selector)


@pytest.mark.parametrize("task", [{"max_rounds": 10}, {"max_rounds": 500, "target_accuracy": 0.95}])
def test_a_site_that_is_a_hundred_times_slower_is_learnt_and_sooner_than_by_fedavg(tmp_path, task):
    ours, theirs = (simulate(tmp_path, selector, **task) for selector in ("adaptive", "random"))
    accuracy, baseline = (each.summary.tasks["t"].validation_accuracy for each in (ours, theirs))
    assert accuracy > max(baseline - 0.015, 0.93) and ours.warnings == []
    assert ours.summary.completion_s < theirs.summary.completion_s / 3


def test_a_device_that_slows_down_uploads_what_it_has_by_the_deadline(tmp_path):
    slowdown = {"normal_s": 0.3, "slow_s": 0.2, "factor": 4}
    workflow = sites_workflow(tmp_path, selector="adaptive", max_rounds=6)
    workflow["fleet"]["samples_per_second"] = 1000
    result = fedflock.simulate(workflow | {"simulation": {"slowdown": slowdown}}, tmp_path / "out")
    rounds = map(json.loads, (result.folder / "rounds.jsonl").read_text().splitlines())
    devices = [
        (each, round["notes"]["deadline_s"]) for round in rounds for each in round["devices"]
    ]
    assert {each["outcome"] for each, _ in devices} == {"accepted"}
    late_s = max(each["compute_s"] - 1.25 * deadline_s for each, deadline_s in devices)
    assert 0 < late_s <= 0.05 + 32 * 4 / 1000
