"""Scores and warnings of simulated runs on data that grows, leaks, vanishes or has other units."""

import itertools
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.datasets import load_digits

import fedflock
from fedflock.simulation import simulator
from fedflock_server.workflow.reading import check_workflow

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def simulate(out, dataset, *, name="t", seed=0, fleet=None, watcher=None, **keys):
    task = {"dataset": dataset, "model": "mlp", "selector": "random", "max_rounds": 2, **keys}
    workflow = {"seed": seed, "fleet": fleet or {"devices": 2}, "tasks": {name: task}}
    return simulator.simulate(
        check_workflow(workflow, {}), Path(out), Path(), watcher, report=False
    )


def warned(summary, kind):
    return {each.device: each.text for each in summary.warnings if each.kind == kind}


MEMORISE = {"max_rounds": 8, "training": {"optimizer": "adam", "learning_rate": 0.005, "epochs": 4}}


@pytest.mark.parametrize(("split", "is_honest"), [(None, True), ("random", False)])
def test_noise_stays_unlearnable_over_weeks_of_warm_starts(split, is_honest):
    rng, start = np.random.default_rng(0), {}
    x, y = rng.normal(size=(700, 40)), rng.integers(2, size=700)
    for week, size in enumerate([600, 650, 700]):
        order = rng.permutation(size)
        np.savez("noise.npz", x=x[order], y=y[order])
        dataset = {"path": "noise.npz", "split": split}
        summary = simulate(f"w{week}", dataset, name=f"t{week}", seed=week, **MEMORISE, **start)
        start = {"weights": f"w{week}/models/t{week}.safetensors"}
    assert (summary.tasks["t2"].validation_accuracy < 0.62) == is_honest
    assert bool(warned(summary, "trained_samples_scored")) != is_honest


def test_a_warm_start_from_a_model_that_trained_on_every_row_is_warned_of(readings):
    dataset = {"path": readings("all.csv"), "label": "fault"}
    simulate("first", dataset | {"validation": readings("held.csv")})
    summary = simulate("second", dataset, weights="first/models/t.safetensors")
    assert "with the split `none`" in warned(summary, "trained_samples_scored")[None]


def test_a_run_that_was_stored_without_its_split_keeps_the_random_one(readings, monkeypatch):
    dataset = {"path": readings("all.csv"), "label": "fault"}
    with monkeypatch.context() as patch:
        patch.setattr("fedflock_server.jobs.splits.choose_split", lambda *_: "random")
        simulate("out", dataset, fleet={"devices": 1})
    with closing(sqlite3.connect("out/state/run.db")) as database, database:
        database.execute("DELETE FROM run WHERE key = 'splits'")
    summary = simulate("out", dataset, fleet={"devices": 1}, max_rounds=3)
    assert summary.tasks["t"].validation_samples == summary.tasks["t"].test_samples == 30
    assert not warned(summary, "trained_samples_scored")
    readings("all.csv", each=77)
    summary = simulate("out", dataset, fleet={"devices": 1}, max_rounds=4)
    assert summary.tasks["t"].validation_samples == 33
    assert "has changed" in warned(summary, "trained_samples_scored")["device-1"]


