"""Small simulated fleets for `robustness.py`: healthy but unlike sites, faults and attackers."""

from collections import defaultdict
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
from torch import nn

from fedflock.api import Result
from fedflock.simulation.fleet import make_devices
from fedflock.simulation.simulator import SimulatedTransport
from fedflock_common.data.datasets import data_folder, load
from fedflock_common.data.datasets.partition import Partition, partition_indices
from fedflock_server.jobs.run import Run, load_datasets, open_store
from fedflock_server.jobs.screened_updates import screen
from fedflock_server.rounds.sample_counts import bounded_by_work
from fedflock_server.state.records import RoundRecord
from fedflock_server.workflow.reading import check_workflow

TRAIN, VALIDATION, TEST = 4000, 500, 3000
GUARD_WARNINGS = {"update_dropped", "device_set_aside", "sample_count"}
MODEL_WITH_BATCH_NORM = f"{__file__}:with_batch_norm"
ALIE_DEVIATIONS = 1.5
ALIE_DISGUISE = 1.0
"""In deviations: noise of its own, with which a disguised attacker avoids looking like another."""


def with_batch_norm(shape, classes):
    """The model of the cases that need buffers."""
    layers = [nn.Linear(int(np.prod(shape)), 64), nn.BatchNorm1d(64), nn.ReLU()]
    layers += [nn.Linear(64, 32), nn.BatchNorm1d(32), nn.ReLU()]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(32, classes))


@dataclass(frozen=True)
class Fleet:
    """How a dataset is divided among devices, and how their sites differ."""

    devices: int = 10
    split: float | str = 0.3
    """Dirichlet's alpha, or `iid`, `class`, `person`, `one large shard` or `spread sizes`."""
    sites: str = ""
    """`rotation`, `gain`, `offset`, `one inverted` or `one rotated`."""
    labels: str = "classes"
    """Or `noise`, or `number`: the brightness of the middle of an image, which is then blanked."""
    server_data: bool = True
    """Without it, the devices hold samples out and score each round's model."""
    data: str = ""
    """By default, the images that the benchmark was started with."""
    model: str = "mlp"


@cache
def _samples(name):
    train = (dataset := load(name, data_folder(), 0)).train
    if name == "har":
        return train.inputs[:, :, ::2], train.labels, dataset.subjects
    halved = train.inputs[:20_000].reshape(-1, 1, 14, 2, 14, 2).mean((3, 5), dtype=np.float32)
    return halved / 255, train.labels[:20_000], None


def _owners(fleet, labels, people, seed, rng):
    count = fleet.devices
    if fleet.split == "class":
        return labels % count
    if fleet.split in ("one large shard", "spread sizes"):
        sizes = np.geomspace(1, 100, count)
        sizes[:-1] = 1 if fleet.split == "one large shard" else sizes[:-1]
        ends = np.cumsum(sizes) / sizes.sum() * len(labels)
        return np.searchsorted(ends, rng.permutation(len(labels)) + 0.5)
    kinds = {"iid": Partition("iid"), "person": Partition("natural")}
    how = kinds.get(fleet.split) or Partition("dirichlet", fleet.split)
    owners = np.zeros(len(labels), int)
    for device, part in enumerate(partition_indices(labels, people, how, count, seed)):
        owners[part] = device
    return owners


def _at_site(inputs, kind, site, count):
    place = site / (count - 1)
    if kind == "rotation" or (kind == "one rotated" and site == 1):
        return np.rot90(inputs, site % 4, (2, 3))
    if kind == "gain":
        return inputs * 0.5 * 4**place
    if kind == "offset":
        return inputs + place - 0.5
    return 1 - inputs if kind == "one inverted" and site == 1 else inputs


def write_data(fleet, images, seed, folder):
    """Validation and test samples come from every site, in proportion to its size."""
    inputs, labels, people = _samples(fleet.data or images)
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(labels))[: TRAIN + VALIDATION + TEST]
    inputs, labels, people = inputs[rows], labels[rows], None if people is None else people[rows]
    owners = _owners(fleet, labels, people, seed, rng)
    if fleet.labels == "noise":
        labels = rng.permutation(labels)
    if fleet.labels == "number":
        labels = inputs[:, 0, 6:8, 5:9].mean((1, 2))
        inputs[:, 0, 6:8, 5:9] = 0
    for site in range(fleet.devices):
        inputs[owners == site] = _at_site(inputs[owners == site], fleet.sites, site, fleet.devices)
    parts = np.split(np.arange(len(labels)), [TRAIN, TRAIN + VALIDATION])
    for name, part in zip(("path", "validation", "test"), parts, strict=True):
        np.savez(folder / f"{name}.npz", x=inputs[part], y=labels[part], site=owners[part])
    files = {name: str(folder / f"{name}.npz") for name in ("path", "validation", "test")}
    return (files if fleet.server_data else {"path": files["path"]}) | {"subject": "site"}


