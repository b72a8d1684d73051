"""Drives a selector the way the coordinator does, over devices whose numbers a test sets."""

from dataclasses import dataclass, field, replace

import numpy as np

from fedflock_common.config.seeds import derive_rng
from fedflock_server.selection.base import Candidate, Participation, Round, Selector


def device(id, latency_s=None, **fields):
    fields.setdefault("samples", 100)
    if latency_s is not None:
        fields["seconds_per_sample"] = latency_s / fields["samples"]
    return Candidate(id=id, **{"seconds_per_sample": 0.01, **fields})


def make_round(members, cohort_size, number=1, seed=0, **fields):
    rng = np.random.default_rng(seed)
    return Round(number=number, seats=cohort_size, members=members, rng=rng, **fields)


def participation(id, latency_s=1.0, **fields):
    return Participation(id=id, latency_s=latency_s, **{"counted": True, **fields})


def frequencies(selector, members, cohort_size, draws=400, **fields):
    """How often each device is chosen from the same state, over many seeds."""
    counts = dict.fromkeys((c.id for c in [*members, *fields.get("outsiders", ())]), 0)
    for seed in range(draws):
        copy = selector.model_copy(deep=True)
        for id in copy.choose(make_round(members, cohort_size, seed=seed, **fields)).reasons:
            counts[id] += 1
    return {id: count / draws for id, count in counts.items()}


class VectorUpdates:
    """Updates that are plain vectors. The global model is zeros, and the optimum is all ones."""

    def __init__(self, deltas):
        self.deltas = deltas
        self.devices = list(deltas)

    def validation_loss(self, devices):
        model = np.mean([self.deltas[id] for id in devices], axis=0) if devices else 0
        return float(np.mean((model - 1) ** 2))

    def delta(self, device):
        return np.asarray(self.deltas[device], dtype=np.float32)


@dataclass
class FakeFleet:
    """Runs a selector round by round over made-up devices, without any training."""

    selector: Selector
    devices: dict[str, Candidate]
    cohort_size: int
    seed: int = 0
    cluster: int = 0
    losses: dict[str, float] = field(default_factory=dict)
    """Fixed for the devices named, and noisy for the others."""
    accuracies: list[float] = field(default_factory=list)
    durations_s: list[float] = field(default_factory=list)

    def measure(self, id, **fields):
        old = self.devices[id]
        self.devices[id] = replace(old, measurements=old.measurements + 1, **fields)

    def run_round(self, away=(), silent=(), failing=()):
        """Run one round. The `silent` devices answer no probe, and the `failing` send no update."""
        number = len(self.accuracies) + 1
        world = derive_rng(self.seed, number, "world")
        losses = {id: world.uniform(1, 2) for id in self.devices} | self.losses
        selector = self.selector.model_copy(deep=True)
        offered = [c for id, c in sorted(self.devices.items()) if id not in away]
        self.probed = set(selector.to_probe(self.round_view(offered, number, "probe")).devices)
        assert self.probed <= {c.id for c in offered}
        for id in self.probed - set(silent):
            self.measure(id)
        offered = [
            replace(self.devices[c.id], probe_loss=losses[c.id]) if c.id in self.probed else c
            for c in offered
            if not (c.id in self.probed and c.id in silent)
        ]
        self.round = self.round_view(offered, number, "choose")
        if not self.round.members:
            return None
        choice = selector.choose(self.round)
        counted = sorted(choice.reasons.keys() - set(failing))
        updates = VectorUpdates({id: world.normal(1, 1, 8) for id in counted})
        appraisals = selector.appraise(updates, derive_rng(self.seed, number)) if counted else {}
        results = [
            self._train(id, number, losses[id], appraisals.get(id, ()), id in counted)
            for id in choice.reasons
        ]
        selector.learn(self.round, results)
        self.selector = selector
        self.accuracies.append(min(0.05 * number, 0.6) + world.uniform(0, 0.02))
        self.durations_s.append(max(result.latency_s for result in results))
        return choice

    def round_view(self, offered, number, step):
        return Round(
            number=number,
            seats=self.cohort_size,
            members=[c for c in offered if c.cluster == self.cluster],
            outsiders=[c for c in offered if c.cluster != self.cluster],
            accuracies=tuple(self.accuracies),
            durations_s=tuple(self.durations_s),
            target_accuracy=0.9,
            rng=derive_rng(self.seed, number, step),
        )

    def _train(self, id, number, loss, appraisal, counted):
        c = self.devices[id] = replace(
            self.devices[id], times_chosen=self.devices[id].times_chosen + 1
        )
        if not counted:
            return participation(id, c.latency_s * 2, counted=False)
        figures = {"loss": loss * 0.8, "rms_loss": loss * 0.9, "loss_before": loss}
        self.measure(id, last_round=number, **figures)
        return participation(
            id, c.latency_s, samples_seen=c.samples, appraisal=appraisal, **figures
        )


def mixed_devices(count, clusters, rng):
    """Return devices that differ in every field. One in five withholds its labels."""
    devices = {}
    for i in range(count):
        labels = rng.multinomial(rng.integers(1, 500), rng.dirichlet([0.3] * 5))
        devices[f"d{i:02}"] = device(
            f"d{i:02}",
            cluster=i % clusters,
            samples=int(labels.sum()),
            labels=() if rng.random() < 0.2 else tuple(labels.tolist()),
            seconds_per_sample=float(rng.choice([1 / 150, 1 / 600, 1 / 3000])),
            transfer_s=rng.lognormal(-1, 1),
        )
    return devices


def random_subset(ids, share, rng):
    return {id for id in sorted(ids) if rng.random() < share}
