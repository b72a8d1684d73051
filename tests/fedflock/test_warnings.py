"""Simulations of faulty models, as the API and the commands report them."""

import json

import numpy as np
import pytest
import torch

import fedflock
from tests.sites import CLASSES, sites_workflow, write_sites

pytestmark = pytest.mark.slow

MODEL_KINDS = ("no_better_than_baseline", "diverged", "test_gap", "badly_served")


def simulate(folder, **keys):
    return fedflock.simulate(sites_workflow(folder, **keys), folder / "out")


def kinds(result):
    return [each.kind for each in result.warnings if each.kind in MODEL_KINDS]


def test_a_healthy_run_has_its_figures_and_no_warning(tmp_path, caplog):
    result = simulate(tmp_path)
    task = result.summary.tasks["pumps"]
    assert result.warnings == [] and not caplog.records
    assert sorted(task.confusion) == sorted(CLASSES) and len(task.device_scores) == 4
    first, *_, last = map(json.loads, (result.folder / "rounds.jsonl").read_text().splitlines())
    losses = [device["loss"] for device in last["devices"]]
    assert min(losses) < last["training_loss"] < min(max(losses), first["training_loss"])


def test_a_confusion_matrix_has_a_row_for_each_true_class(tmp_path):
    shifted = write_sites(tmp_path / "shifted.csv", {"lab": 90}, odd="lab")
    task = simulate(tmp_path, dataset={"validation": shifted}).summary.tasks["pumps"]
    mistaken = {truth: max(row, key=row.get) for truth, row in task.confusion.items()}
    assert mistaken == dict(zip(CLASSES, CLASSES[1:] + CLASSES[:1], strict=True))


def test_test_data_from_other_conditions_shows_as_a_gap(tmp_path):
    later = write_sites(tmp_path / "later.csv", {"old": 100, "new": 100}, odd="new", seed=1)
    assert kinds(simulate(tmp_path, dataset={"test": later})) == ["test_gap"]


def test_a_regression_on_noise_is_no_better_than_the_mean(tmp_path):
    rng = np.random.default_rng(0)
    np.savez(tmp_path / "noise.npz", x=rng.normal(size=(700, 3)), y=rng.normal(500, 40, 700))
    task = {"dataset": str(tmp_path / "noise.npz"), "model": "mlp", "loss": "mse", "max_rounds": 2}
    result = fedflock.simulate({"fleet": {"devices": 2}, "tasks": {"a": task}}, tmp_path / "out")
    (warning,) = result.warnings
    error_of_mean = float(warning.text.split("that of the mean is ")[1].split(". ")[0])
    assert error_of_mean == pytest.approx(40, rel=0.2)


@pytest.mark.parametrize("rate", [10, 100])
def test_too_high_a_learning_rate_is_named_as_divergence(tmp_path, rate):
    assert kinds(simulate(tmp_path, training={"learning_rate": rate})) == ["diverged"]


def test_the_terminal_shows_a_warning_when_it_comes_at_the_end_and_in_status(terminals):
    terminals.workflow(sites_workflow(terminals.folder, noise=True))
    printed = terminals.run("simulate", "workflow.yaml", "--out", "out")
    (warning,) = terminals.summary()["warnings"]
    line = f"warning: pumps: {warning['text']}"
    assert warning["kind"] == "no_better_than_baseline" and printed.count(line) == 2
    assert "completed, 1 warning" in printed and "seconds, with 1 warning;" in printed
    status = terminals.run("status", "out")
    assert line in status and "Every task completed, with 1 warning" in status


def test_the_best_model_outlives_a_resume_and_can_predict_and_be_exported(terminals):
    folder, rounds = terminals.folder, "tasks.pumps.max_rounds"
    workflow = sites_workflow(folder, noise=True, dataset={"split": "random"})
    for last in (4, 8):
        result = fedflock.simulate(workflow, folder / "out", set={rounds: last})
    best = max(result.rounds(), key=lambda r: (r.validation_accuracy, -r.validation_loss)).round
    assert result.summary.tasks["pumps"].best_round == best < 8
    fedflock.simulate(workflow, folder / "stopped", set={rounds: best})

    predict = ("pumps", "sites.csv", "--probabilities")
    expected = terminals.run("predict", "stopped", *predict)
    assert terminals.run("predict", "out", *predict, "--best") == expected
    assert terminals.run("predict", "out", *predict) != expected
    terminals.run("export", "out", "pumps", "--best")
    exported = torch.load(folder / "out/best-models/pumps.pt", weights_only=True)
    state = fedflock.load_model(folder / "stopped", "pumps").module.state_dict()
    assert all(torch.equal(exported[name], tensor) for name, tensor in state.items())
