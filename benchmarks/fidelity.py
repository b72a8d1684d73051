"""Does the simulator predict a real run? Each fleet runs both ways, from the same workflow.

python -m benchmarks.fidelity --data DIR      # three minutes, on an otherwise idle machine
"""

import argparse
import csv
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import fedflock

LIMIT_PERCENT = 15
RESULTS = Path(__file__).parent / "results" / "fidelity.csv"

# Speeds are low enough that the devices together need less than two cores.
FLEETS = {
    "compute-bound": (
        {"devices": 6, "samples_per_second": [300, 600, 1500], "links": ["wifi", "lte"]},
        {"dataset": "pneumonia", "model": "lenet", "selector": "random", "devices_per_round": 3},
    ),
    "link-bound": (
        {"devices": 4, "samples_per_second": 3000, "links": ["3g", "satellite", "narrowband"]},
        {"dataset": "digits", "model": "mlp", "selector": "random", "devices_per_round": 2},
    ),
    "fading, with probes": (
        {
            "devices": 8,
            "partition": "natural",
            "samples_per_second": [500, 1000, 2000],
            "links": ["shannon", "lte", "3g", {"preset": "lte", "spread": 1}],
        },
        {"dataset": "har", "model": "cnn1d", "selector": "fedmix", "devices_per_round": 4},
    ),
}


def mean_round_s(play, fleet, task, data):
    workflow = {"fleet": fleet, "tasks": {"task": task | {"max_rounds": 12}}}
    with tempfile.TemporaryDirectory() as out:
        rounds = play(workflow, out, data=data).rounds()
    return fmean(round.finished_s - round.started_s for round in rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path)
    data = parser.parse_args().data
    rows = [("fleet", "real_s", "simulated_s", "error_percent")]
    for name, (fleet, task) in FLEETS.items():
        real, simulated = (
            mean_round_s(play, fleet, task, data) for play in (fedflock.run, fedflock.simulate)
        )
        rows.append(
            (name, round(real, 3), round(simulated, 3), round(100 * (simulated / real - 1), 1))
        )
        print(*rows[-1], sep="\t", flush=True)
    with RESULTS.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)
    sys.exit(any(abs(row[-1]) > LIMIT_PERCENT for row in rows[1:]))


if __name__ == "__main__":
    main()