def test_overlapping_windows_are_noticed_and_a_split_by_time_tells_the_truth():
    signal = np.random.default_rng(0).normal(size=(1300, 6)).cumsum(0)
    x = np.lib.stride_tricks.sliding_window_view(signal, 8, axis=0)
    np.savez("log.npz", x=x, y=np.arange(len(x)) // 60 % 2)
    leaky = simulate("leaky", {"path": "log.npz"}, **MEMORISE)
    honest = simulate("honest", {"path": "log.npz", "split": "time"}, **MEMORISE)
    assert "windows that overlap" in warned(leaky, "leaking_neighbours")[None]
    assert not warned(honest, "leaking_neighbours")
    assert leaky.tasks["t"].validation_accuracy > honest.tasks["t"].validation_accuracy + 0.15


def test_the_servers_test_data_needs_no_groups():
    x, y = np.random.default_rng(0).normal(size=(200, 2)), np.arange(200) % 2
    np.savez("parts.npz", x=x, y=y, part=np.arange(200) // 4)
    np.savez("test.npz", x=x[:30], y=y[:30])
    dataset = {"path": "parts.npz", "test": "test.npz", "split": "group", "split_by": "part"}
    assert simulate("out", dataset).tasks["t"].test_samples == 30


def test_a_device_in_other_units_is_named_and_costs_little():
    x, y = load_digits(return_X_y=True)
    np.savez("held.npz", x=x[1300:], y=y[1300:])
    dataset = {"path": "sites.npz", "subject": "site", "validation": "held.npz"}
    keys = {"fleet": {"devices": 5, "partition": "natural"}, **MEMORISE}

    def run(out, factor, **more):
        sites = np.where(y[:1300] < 2, 0, np.arange(1300) % 5)  # only site 0 has two of the classes
        np.savez(
            "sites.npz", x=x[:1300] * np.where(sites, 1, factor)[:, None], y=y[:1300], site=sites
        )
        summary = simulate(out, dataset, **keys | more)
        return summary.tasks["t"].validation_accuracy, warned(summary, "other_units")

    (clean, nobody), (guarded, named) = run("clean", 1), run("guarded", 100)
    assert not nobody and len(named) == 1
    assert guarded > clean - 0.02
    assert run("unguarded", 100, guards=False)[0] < clean - 0.1
    assert run("guarded", 100, max_rounds=9)[1].keys() == named.keys()
    assert not run("guarded", 1, max_rounds=10)[1]


def test_classes_in_another_order_keep_what_was_learnt(readings):
    dataset = {"path": readings("all.csv"), "label": "fault"}
    simulate("first", dataset, **MEMORISE)
    other = dataset | {"classes": ["ok", "hot", "loose"], "columns": ["shake", "heat"]}
    still = {"training": {"learning_rate": 1e-9}, "max_rounds": 1}
    summary = simulate("second", other, weights="first/models/t.safetensors", **still)
    assert summary.tasks["t"].validation_accuracy == 1
    assert not warned(summary, "trained_samples_scored")


def test_a_finished_run_says_that_nothing_is_left_to_train(readings, caplog):
    dataset = {"path": readings("all.csv"), "label": "fault"}
    assert not warned(simulate("out", dataset), "nothing_to_train")
    readings("all.csv", each=90)
    for _ in range(2):
        caplog.clear()
        summary = simulate("out", dataset)
        assert summary.status == "completed"
        assert "weights: out/models/t.safetensors" in warned(summary, "nothing_to_train")[None]
        assert caplog.text.count("nothing is left to train") == 1
    assert not warned(simulate("out", dataset, max_rounds=3), "nothing_to_train")


def test_a_model_whose_code_changed_during_the_run_is_warned_of(readings, tmp_path):
    dataset, keys = {"path": readings("all.csv"), "label": "fault"}, {"model": "models.py:narrow"}
    simulate("out", dataset, **keys)
    (tmp_path / "models.py").write_text(
        (tmp_path / "models.py").read_text().replace("ReLU", "Tanh")
    )
    summary = simulate("out", dataset, max_rounds=3, **keys)
    assert "gives other outputs" in warned(summary, "stale_code")[None]


def test_photos_that_vanish_are_left_out_of_training_and_scores(tmp_path, monkeypatch):
    monkeypatch.setattr("fedflock_common.data.own_data.images._CACHE_BYTES", 0)
    rng = np.random.default_rng(0)
    for part, number in itertools.product(("photos", "held"), range(60)):
        (folder := tmp_path / part / "abc"[number % 3]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(40, size=(2, 2), dtype=np.uint8) + np.uint8(100 * (number % 3))
        Image.fromarray(pixels).save(folder / f"{number}.bmp")

    def delete(summary):
        if summary.tasks["t"].rounds == 1:
            shutil.rmtree("photos/a", ignore_errors=True)
            (tmp_path / "held/a/0.bmp").unlink(missing_ok=True)

    dataset = {"path": "photos", "validation": "held", "image_size": 2}
    summary = simulate("out", dataset, watcher=delete, **MEMORISE)
    named = warned(summary, "unreadable_samples")
    assert named.keys() == {"device-1", "device-2", None}
    assert "no longer exists" in named["device-1"]
    assert summary.tasks["t"].validation_samples == 59
    # A blank is the mean image, which is of class b. Blanks of class a would confuse the two.
    answers = fedflock.load_model("out", "t").predict("held/b")
    assert min(each.probabilities["b"] for each in answers) > 0.8
