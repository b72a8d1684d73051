"""What do the guards and the robust rule cost, and what do they withstand?

    python -m benchmarks.robustness [--part attacks|faults|healthy|memory] [--seeds N ...]

Accuracy is the mean over the last rounds on test data. In regression it is the error. Runs that
are in the table are skipped, so delete their rows to repeat them. It ends by printing the means.
"""

import argparse
import csv
import itertools
import logging
import tempfile
import tracemalloc
from collections import defaultdict
from functools import partial
from pathlib import Path

import numpy as np
import torch

from benchmarks.robustness_fleets import Fleet, fleet_workflow, simulate_with_faults
from fedflock_common.data.own_data import Layout
from fedflock_common.tensors import codecs
from fedflock_common.wire.transfer import describe
from fedflock_server.jobs.global_model import GlobalModel, ServerData
from fedflock_server.jobs.screened_updates import screen
from fedflock_server.rpc.upload_buffer import BufferFiles, UploadBuffer
from fedflock_server.state.commands import Aggregate, Contribution
from fedflock_server.workflow import Task

KEYS = ["part", "case", "selector", "method", "images", "seed"]
COLUMNS = [*KEYS, "value", "faulty_named", "healthy_named"]
LAST_ROUNDS = 8
GUARD_WARNINGS = {"update_dropped", "device_set_aside", "sample_count"}
SELECTORS = {"random": {"max_rounds": 40}, "adaptive": {"max_rounds": 60}}
METHODS = {"no guards": {"guards": False}, "guards": {}, "robust": {"aggregation": "robust"}}

ATTACKS = ["sign flip", "scaling", "scaled sign flip", "label flip", "a little is enough"]
FAULTS = {
    "none": Fleet(),
    "label flip": Fleet(),
    "random labels": Fleet(),
    "dead sensor": Fleet(),
    "claims 1000x + label flip": Fleet(),
    "claims 50x + label flip": Fleet(),
    "claims 1000x + reports 1000x + label flip": Fleet(),
    "none, with BatchNorm": Fleet(model="batch norm"),
    "statistics": Fleet(model="batch norm"),
    "statistics once": Fleet(model="batch norm"),
}
HEALTHY = {
    "Dirichlet 0.1": (Fleet(split=0.1), {}),
    "Dirichlet 0.1, cohort of 1": (Fleet(split=0.1), {"devices_per_round": 1}),
    "top-k, cohort of 3": (Fleet(), {"devices_per_round": 3, "codec": "topk"}),
    "one class each": (Fleet(split="class"), {}),
    "rotations, 8 devices": (Fleet(8, sites="rotation"), {}),
    "one site rotated": (Fleet(sites="one rotated"), {}),
    "one site inverted": (Fleet(sites="one inverted"), {}),
    "one of 3 inverted": (Fleet(3, sites="one inverted"), {}),
    "one of 100 inverted": (Fleet(100, sites="one inverted"), {}),
    "gains, BatchNorm": (Fleet(8, sites="gain", model="batch norm"), {}),
    "offsets, BatchNorm": (Fleet(8, sites="offset", model="batch norm"), {}),
    "HAR by person": (Fleet(21, "person", data="har", model="batch norm"), {}),
    "regression, gains": (Fleet(8, sites="gain", labels="number"), {}),
    "one shard 100 times as large": (Fleet(8, "one large shard"), {}),
    "sizes 1 to 100, rotations": (Fleet(8, "spread sizes", sites="rotation"), {}),
    "noise labels": (Fleet(8, labels="noise"), {}),
}


def train(fleet, keys, faults, faulty, selector, method, images, seed):
    task = {"selector": selector, "test_rounds": LAST_ROUNDS}
    task |= SELECTORS[selector] | METHODS[method] | keys
    with tempfile.TemporaryDirectory() as folder:
        workflow = fleet_workflow(fleet, images, seed, task, Path(folder))
        result, ids = simulate_with_faults(workflow, Path(folder) / "run", faults, faulty)
        last = result.rounds()[-LAST_ROUNDS:]
    named = {each.device for each in result.summary.warnings if each.kind in GUARD_WARNINGS}
    if result.summary.status == "failed":
        return ["nan", len(named & ids), len(named - ids)]
    scores = [each.test_error or 100 * each.test_accuracy for each in last]
    return [round(np.mean(scores), 3), len(named & ids), len(named - ids)]


