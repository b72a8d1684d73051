"""Users' own data and models, partitioned over an emulated fleet, through the Python API."""

import asyncio

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import fedflock
from fedflock_common.models.builtin import build_model

pytestmark = pytest.mark.slow


@pytest.fixture
def run_tasks(tmp_path, monkeypatch, readings):
    monkeypatch.chdir(tmp_path)
    usual = {
        "dataset": {"path": readings("all.csv"), "label": "fault"},
        "model": "models.py:build",
        "selector": "random",
        "max_rounds": 3,
    }

    def run_tasks(how=fedflock.simulate, out="out", **tasks):
        tasks = {name: usual | task for name, task in tasks.items()}
        return how({"fleet": {"devices": 3}, "tasks": tasks}, out)

    return run_tasks


def model(task, out="out"):
    return load_file(f"{out}/models/{task}.safetensors")


def test_devices_hold_samples_back_and_score_the_model(run_tasks):
    summary = run_tasks(a={"target_accuracy": 0.95, "max_rounds": 30}).summary
    task = summary.tasks["a"]
    assert summary.status == "completed"
    assert 15 < task.validation_samples < 45 and 15 < task.test_samples < 45  # a seventh of 210
    assert task.test_accuracy > 0.9


def test_a_set_on_the_server_scores_it_and_devices_train_on_everything(run_tasks, readings):
    dataset = {"path": "all.csv", "label": "fault", "validation": readings("held.csv", each=11)}
    last = run_tasks(a={"dataset": dataset | {"test": readings("test.csv", each=4)}}).rounds()[-1]
    assert (last.validation_samples, last.test_samples) == (33, 12)
    assert sum(device.samples for device in last.devices) == 210


def test_regression_reaches_its_error_in_the_labels_units(run_tasks, readings):
    dataset = {"path": readings("power.csv", columns=("heat", "shake", "power")), "label": "power"}
    task = {"dataset": dataset, "model": "mlp", "target_error": 5, "max_rounds": 60}
    rounds = run_tasks(a=task).rounds()
    assert rounds[0].validation_error > 10  # the labels' deviation is 57
    assert 0.5 < rounds[-1].validation_error <= 5 < rounds[-2].validation_error
    assert rounds[-1].validation_accuracy is None
    stricter = run_tasks(a=task | {"target_error": 0.01}).summary
    assert (stricter.status, stricter.tasks["a"].rounds) == ("target_missed", 60)


def test_a_resumed_run_with_dropout_equals_an_unbroken_one(run_tasks):
    task = {"training": {"optimizer": "adamw"}, "loss": "focal"}
    run_tasks(a=task | {"max_rounds": 1})
    run_tasks(a=task)
    run_tasks(out="whole", a=task)
    np.testing.assert_equal(model("a"), model("a", "whole"))


@pytest.mark.parametrize("how", [fedflock.simulate, fedflock.run])
def test_a_child_inherits_and_its_frozen_layers_travel_once(run_tasks, readings, how):
    two = {"path": readings("two.csv", classes=("ok", "hot")), "label": "fault"}

    async def in_a_notebook():
        return run_tasks(how, a={}, b={"dataset": two, "init_from": "a", "freeze": "body"})

    rounds = [round for round in asyncio.run(in_a_notebook()).rounds() if round.task == "b"]
    parent, child = model("a"), model("b")
    body = [name for name in parent if name.startswith("body.")]
    np.testing.assert_equal({n: child[n] for n in body}, {n: parent[n] for n in body})
    assert (parent["head.bias"].shape, child["head.bias"].shape) == ((3,), (2,))
    first, *later = ([device.bytes_down for device in round.devices] for round in rounds)
    assert min(first) > 40_000
    assert max(map(max, later)) < 500
    assert max(device.bytes_up for round in rounds for device in round.devices) < 500


def test_starting_weights_are_taken_where_they_fit(run_tasks):
    start = build_model("models.py:build", (2,), 7, seed=5).state_dict()
    torch.save(start, "start.pt")
    run_tasks(a={"weights": "start.pt", "freeze": ["body.0"]})
    assert (model("a")["body.0.weight"] == start["body.0.weight"].numpy()).all()
    assert (model("a")["body.4.weight"] != start["body.4.weight"].numpy()).any()


