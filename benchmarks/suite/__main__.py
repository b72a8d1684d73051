"""Measure the default method against tuned rivals: python -m benchmarks.suite [FLEET ...]

Run it from the repository's root. It resumes from the trials that it has stored in `--out`.
After a change to the method, `--forget adaptive` measures that again and keeps the rivals.
"""

import argparse
import logging
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch

from benchmarks.suite.fleets import FLEETS, REPORTED
from benchmarks.suite.report import ADAPTIVE, RANDOM, TEXTBOOK, FleetResults, write_report
from benchmarks.suite.trials import Trials
from benchmarks.suite.tuning import (
    RIVALS,
    WITH_OUR_STEP,
    tune_rivals,
    tune_textbook_fedavg,
    tune_with_our_step,
)
from fedflock_common.data.datasets import data_folder
from fedflock_common.errors import InputError

SEEDS = range(5)
RUN_LENGTHS = {25: SEEDS, 100: SEEDS[:3]}
"""The seeds of the runs that have no target, by `max_rounds`."""


def measure(fleet: str, out: Path, data: Path, forget: str | None) -> FleetResults:
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    trials = Trials(out / "trials" / f"{fleet}.jsonl", data, forget)
    settings = tune_rivals(trials, fleet, RIVALS)
    tasks = {rival: setting.task(rival) for rival, setting in settings.items()}
    tasks |= {TEXTBOOK: tune_textbook_fedavg(trials, fleet), ADAPTIVE: {"selector": ADAPTIVE}}
    tasks[WITH_OUR_STEP] = tune_with_our_step(trials, fleet, settings)
    to_target = {name: [trials.run(fleet, s, task) for s in SEEDS] for name, task in tasks.items()}
    by_length = {
        (name, rounds): [
            trials.run(fleet, s, {"selector": name, "max_rounds": rounds}) for s in seeds
        ]
        for name in (RANDOM, ADAPTIVE)
        for rounds, seeds in RUN_LENGTHS.items()
    }
    print(f"{fleet} is measured", flush=True)
    return FleetResults(fleet, tasks, to_target, by_length)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("fleets", nargs="*", metavar="FLEET", help=", ".join(FLEETS))
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/suite"))
    parser.add_argument("--data", help="the folder of datasets")
    parser.add_argument("--jobs", type=int, default=1, help="fleets to measure at once")
    parser.add_argument("--forget", metavar="SELECTOR", help="discard its stored trials")
    options = parser.parse_args()
    if unknown := set(options.fleets) - FLEETS.keys():
        parser.error(f"unknown fleet {min(unknown)}; choose from {', '.join(FLEETS)}")
    work = partial(measure, out=options.out, data=data_folder(options.data), forget=options.forget)
    try:
        with ProcessPoolExecutor(options.jobs) as pool:
            results = list(pool.map(work, options.fleets or REPORTED))
    except InputError as error:
        sys.exit(str(error))
    print(write_report(results, options.out))


if __name__ == "__main__":
    main()
