"""How soon each method reaches its target: python -m benchmarks.time_to_target [CASE]

Every method is tuned over the same grid of learning rates and epochs, on seeds 100 and 101. Its
best setting then runs on seeds 0 to 4. Both steps are studies, so they resume; delete a case's
folder to repeat it.
"""

import argparse
import itertools
import math
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean

import yaml
from matplotlib.figure import Figure

from fedflock.simulation.study.plan import load_plan
from fedflock.simulation.study.results import RunResult, read_results

HERE = Path(__file__).parent
TUNING_SEEDS, SEEDS = [100, 101], [0, 1, 2, 3, 4]


@dataclass(frozen=True)
class Case:
    workflow: str
    baselines: dict[str, str]
    changes: dict[str, object] = field(default_factory=dict)
    swap_codecs: bool = False
    """Also run the baselines with the codec, and adaptive without it."""
    rates: tuple[float, ...] = (0.015, 0.03, 0.06, 0.09)
    epochs: tuple[int, ...] = (1, 2)

    @property
    def grid(self) -> dict[str, dict[str, object]]:
        return {
            f"rate {rate}, epochs {n}": {"tasks.*.training": {"learning_rate": rate, "epochs": n}}
            for rate, n in itertools.product(self.rates, self.epochs)
        }


CASES = {
    "mixed": Case(
        "mixed-fleet.yaml",
        {"FedAvg": "random", "Oort": "oort", "FedCSGA": "fedcsga", "FedMIX": "fedmix"},
        swap_codecs=True,
        epochs=(1, 2, 4),
    ),
    "four-tasks": Case("acoda.yaml", {"A-CoDa": "fedmix"}, {"simulation.accounting": "full"}),
    "eight": Case("eight-devices.yaml", {"FedAvg": "random"}, rates=(0.0075, 0.015, 0.03, 0.06)),
    "uniform": Case(
        "mixed-fleet.yaml",
        {"FedAvg": "random"},
        {"fleet.samples_per_second": 3000, "fleet.links": {"uplink": "1Gbit", "downlink": "1Gbit"}},
    ),
}


def run_study(folder: Path, case: Case, options: list[str], **study: object) -> list[RunResult]:
    folder.mkdir(parents=True, exist_ok=True)
    workflow = os.path.relpath(HERE / "studies/workflows" / case.workflow, folder)
    changes = {"tasks.*.max_rounds": 150, **case.changes}
    file = folder / "study.yaml"
    file.write_text(
        yaml.safe_dump({"workflow": workflow, "set": changes, **study}, sort_keys=False)
    )
    command = ["-m", "benchmarks.quick_lenet", "compare", file, "--out", folder, *options]
    subprocess.run([sys.executable, *command], check=True)
    results = read_results(folder / "results.jsonl")
    return [results[trial.id] for trial in load_plan(file).trials]


def best_setting(results: list[RunResult], method: str) -> str:
    def seconds(setting: str) -> float:
        runs = [r for r in results if (r.method, r.setting) == (method, setting)]
        return fmean(r.completion_s if r.status == "completed" else math.inf for r in runs)

    return min(dict.fromkeys(r.setting for r in results), key=seconds)


def draw(results: list[RunResult], file: Path) -> None:
    """A bar for each method's mean, and a dot for each seed."""
    times = {r.method: [e.completion_s for e in results if e.method == r.method] for r in results}
    names = sorted(times, key=lambda name: -fmean(times[name]))
    figure = Figure(figsize=(8, 1 + 0.27 * len(names)), layout="constrained")
    axes = figure.subplots()
    for name in names:
        mean = fmean(times[name])
        axes.barh(name, mean, color="C0" if name.startswith("adaptive") else "0.75")
        axes.plot(times[name], [name] * len(times[name]), ".", color="0.2", ms=3)
        axes.text(max(times[name]), name, f"  {mean:.1f}", va="center")
    axes.set_xlabel("simulated seconds to the target: the mean, and each seed")
    axes.margins(0.1, 0.02)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `compare`.")
    parser.add_argument("case", nargs="?", choices=CASES, default="mixed")
    parser.add_argument("--out", type=Path, default=HERE / "results")
    arguments, options = parser.parse_known_args()
    case, folder = CASES[arguments.case], arguments.out / f"speed-{arguments.case}"

    methods = {"adaptive": {"tasks.*.selector": "adaptive", "tasks.*.codec": "auto"}}
    for name, selector in case.baselines.items():
        methods[name] = {"tasks.*.selector": selector, "tasks.*.codec": "none"}
    tuning = run_study(
        folder / "tuning", case, options, methods=methods, settings=case.grid, seeds=TUNING_SEEDS
    )
    tuned = {name: methods[name] | case.grid[best_setting(tuning, name)] for name in methods}
    if case.swap_codecs:
        tuned["adaptive, no codec"] = tuned["adaptive"] | {"tasks.*.codec": "none"}
        for name in case.baselines:
            tuned[f"{name} with the codec"] = tuned[name] | {"tasks.*.codec": "auto"}
    results = run_study(folder, case, options, methods=tuned, seeds=SEEDS)
    draw(results, folder / "seconds.png")

    print("\n| method | rate, epochs | seconds | times adaptive's | MB up | missed the target |")
    print("|---|---|---|---|---|---|")
    ours = fmean(r.completion_s for r in results if r.method == "adaptive")
    for name, changes in tuned.items():
        runs = [r for r in results if r.method == name]
        seconds = fmean(r.completion_s for r in runs)
        print(
            f"| {name} | {', '.join(map(str, changes['tasks.*.training'].values()))} "
            f"| {seconds:.1f} | {seconds / ours:.1f} | {fmean(r.bytes_up for r in runs) / 1e6:.1f} "
            f"| {sum(r.status != 'completed' for r in runs)} |"
        )


if __name__ == "__main__":
    main()
