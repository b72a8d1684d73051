"""Simulations of the default method on sites that differ in their inputs and speeds."""

import json

import numpy as np
import pytest

import fedflock

pytestmark = pytest.mark.slow


def simulate(folder, speeds, **task):
    """Each site has the same four classes in other places."""
    rng = np.random.default_rng(0)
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
    result = fedflock.simulate(workflow, folder / "out")
    lines = (result.folder / "rounds.jsonl").read_text().splitlines()
    return result, [json.loads(line) for line in lines]


@pytest.mark.parametrize("task", [{"max_rounds": 10}, {"max_rounds": 500, "target_accuracy": 0.95}])
def test_a_site_that_is_a_hundred_times_slower_is_learnt(tmp_path, task):
    result, rounds = simulate(tmp_path, [5000, 5000, 50], **task)
    assert rounds[-1]["validation_accuracy"] >= 0.95 and len(rounds) <= 25
    assert result.warnings == []
