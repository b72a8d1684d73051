"""The demo's workflow in the simulator: real selectors, training and scheduling, in one process."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import fedflock
from fedflock.simulation.simulator import simulate
from fedflock_common.data.datasets import load
from fedflock_server.workflow.reading import load_workflow

pytestmark = pytest.mark.slow

DEMO = Path(fedflock.__file__).with_name("demo.yaml")


@pytest.mark.parametrize(("seed", "scheduler"), [(0, "ppo"), (1, "heft"), (2, "heft")])
def test_every_task_ends_well_above_its_majority_class(seed, scheduler, tmp_path):
    workflow = load_workflow(DEMO, {"seed": seed, "scheduler": scheduler})
    summary = simulate(workflow, tmp_path / "run", tmp_path / "data")
    assert summary.status == "completed"
    for name, task in summary.tasks.items():
        labels = load(workflow.tasks[name].dataset, tmp_path, seed).test.labels
        assert task.test_accuracy > np.bincount(labels).max() / len(labels) + 0.2
    assert scheduler in {task.assigned_by for task in summary.tasks.values()}


@pytest.mark.parametrize("selector", ["fedcsga", "fedmix"])
def test_a_slowed_device_is_measured_as_slow_and_then_chosen_less(selector, tmp_path):
    task = {"dataset": "digits", "model": "mlp", "devices_per_round": 2, "max_rounds": 20}

    def turns(speed):
        fleet = {"devices": 4, "samples_per_second": [speed, 1000, 1000, 1000]}
        changes = {"tasks": {"t": task | {"selector": selector}}, "clusters": 1, "fleet": fleet}
        simulate(load_workflow(DEMO, changes), tmp_path / str(speed), tmp_path / "data")
        lines = (tmp_path / str(speed) / "rounds.jsonl").read_text().splitlines()
        devices = [device for line in lines for device in json.loads(line)["devices"]]
        for device in devices:
            own_speed = speed if device["id"] == "device-1" else 1000
            assert device["samples"] / device["compute_s"] == pytest.approx(own_speed, rel=0.15)
        return Counter(device["id"] for device in devices)["device-1"]

    assert 0 < turns(100) < 0.7 * turns(1000)
