"""Measure the check of units: python -m benchmarks.units {healthy,faulty} [NAME ...]

`healthy` counts the devices that it blames on the suite's fleets and on unlike sites.
`faulty` puts one device of five in other units, and measures the cost on correct test data.
Run it from the repository's root, with the suite's data in $FEDFLOCK_DATA.
"""

import argparse
import logging
import tempfile
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from sklearn import datasets

from benchmarks.suite import sites
from benchmarks.suite.fleets import FLEETS, Fleet
from benchmarks.suite.sites import Rng, Rows, SiteData
from benchmarks.suite.trials import write_workflow
from fedflock import load_model
from fedflock.simulation.fleet import make_devices
from fedflock.simulation.simulator import simulate
from fedflock_common.config.seeds import derive_rng
from fedflock_common.data.datasets import data_folder
from fedflock_server.jobs.run import Run, open_store
from fedflock_server.workflow.reading import check_workflow

Fault = Callable[[NDArray, int], NDArray]
"""Takes a device's inputs, and the number of their column or channel that varies most."""


def _one_column(gain: float, offset: float) -> Fault:
    def change(inputs: NDArray, column: int) -> NDArray:
        inputs = inputs.copy()
        inputs[:, column] = gain * inputs[:, column] + offset
        return inputs

    return change


FAULTS: dict[str, Fault] = {
    "x 10": lambda x, _: 10 * x,
    "x 100": lambda x, _: 100 * x,
    "/ 100": lambda x, _: x / 100,
    "one column x 1000": _one_column(1000, 0),
    "+ 273": lambda x, _: x + 273.15,
    "x 1.8 + 32": lambda x, _: 1.8 * x + 32,
    "x 3.3": lambda x, _: 3.28 * x,
}


def _bundled(name: str) -> Rows:
    inputs, labels = getattr(datasets, f"load_{name}")(return_X_y=True)
    return Rows(inputs.astype(np.float32), labels, np.zeros(len(labels), int))


def _five(rows: Callable[[Path], Rows], owners: Callable, count: int, **keys: object) -> Fleet:
    def make(folder: Path, rng: Rng) -> SiteData:
        everything = rows(folder)
        some = everything[np.sort(rng.permutation(len(everything.labels))[:count])]
        return sites.by_site(replace(some, sites=owners(some, rng)), rng)

    keys = {"devices": 5, "devices_per_round": 5, "speeds": [2000], "links": ["wifi"]} | keys
    return Fleet(data=make, target=1, **keys)


def _at_random(rows: Rows, rng: Rng) -> NDArray:
    return rng.integers(5, size=len(rows.labels))


def _by_label(rows: Rows, rng: Rng) -> NDArray:
    order = rng.permutation(len(rows.labels))
    return sites.dirichlet(rows.labels[order], 0.3, 5, rng)[np.argsort(order)]


def _in_bands(rows: Rows, _: Rng) -> NDArray:
    return np.arange(len(rows.labels)) * 5 // len(rows.labels)


FIVES = {
    "digits": _five(lambda _: _bundled("digits"), _at_random, 1797),
    "digits-label-skew": _five(lambda _: _bundled("digits"), _by_label, 1797),
    "breast-cancer": _five(lambda _: _bundled("breast_cancer"), _at_random, 569),
    "har-by-person": _five(sites.activities, lambda r, _: r.sites % 5, 2000, model="cnn1d"),
    "gas-by-month": _five(sites.gas_sensors, lambda r, _: r.sites * 5 // 8, 2500),
    "housing-by-region": _five(sites.housing, _in_bands, 3000, regression=True),
}


def _with_fault(data: SiteData, fault: Fault, site: int) -> SiteData:
    inputs, is_faulty = data.train.inputs.copy(), data.train.sites == site
    spreads = np.nanstd(np.moveaxis(inputs, 1, 0).reshape(inputs.shape[1], -1), 1)
    inputs[is_faulty] = fault(inputs[is_faulty], int(spreads.argmax()))
    return replace(data, train=replace(data.train, inputs=inputs))


def blamed(fleet: Fleet, data: SiteData, seed: int) -> int:
    """How many devices get a warning before the first round."""
    with tempfile.TemporaryDirectory() as scratch:
        keys = write_workflow(fleet, data, seed, {"max_rounds": 1}, folder := Path(scratch))
        workflow = check_workflow(keys, {})
        with closing(open_store(workflow, folder / "run", "virtual")) as store:
            make_devices(run := Run(workflow, store, {}, "virtual", None), {})
            return len({event.warning.device for event in run.pending_warnings})


def trained(fleet: Fleet, data: SiteData, seed: int, rounds: int) -> tuple[float, int]:
    """The test accuracy, or R² in regression, in points; and how many devices the check names."""
    with tempfile.TemporaryDirectory() as scratch:
        keys = write_workflow(fleet, data, seed, {"max_rounds": rounds}, folder := Path(scratch))
        summary = simulate(check_workflow(keys, {}), folder / "run", folder, report=False)
        model, labels = load_model(folder / "run", "task"), data.test.labels
    outputs = model.outputs(model.prepare(data.test.inputs))
    if fleet.regression:
        score = 1 - np.mean((outputs.ravel() - labels) ** 2) / labels.var()
    else:
        score = np.mean(np.array(model.classes)[outputs.argmax(1)].astype(int) == labels)
    return 100 * float(score), sum(each.kind == "other_units" for each in summary.warnings)


def healthy(names: list[str], folder: Path, seeds: range) -> None:
    for name in names or FLEETS | FIVES:
        fleet = (FLEETS | FIVES)[name]
        count = sum(blamed(fleet, fleet.data(folder, derive_rng(s, name)), s) for s in seeds)
        print(f"{name}: {count} of {fleet.devices * len(seeds)} devices blamed", flush=True)


def faulty(names: list[str], folder: Path, seeds: range, rounds: int) -> None:
    print(f"| fleet | clean | {' | '.join(FAULTS)} |")
    for name in names or FIVES:
        fleet = FIVES[name]
        clean = [fleet.data(folder, derive_rng(seed, name)) for seed in seeds]
        reference = np.mean([trained(fleet, clean[seed], seed, rounds)[0] for seed in seeds])
        cells = []
        for fault in FAULTS.values():
            runs = [trained(fleet, _with_fault(clean[s], fault, s % 5), s, rounds) for s in seeds]
            scores, named = zip(*runs, strict=True)
            cells.append(f"{np.mean(scores) - reference:+.1f} ({np.count_nonzero(named)})")
        print(f"| {name} | {reference:.1f} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["healthy", "faulty"])
    parser.add_argument("names", nargs="*", metavar="NAME")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--rounds", type=int, default=20)
    arguments = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    shared = arguments.names, data_folder(None), range(arguments.seeds)
    if arguments.kind == "healthy":
        healthy(*shared)
    else:
        faulty(*shared, arguments.rounds)


if __name__ == "__main__":
    main()
