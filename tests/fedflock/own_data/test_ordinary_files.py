"""Simulated runs on files as other programs save them."""

import numpy as np
import pytest
from PIL import Image

import fedflock
from fedflock_common.errors import InputError
from tests.fedflock.own_data.test_honest_scores import in_own_folder, simulate, warned  # noqa: F401

pytestmark = pytest.mark.slow


def test_a_split_npz_of_grey_images_trains_an_image_model():
    rng, arrays = np.random.default_rng(0), {}
    for part, size in {"train": 40, "val": 12, "test": 14}.items():
        arrays[f"{part}_images"] = rng.integers(256, size=(size, 8, 8), dtype=np.uint8)
        arrays[f"{part}_labels"] = np.arange(size, dtype=np.uint8)[:, None] % 2
    np.savez("a.npz", **arrays)
    dataset = dict.fromkeys(("path", "validation", "test"), "a.npz")
    task = simulate("run", dataset, model="lenet", max_rounds=1).tasks["t"]
    assert (task.validation_samples, task.test_samples) == (12, 14)
    assert len(fedflock.load_model("run", "t").predict("a.npz")) == 14


def test_for_a_users_image_model_the_error_says_how_to_add_the_channel(tmp_path):
    np.savez("a.npz", x=np.arange(20 * 64).reshape(20, 8, 8).astype(np.uint8), y=np.arange(20) % 2)
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def build(shape, outputs):\n"
        "    return nn.Sequential(nn.Conv2d(1, outputs, 8), nn.Flatten())\n"
    )
    model = f"{tmp_path / 'net.py'}:build"
    with pytest.raises(InputError, match=r"`shape: \[1, 8, 8\]`"):
        simulate("first", "a.npz", model=model)
    summary = simulate("second", {"path": "a.npz", "channels": 1}, model=model, max_rounds=1)
    assert summary.tasks["t"].rounds == 1


def test_frames_with_a_narrow_range_of_16_bits_are_learnt(tmp_path):
    rng = np.random.default_rng(0)
    for number in range(60):
        frame = rng.integers(30_000, 30_020, (8, 8), np.uint16)
        frame[:, 4 * (number % 2) :][:, :4] += 30
        (folder := tmp_path / "frames" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(folder / f"{number}.tif")
    simulate("run", {"path": "frames", "image_size": 8}, training={"epochs": 5, "batch_size": 8})
    answers = fedflock.load_model("run", "t").predict("frames")
    assert [answer.value for answer in answers] == ["a"] * 30 + ["b"] * 30


def test_a_run_warns_of_a_counter_and_a_code_until_they_are_declared():
    gas = np.random.default_rng(0).uniform(5, 15, 100)
    gas[::10] = -200
    np.savetxt("log.txt", np.c_[np.arange(100), 2 * gas.clip(0), gas])
    dataset = {"path": "log.txt", "header": ["No", "probe", "gas"]}
    summary = simulate("first", dataset, loss="mse", max_rounds=1)
    assert "'No'" in warned(summary, "identifier_column")[None]
    assert "`missing: [-200]`" in warned(summary, "missing_value_code")[None]
    summary = simulate("second", dataset | {"missing": -200, "ignore": "No"}, loss="mse")
    assert not warned(summary, "identifier_column") | warned(summary, "missing_value_code")
    assert fedflock.load_model("second", "t").layout.label_mean == pytest.approx(10, abs=1)
