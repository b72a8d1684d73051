"""Measure how honest each split's validation score is: python -m benchmarks.splits

Run it from the repository's root, with UCI HAR in $FEDFLOCK_DATA.
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
import torch

import fedflock
from fedflock_common.data.datasets import data_folder, load

WEEKS, SEEDS = 6, range(3)


def noise_over_weeks(split: str, seed: int, folder: Path) -> list[float]:
    """Labels are coin flips. The file grows and is shuffled, and each run starts from the last."""
    rng, start, scores = np.random.default_rng(seed), {}, []
    inputs, labels = rng.normal(size=(2000, 40)), rng.integers(2, size=2000)
    for week in range(WEEKS):
        order = rng.permutation(1000 + 200 * week)
        np.savez(folder / "noise.npz", x=inputs[order], y=labels[order])
        task = {
            "dataset": {"path": str(folder / "noise.npz"), "split": split},
            "model": "mlp",
            "selector": "random",
            "max_rounds": 8,
            "training": {"optimizer": "adam", "learning_rate": 0.005, "epochs": 4},
        }
        out = folder / f"{split}-{seed}-{week}"
        workflow = {"seed": seed, "fleet": {"devices": 2}, "tasks": {"task": task | start}}
        scores.append(fedflock.simulate(workflow, out).summary.tasks["task"].validation_accuracy)
        start = {"weights": str(out / "models" / "task.safetensors")}
    return scores


def overlapping_windows(split: str, folder: Path) -> str:
    """HAR's windows overlap by half. Its test data is from other people."""
    har = load("har", data_folder(None), 0)
    np.savez(folder / "har.npz", x=har.train.inputs, y=har.train.labels, person=har.subjects)
    np.savez(folder / "others.npz", x=har.test.inputs, y=har.test.labels)
    dataset = {"path": str(folder / "har.npz"), "test": str(folder / "others.npz")}
    task = {
        "dataset": dataset | {"subject": "person", "split": split},
        "model": "cnn1d",
        "selector": "random",
        "max_rounds": 10,
    }
    result = fedflock.simulate({"fleet": {"devices": 2}, "tasks": {"task": task}}, folder / split)
    scores, kinds = result.summary.tasks["task"], [each.kind for each in result.warnings]
    return f"validation {scores.validation_accuracy:.3f}, test {scores.test_accuracy:.3f}, {kinds}"


def main() -> None:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for split in ("content", "random"):
            runs = [noise_over_weeks(split, seed, Path(scratch)) for seed in SEEDS]
            print(f"noise, {split}: by week {np.mean(runs, 0).round(2)}", flush=True)
        for split in ("content", "group"):
            print(f"HAR, {split}: {overlapping_windows(split, Path(scratch))}", flush=True)


if __name__ == "__main__":
    main()