@pytest.mark.parametrize(
    ("task", "message"),
    [
        ({"model": "models.py:bild"}, "unknown name 'bild'; did you mean 'build'"),
        ({"model": "model.py:build"}, "tasks.a.model: there is no file"),
        ({"model": "models.py"}, "as in models.py:build"),
        ({"model": "lenet"}, "a: lenet takes images"),
        (
            {"model": "bad.py:wide"},
            r"gives \(2, 9\) for 2 samples, and the data needs \(2, 3\)",
        ),
        ({"model": "bad.py:other"}, r"cannot take a float32 batch of samples of shape \(2,\)"),
        ({"model": "bad.py:nothing"}, "returned NoneType, not a torch.nn.Module"),
        ({"model": "bad.py:InPlace"}, "runs, but cannot be trained"),
        ({"selector": "greedyfed"}, "greedyfed needs dataset.validation"),
        ({"freeze": "bod"}, "unknown layer 'bod'; did you mean 'body'"),
        ({"freeze": ["body", "head"]}, "nothing left to train"),
        ({"weights": "all.csv"}, "neither safetensors nor a plain state dict"),
        ({"weights": "module.pt"}, "neither safetensors nor a plain state dict"),
        ({"weights": "other.pt"}, "no tensor of other.pt has the name and shape"),
        ({"dataset": {"label": "fault"}}, "an emulated fleet needs dataset.path"),
        ({"dataset": {"path": "all.csv", "lable": "fault"}}, "did you mean 'label'"),
        ({"loss": "mse", "target_accuracy": 0.9}, "use target_error"),
        ({"init_from": "b"}, "unknown task 'b'"),
    ],
)
def test_a_mistake_is_named(run_tasks, tmp_path, task, message):
    (tmp_path / "bad.py").write_text(
        "from torch.nn import Linear\n"
        "wide, other, nothing = lambda: Linear(2, 9), lambda: Linear(5, 3), lambda: None\n"
        "class InPlace(Linear):\n"
        "    def __init__(self): super().__init__(2, 3)\n"
        "    def forward(self, x): return super().forward(x).relu().add_(1)"
    )
    torch.save(torch.nn.Linear(1, 1), "module.pt")
    torch.save(torch.nn.Linear(1, 1).state_dict(), "other.pt")
    with pytest.raises(fedflock.InputError, match=message):
        run_tasks(a=task)


def test_a_model_that_was_edited_does_not_resume(run_tasks, tmp_path):
    run_tasks(a={"max_rounds": 1})
    (moved := tmp_path / "moved").mkdir()
    (moved / "all.csv").write_bytes((tmp_path / "all.csv").read_bytes())
    (moved / "models.py").write_text((tmp_path / "models.py").read_text().replace("256", "64"))
    with pytest.MonkeyPatch.context() as patch, pytest.raises(fedflock.InputError, match="body"):
        patch.chdir(moved)
        run_tasks(out=tmp_path / "out", a={})


def test_a_parent_with_nothing_to_inherit_is_refused_before_it_trains(run_tasks, tmp_path):
    with pytest.raises(fedflock.InputError, match=r"no tensor of task a \(see init_from\)"):
        run_tasks(a={"model": "mlp"}, b={"init_from": "a"})
    assert not (tmp_path / "out/rounds.jsonl").read_text()


def test_a_model_file_that_is_edited_between_calls_is_read_again(run_tasks, tmp_path):
    run_tasks(out="first", a={"max_rounds": 1})
    (tmp_path / "models.py").write_text((tmp_path / "models.py").read_text().replace("256", "128"))
    run_tasks(a={"max_rounds": 1})
    assert model("a")["body.0.bias"].shape == (128,)


def test_a_shard_with_none_of_the_listed_classes_is_empty(run_tasks):
    dataset = {"path": "all.csv", "label": "fault", "classes": ["ok", "hot"]}
    task = {"dataset": dataset, "model": "mlp", "max_rounds": 1}
    workflow = {"fleet": {"devices": 30, "partition": {"dirichlet": 0.01}}, "tasks": {"a": task}}
    assert fedflock.simulate(workflow, "out").summary.status == "completed"


def test_training_that_diverges_fails_the_task_and_spoils_no_file(run_tasks, readings):
    dataset = {"path": readings("power.csv", columns=("heat", "shake", "power")), "label": "power"}
    task = {"dataset": dataset, "model": "mlp", "loss": "mse", "max_rounds": 10}
    for _ in range(2):
        assert run_tasks(a=task | {"training": {"learning_rate": 20}}).summary.status == "failed"
