"""Compare an example on real processes with the same code trained centrally.

    python -m benchmarks.examples examples/defects/workflow.yaml --seeds 1 2 3

The fleet gets evenly dealt data, and runs all of `max_rounds` without a target. The central model
starts from the same weights, and takes as many samples from the same training rows, in one run of
one optimizer. It is trained once for each of `--central`, and the best mean is the rival. Both last
models are scored by the same code on the same validation rows. `--score` changes keys for that
scoring alone, so that it can use more rows than each round does, or other ones.
"""

import argparse
import logging
import math
import tempfile
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from statistics import fmean
from unittest.mock import patch

import numpy as np
import torch

import fedflock
from fedflock.simulation.fleet import make_devices
from fedflock_client.learners.app_learner import AppTrainer
from fedflock_client.learners.app_optimizer import app_optimizer, described_optimizer
from fedflock_common.apps.runner import AppRunner, all_seeded
from fedflock_common.data.datasets import data_folder
from fedflock_common.models.score import merge_scores
from fedflock_common.models.state import get_weights
from fedflock_common.tensors.weights import Weights, decode
from fedflock_common.wire.orders import Order
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.jobs.run import Run, load_datasets, open_store
from fedflock_server.workflow.goal import TARGET_KEYS
from fedflock_server.workflow.reading import load_workflow, parse_overrides


def federated(path: Path, overrides: dict, task: str, out: Path, real: bool) -> tuple[Weights, int]:
    """The last model, and the number of samples in the updates that it is made of."""
    counts, record = [], Assignment.record

    def counting(assignment, *arguments):
        counts.append(assignment.metrics.samples_seen)
        return record(assignment, *arguments)

    with patch.object(Assignment, "record", counting):
        result = (fedflock.run if real else fedflock.simulate)(path, out, set=overrides)
    if result.summary.status != "completed":
        raise SystemExit(f"the run has {result.summary.status}: {result.warnings}")
    return decode((out / "models" / f"{task}.safetensors").read_bytes()), sum(counts)


class Central:
    """All devices' rows on one machine. The devices' Learners share one model."""

    def __init__(self, run: Run, task: str, datasets: dict) -> None:
        shards = (device._shards.get(task) for device in make_devices(run, datasets))
        self._learners = [each for each in shards if each]
        self._run, self._task, self._server = run, task, run.models[task]
        self._spec = run.workflow.tasks[task]
        self._start = {name: array.copy() for name, array in self._server.state.items()}

    def train(self, samples: int, decays: bool, factor: float) -> Weights:
        """`factor` scales the learning rate. If it `decays`, it follows a cosine to 0."""
        first, usual, seed = self._learners[0], self._spec.training[0], self._run.workflow.seed
        training = usual.model_copy(update={"learning_rate": usual.learning_rate * factor})
        first.load(self._start)
        model = first.trainer.model.train()
        for name in self._server.lora_factors:  # one machine trains both factors
            model.get_parameter(name).requires_grad_(True)
        for name, layer in model.named_modules():
            if f"{name}.running_mean" in first.frozen:
                layer.eval()
        runner = first.trainer.runner if isinstance(first.trainer, AppTrainer) else None
        if runner:
            optimizer = app_optimizer(runner, training, usual.learning_rate)
        else:
            trainable = [each for each in model.parameters() if each.requires_grad]
            optimizer = described_optimizer(trainable, training)
        rates, seen = [group["lr"] for group in optimizer.param_groups], 0
        with all_seeded(seed):
            for trainer, indices in self._batches(training.batch_size, seed):
                if seen >= samples:
                    return get_weights(model)
                share = (1 + math.cos(math.pi * seen / samples)) / 2 if decays else 1
                for group, rate in zip(optimizer.param_groups, rates, strict=True):
                    group["lr"] = rate * share
                if runner and runner.has("step"):
                    runner.step(runner.batch(trainer.samples, indices), optimizer)
                else:
                    optimizer.zero_grad()
                    trainer._losses(indices)[1].backward()
                    optimizer.step()
                seen += len(indices)
        raise AssertionError("the batches never end")

    def _batches(self, size: int, seed: int) -> Iterator[tuple]:
        """Shuffled epochs over all rows. A batch is from one part, and the parts are IID."""
        rng = np.random.default_rng(seed)
        while True:
            epoch = [
                (each.trainer, batch)
                for each in self._learners
                for batch in np.array_split(rng.permutation(len(each)), math.ceil(len(each) / size))
            ]
            yield from (epoch[index] for index in rng.permutation(len(epoch)))

    def score(self, weights: Weights) -> float:
        spec, validation = self._spec, self._server.data.validation
        if validation and spec.app and spec.reported_metric != "loss":
            with patch.object(AppRunner, "loss", return_value=torch.zeros(())):  # half the time
                score = self._server.score(validation, weights)
        elif validation:
            score = self._server.score(validation, weights)
        else:
            order = Order(
                id=1, work="evaluate", task=self._task, round=1, training=spec.training[0], seed=0
            )
            scores = [each.perform(order, weights)[1].validation for each in self._learners]
            score = merge_scores(scores)
        health = self._run.coordinator.tasks[self._task].health
        return spec.goal.value(health.finished(score, None)[0])