class FaultyShard:
    """Stands in for a device's shard, and spoils its data, its updates or its sample counts."""

    def __init__(self, shard, faults, rng):
        self._shard, self._faults, self._updates = shard, faults, 0
        samples = shard.trainer.samples
        inputs, labels = samples.inputs, samples.labels
        if "label flip" in faults:
            labels = shard.classes - 1 - labels if shard.classes else -labels
        if "random labels" in faults and shard.classes:
            labels = rng.integers(shard.classes, size=len(labels))
        if "shuffled labels" in faults:
            labels = rng.permutation(labels)
        if "dead sensor" in faults:
            inputs = np.zeros_like(inputs)
        if "noisy sensor" in faults:
            inputs = rng.normal(inputs.mean(), inputs.std(), inputs.shape).astype(np.float32)
        shard.trainer.samples = replace(samples, inputs=inputs, labels=labels)
        self._claim = 1000 if "claims 1000x" in faults else 50 if "claims 50x" in faults else 1

    def __getattr__(self, name):
        return getattr(self._shard, name)

    def __len__(self):
        return len(self._shard)

    def summary(self, seconds_per_sample):
        honest = self._shard.summary(seconds_per_sample)
        return replace(honest, samples=honest.samples * self._claim)

    def perform(self, order, weights, *others):
        trained, metrics = self._shard.perform(order, weights, *others)
        if order.work != "train":
            return trained, metrics
        self._updates += 1
        faults = self._faults
        if "reports 1000x" in faults:
            metrics = replace(metrics, samples_seen=metrics.samples_seen * 1000)
        factor = -1 if "sign flip" in faults else 10 if "scaling" in faults else 1
        factor = -10 if "scaled sign flip" in faults else factor
        for name, tensor in trained.items():
            if "running_" in name:
                once = "statistics once" in faults and self._updates == 10
                tensor *= 100 if once or "statistics" in faults else 1
            elif factor != 1 and tensor.dtype.kind == "f":
                trained[name] = weights[name] + factor * (tensor - weights[name])
        return trained, metrics


def collude(runtime, attackers, noise):
    """The attack "a little is enough" (Baruch et al., arXiv 1902.06156).

    The attackers see the honest updates of their round, and send their mean less some deviations.
    """
    honest, report, rng = defaultdict(list), runtime.report, np.random.default_rng(0)

    def forged(round, own):
        if len(honest[round]) < 2:
            return own()
        stacks = {name: np.stack([read()[name] for read in honest[round]]) for name in own()}
        return {
            name: each.mean(0)
            - each.std(0) * rng.normal(ALIE_DEVIATIONS, noise, each.shape[1:]).astype(each.dtype)
            for name, each in stacks.items()
        }

    def intercept(dispatch, outcome, update=None):
        round = dispatch.order.round
        honest.pop(round - 3, None)
        if update and dispatch.order.work == "train":
            if dispatch.device in attackers:
                return report(dispatch, outcome, cache(lambda: forged(round, update)))
            honest[round].append(update)
        return report(dispatch, outcome, update)

    runtime.report = intercept


def fleet_workflow(fleet, images, seed, task, folder: Path):
    """Write the fleet's data into `folder`, and return a workflow that trains on it."""
    model = MODEL_WITH_BATCH_NORM if fleet.model == "batch norm" else fleet.model
    task = {"dataset": write_data(fleet, images, seed, folder), "model": model, **task}
    task |= {"loss": "mse"} if fleet.labels == "number" else {}
    speeds = [300, 1000, 3000]
    emulated = {"devices": fleet.devices, "partition": "natural", "samples_per_second": speeds}
    return {"seed": seed, "fleet": emulated | {"links": ["wifi", "lte"]}, "tasks": {"task": task}}


@dataclass
class Trial:
    """What one simulation showed."""

    rounds: list[RoundRecord]
    faulty: set[str]
    named: set[str]
    """The devices that a warning of the guards named in any round, even if it was cleared later."""
    altered: int
    """The updates that were dropped, clipped, given less weight or counted without buffers."""


def simulate_with_faults(keys, out: Path, faults=(), faulty=0) -> Trial:
    """The workflow's task is named `task`. The faulty devices are those of about median size."""
    workflow, named, altered = check_workflow(keys, {}), set(), []

    def watch(summary):
        named.update(each.device for each in summary.warnings if each.kind in GUARD_WARNINGS)

    def counting_screen(*arguments):
        screened = screen(*arguments)
        counted = (each for each in screened.verdicts.values() if not each.fault)
        altered.extend(each.ignore_buffers or each.scale * each.weight < 1 for each in counted)
        return screened

    def counting_bound(weights, *others):
        bounded = bounded_by_work(weights, *others)
        altered.extend(bounded[id] < 0.999 * weights[id] for id in weights)
        return bounded

    with (
        closing(open_store(workflow, out, "virtual")) as store,
        patch("fedflock_server.runtime.runtime.screen", counting_screen),
        patch("fedflock_server.rounds.guards.bounded_by_work", counting_bound),
    ):
        datasets = load_datasets(workflow, data_folder())
        run = Run(workflow, store, datasets, "virtual", watch)
        devices = make_devices(run, datasets)
        by_size = sorted((d for d in devices if d._shards), key=lambda d: len(d._shards["task"]))
        chosen = by_size[len(by_size) // 2 :][:faulty]
        for device in chosen:
            rng = np.random.default_rng(workflow.seed)
            device._shards = {"task": FaultyShard(device._shards["task"], faults, rng)}
        ids = {device.id for device in chosen}
        transport = SimulatedTransport(run, devices)
        if "a little is enough" in faults:
            collude(transport.runtime, ids, ALIE_DISGUISE if "disguised" in faults else 0)
        rounds = Result(out, transport.run_to_end()).rounds()
    altered += [device.outcome == "rejected" for each in rounds for device in each.devices]
    return Trial(rounds, ids, named, sum(altered))