def peak_memory(cohort, codec, method, inputs=20_000):
    """The most that Python and numpy hold while a round is aggregated, in model sizes."""
    layout = Layout(kind="arrays", shape=(inputs,), classes=("a", "b"), mean=(0,), deviation=(1,))
    task = Task(dataset="iris", model="mlp", **METHODS[method])
    model, rng = GlobalModel("t", task, ServerData(layout)), np.random.default_rng(0)
    base, updates = model.state, {}
    with tempfile.TemporaryDirectory() as folder:
        files = BufferFiles(Path(folder))
        for n in range(cohort):
            size = 0.1 if n == 0 else 0.01  # so that one is clipped
            steps = {k: size * rng.random(t.shape, np.float32) for k, t in base.items()}
            large = {k: t for k, t in steps.items() if codec != "none" and codecs.is_packed(t)}
            exact = {k: base[k] + t for k, t in steps.items() if k not in large}
            packed = {k: codecs.quantize(t, codec) for k, t in large.items()}
            data = codecs.pack(packed, exact, {}) if packed else codecs.encode(exact)
            buffer = UploadBuffer(describe(data), files, codec, base)
            buffer.add(0, data)
            updates[f"d{n:03}"] = buffer.read
        parts = [Contribution(id, n, 1) for n, id in enumerate(updates)]
        command = Aggregate(
            task="t", base=0, version=1, contributions=parts, guarded=method != "no guards"
        )
        tracemalloc.start()
        screened = screen(model, command, updates)
        model.aggregate(screened.command, screened.updates)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return [round(peak / sum(tensor.nbytes for tensor in base.values()), 2), "", ""]


def runs(images, seeds):
    """Each run's keys, and the function that measures it. Some parts use only the first seed."""
    for cohort, codec, method in itertools.product((10, 40), ("none", "8bit"), METHODS):
        keys = ["memory", f"cohort of {cohort}, codec {codec}", "", method, "", ""]
        yield keys, partial(peak_memory, cohort, codec, method)
    for seed, selector in itertools.product(seeds, SELECTORS):
        cases = [("attacks", "none", "no guards", Fleet(), {}, 0)]
        cases += [("attacks", "none", "robust", Fleet(), {}, 0)]
        cases += [("attacks", attack, "robust", Fleet(), {}, 2) for attack in ATTACKS]
        if seed == seeds[0]:
            cases += [("attacks", attack, "no guards", Fleet(), {}, 2) for attack in ATTACKS]
            for method in ("no guards", "guards"):
                for fault, fleet in FAULTS.items():
                    cases += [("faults", fault, method, fleet, {}, int("none" not in fault))]
                cases += [("healthy", name, method, *each, 0) for name, each in HEALTHY.items()]
        for part, case, method, fleet, task, faulty in cases:
            keys = [selector, method, images, seed]
            yield [part, case, *keys], partial(train, fleet, task, case.split(" + "), faulty, *keys)


def print_means(rows):
    groups = defaultdict(lambda: defaultdict(list))
    for row in rows:
        groups[row["part"], row["case"], row["selector"]][row["method"]].append(row)
    for key, methods in sorted(groups.items()):
        cells = [
            f"{method} {np.mean([float(row['value']) for row in each]):.2f} (named "
            + "+".join(str(sum(int(row[k] or 0) for row in each)) for k in COLUMNS[-2:])
            + ")"
            for method, each in methods.items()
        ]
        print(f"{' / '.join(key):68}", "; ".join(cells))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=["attacks", "faults", "healthy", "memory"])
    parser.add_argument("--selector", choices=SELECTORS)
    parser.add_argument("--images", choices=["fashion", "mnist"], default="fashion")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parent / "results/robustness.csv"
    )
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    torch.set_num_threads(1)
    if not options.out.exists():
        options.out.write_text(",".join(COLUMNS) + "\n")
    done = {tuple(row[: len(KEYS)]) for row in csv.reader(options.out.read_text().splitlines())}
    for keys, measure in runs(options.images, options.seeds):
        wanted = options.part in (None, keys[0]) and options.selector in (None, keys[2])
        if wanted and tuple(map(str, keys)) not in done:
            row = keys + measure()
            with options.out.open("a", newline="") as table:
                csv.writer(table, lineterminator="\n").writerow(row)
    print_means(csv.DictReader(options.out.read_text().splitlines()))


if __name__ == "__main__":
    main()
