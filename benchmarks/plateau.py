"""Does speed cost accuracy? python -m benchmarks.plateau [--case NAME] [--seed N]

FedAvg and adaptive train on the mixed fleet with the default settings and no target. Accuracy is
the mean over the last rounds, on test data, and so is each class's. Runs in the table are skipped.
"""

import argparse
import csv
import itertools
import logging
import tempfile
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import numpy as np
import torch

from benchmarks import quick_lenet
from fedflock.simulation.simulator import simulate
from fedflock_common.data.datasets import data_folder
from fedflock_common.data.datasets.partition import partition_indices
from fedflock_server.jobs.global_model import GlobalModel
from fedflock_server.workflow import load_workflow

HERE = Path(__file__).parent
CASES = {"fashion": "fashion", "cifar10": "cifar10", "slow classes": "fashion"}
METHODS = {
    "FedAvg": {"selector": "random", "codec": "none", "max_rounds": 250},
    "adaptive": {"selector": "adaptive", "codec": "auto", "max_rounds": 500},  # of half the work
}
LAST_ROUNDS = 20
SLOW_CLASSES = [2, 7]
"""Pullovers and sneakers: each has a look-alike that would take its place."""
COLUMNS = ["case", "seed", "method", "seconds", "accuracy", "worst_class"]


def slow_classes(fleet):
    """A partition in which only the slowest devices hold SLOW_CLASSES."""
    slowest = [n for n in range(fleet.devices) if fleet.speed(n) == min(fleet.samples_per_second)]

    def partition(dataset, how, devices, seed):
        labels, parts = dataset.train.labels, [[] for _ in range(devices)]
        rare = np.isin(labels, SLOW_CLASSES)
        for holders, mask in ((slowest, rare), (range(devices), ~rare)):
            shares = partition_indices(labels[mask], None, how, len(holders), seed)
            for holder, share in zip(holders, shares, strict=True):
                parts[holder].append(np.flatnonzero(mask)[share])
        return [np.sort(np.concatenate(part)) for part in parts]

    return partition


def measure(case: str, seed: int, keys: dict) -> list[float]:
    keys = {"dataset": CASES[case], "target_accuracy": None, "test_rounds": LAST_ROUNDS, **keys}
    changes = {"seed": seed} | {f"tasks.*.{key}": value for key, value in keys.items()}
    workflow = load_workflow(HERE / "studies/workflows/mixed-fleet.yaml", changes)
    recalls, evaluate = [], GlobalModel.evaluate

    def note_classes(*arguments):
        if test := (scores := evaluate(*arguments)).test:
            recalls.append(np.divide(test.correct, test.seen))
        return scores

    with ExitStack() as stack:
        stack.enter_context(patch.object(GlobalModel, "evaluate", note_classes))
        if case == "slow classes":
            partitioner = slow_classes(workflow.fleet)
            stack.enter_context(patch("fedflock.simulation.fleet.partition", partitioner))
        out = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        seconds = simulate(workflow, out, data_folder()).completion_s
    by_class = 100 * np.mean(recalls, 0)  # both datasets test as many of each class
    return [round(seconds), round(by_class.mean(), 2), round(by_class.min(), 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--case", action="append", choices=CASES)
    parser.add_argument("--seed", action="append", type=int)
    parser.add_argument("--out", type=Path, default=HERE / "results/plateau.csv")
    options = parser.parse_args()
    torch.set_num_threads(1)
    logging.getLogger("fedflock").setLevel(logging.ERROR)
    quick_lenet.install()
    if not options.out.exists():
        options.out.write_text(",".join(COLUMNS) + "\n")
    done = {tuple(row[:3]) for row in csv.reader(options.out.read_text().splitlines())}
    for seed, case, name in itertools.product(
        options.seed or range(5), options.case or CASES, METHODS
    ):
        if (case, str(seed), name) not in done:
            row = ",".join(map(str, [case, seed, name, *measure(case, seed, METHODS[name])]))
            print(row, flush=True)
            with options.out.open("a") as table:
                table.write(row + "\n")


if __name__ == "__main__":
    main()
