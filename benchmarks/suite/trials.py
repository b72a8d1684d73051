"""Simulates one method on one fleet, and keeps every outcome so that the suite can resume."""

import json
import math
import tempfile
from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from benchmarks.suite.fleets import FLEETS, Fleet
from benchmarks.suite.sites import SiteData
from fedflock import load_model
from fedflock.simulation.simulator import simulate
from fedflock_common.config.seeds import derive_rng
from fedflock_common.data.datasets.partition import Partition, partition_indices
from fedflock_common.errors import FedflockError
from fedflock_server.state.records import Summary
from fedflock_server.workflow.reading import check_workflow

MAX_ROUNDS = 1000
"""For a run with a target. It is high so that rivals with very short rounds can finish."""


@dataclass(frozen=True)
class Outcome:
    """What one simulation measured. Scores are on test rows: accuracy, or R² in regression."""

    seconds: float
    finished: bool
    """False if it missed its target, failed, or was stopped at a time limit."""
    stopped: bool = False
    rounds: int = 0
    megabytes_up: float = 0.0
    score: float | None = None
    worst_site: float | None = None
    warnings: tuple[str, ...] = ()

    @property
    def time_to_target_s(self) -> float:
        return self.seconds if self.finished else math.inf


class _OverTimeError(Exception):
    """Ends a simulation that can no longer beat the best setting so far."""


class _TimeLimit:
    """Watches a run, and ends it at a time limit or once it is too far from its target to make it.

    The second case assumes that each doubling of time gains at most twice what the last one did.
    """

    def __init__(self, records: Path, limit_s: float) -> None:
        self._records, self._limit_s, self._bytes_read = records, limit_s, 0
        self.times_s, self._best_shares = [0.0], [0.0]

    def __call__(self, summary: Summary) -> None:
        task = summary.tasks["task"]
        if task.rounds < len(self.times_s):
            return
        with self._records.open("rb") as records:
            records.seek(self._bytes_read)
            self._bytes_read += len(line := records.readline())
        self.times_s.append(now := json.loads(line)["finished_s"])
        self._best_shares.append(best := max(self._best_shares[-1], task.share_done))
        gain = best - self._best_shares[bisect_left(self.times_s, now / 2)]
        within_reach = best + 2 * max(gain, 0.005) * math.log2(self._limit_s / now) >= 1
        if now > self._limit_s or (task.rounds >= 60 and not within_reach):
            raise _OverTimeError


class Trials:
    """Runs simulations, or returns their outcomes from a file of earlier ones."""

    def __init__(self, file: Path, data: Path, forget: str | None = None) -> None:
        """`forget` names a selector whose stored trials are discarded."""
        self._file, self._data = file, data
        lines = file.read_text().splitlines() if file.exists() else []
        kept = [line for line in lines if json.loads(line)[2]["selector"] != forget]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text("".join(f"{line}\n" for line in kept))
        self._known = {
            json.dumps(key, sort_keys=True): Outcome(**outcome)
            for *key, outcome in map(json.loads, kept)
        }

    def run(self, fleet: str, seed: int, task: Mapping, limit_s: float = math.inf) -> Outcome:
        """`task` holds the workflow keys. With `max_rounds` among them, there is no target."""
        key = json.dumps([fleet, seed, task], sort_keys=True)
        known = self._known.get(key)
        if not known or (known.stopped and known.seconds < limit_s):
            self._known[key] = known = run_trial(fleet, seed, task, self._data, limit_s)
            with self._file.open("a") as file:
                file.write(json.dumps([fleet, seed, task, asdict(known)]) + "\n")
        return known


def run_trial(name: str, seed: int, task: Mapping, data: Path, limit_s: float) -> Outcome:
    fleet, site_data = FLEETS[name], _site_data(name, seed, data)
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        workflow = check_workflow(write_workflow(fleet, site_data, seed, task, folder), {})
        watch = _TimeLimit(folder / "run" / "rounds.jsonl", limit_s)
        try:
            summary = simulate(workflow, folder / "run", data, watch, report=False)
        except _OverTimeError:
            return Outcome(limit_s, finished=False, stopped=True)
        except FedflockError as error:
            if "keeps starting again" not in str(error):  # as it does at too high a learning rate
                raise
            return Outcome(watch.times_s[-1], finished=False)
        rounds = summary.tasks["task"].rounds
        scores = _test_scores(fleet, site_data, folder / "run") if rounds else (None, None)
    return Outcome(
        summary.completion_s or watch.times_s[-1],
        finished=summary.status == "completed",
        rounds=rounds,
        megabytes_up=summary.bytes_up / 1e6,
        score=scores[0],
        worst_site=scores[1],
        warnings=tuple(f"{each.kind}: {each.device or 'task'}" for each in summary.warnings),
    )


@lru_cache(maxsize=8)
def _site_data(name: str, seed: int, data: Path) -> SiteData:
    return FLEETS[name].data(data, derive_rng(seed, name))


def write_workflow(fleet: Fleet, data: SiteData, seed: int, task: Mapping, folder: Path) -> dict:
    """Write the fleet's data into `folder`, and return a workflow that trains on it."""
    dataset = {"subject": "site"}
    for key, rows in {"path": data.train, "validation": data.validation}.items():
        columns = {"columns": [f"x{n}" for n in range(rows.inputs.shape[1])]}
        arrays = {"x": rows.inputs, "y": rows.labels, "site": rows.sites}
        np.savez(folder / key, **arrays, **(columns if rows.inputs.ndim == 2 else {}))
        dataset[key] = str(folder / f"{key}.npz")
    # A natural partition shuffles the sites, and each must keep its own speed and link.
    train = data.train
    parts = partition_indices(train.labels, train.sites, Partition("natural"), fleet.devices, seed)
    sites = [train.sites[part[0]] for part in parts]
    target = {"target_error" if fleet.regression else "target_accuracy": fleet.target}
    return {
        "seed": seed,
        "fleet": {
            "devices": fleet.devices,
            "partition": "natural",
            "samples_per_second": [fleet.speeds[site % len(fleet.speeds)] for site in sites],
            "links": [fleet.links[site % len(fleet.links)] for site in sites],
        },
        "simulation": dict(fleet.simulation),
        "tasks": {
            "task": {
                "dataset": dataset,
                "model": fleet.model,
                "loss": "mse" if fleet.regression else "cross_entropy",
                "devices_per_round": fleet.devices_per_round,
                **({} if "max_rounds" in task else target | {"max_rounds": MAX_ROUNDS}),
                **task,
            }
        },
    }


def _test_scores(fleet: Fleet, data: SiteData, run: Path) -> tuple[float, float]:
    """The last model's score on all test rows, and on those of the site that it serves worst."""
    model, labels = load_model(run, "task"), data.test.labels
    outputs = model.outputs(model.prepare(data.test.inputs))
    if fleet.regression:
        scores = 1 - (outputs.ravel() - labels) ** 2 / labels.var()
    else:
        scores = np.array(model.classes)[outputs.argmax(1)].astype(int) == labels
    return float(scores.mean()), float((data.test_weights() @ scores).min())