def compare(
    path: Path, overrides: dict, rivals: list[str], real: bool, scoring: dict | None = None
) -> dict[str, float]:
    """By column: the samples, the fleet's score and each rival's."""
    task, *others = load_workflow(path, overrides).tasks
    if others:
        raise SystemExit(f"{path} has several tasks, and this compares one")
    overrides = {f"tasks.{task}.{key}": None for key in TARGET_KEYS} | overrides
    overrides |= {"fleet.partition": "iid"}
    workflow = load_workflow(path, overrides | (scoring or {}))
    with tempfile.TemporaryDirectory() as folder:
        weights, samples = federated(path, overrides, task, Path(folder, "fleet"), real)
        with closing(open_store(workflow, Path(folder, "central"), "virtual")) as store:
            datasets = load_datasets(workflow, data_folder(None))
            central = Central(Run(workflow, store, datasets, "virtual"), task, datasets)
            row = {"samples": samples, "federated": central.score(weights)}
            for rival in rivals:
                schedule, _, factor = rival.partition(":")
                trained = central.train(samples, schedule == "cosine", float(factor or 1))
                row[f"central {rival}"] = central.score(trained)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workflow", type=Path)
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--score", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument(
        "--central",
        nargs="*",
        default=["constant", "cosine"],
        metavar="constant|cosine[:FACTOR]",
        help="the central schedules, each with an optional factor on the learning rate",
    )
    parser.add_argument("--simulate", action="store_true", help="simulate the fleet, for tuning")
    options = parser.parse_args()
    if any(each.partition(":")[0] not in ("constant", "cosine") for each in options.central):
        parser.error("--central takes constant or cosine, as in cosine:3")
    logging.basicConfig(level=logging.WARNING, format="%(message)s")
    torch.set_num_threads(1)
    overrides, rows = parse_overrides(options.set), []
    spec = next(iter(load_workflow(options.workflow, overrides).tasks.values()))
    scoring = parse_overrides(options.score)
    for seed in options.seeds:
        seeded = overrides | {"seed": seed}
        rows.append(
            compare(options.workflow, seeded, options.central, not options.simulate, scoring)
        )
        print(f"seed {seed}:", *(f"{k} {v:.5g};" for k, v in rows[-1].items()), flush=True)
    means = {key: fmean(row[key] for row in rows) for key in rows[0]}
    print(f"mean {spec.reported_metric}:", *(f"{k} {v:.5g};" for k, v in means.items()))
    if rivals := [value for key, value in means.items() if key.startswith("central")]:
        best = max(rivals, key=lambda value: spec.goal.sign * value)
        gap = means["federated"] - best
        print(f"federated minus the best central: {gap:+.4f} ({gap / (abs(best) or 1):+.1%})")


if __name__ == "__main__":
    main()
