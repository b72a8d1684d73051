"""fedflock's own method: a short common deadline, and a cohort that covers every class.

1. `FittedWork` sets the deadline and each device's samples. The share of every class that the
   deadline must cover doubles whenever progress stalls, so in the end every device can take part.
2. Devices are picked one by one, favouring a high loss, a long time since they last trained, much
   work done by the deadline, and the classes that the cohort still lacks.
3. An update weighs more the more samples it was trained on, and the server adds momentum.
"""

import math
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from fedflock_server.selection.base import Candidate, Choice, Memory, Participation, Round, Selector
from fedflock_server.selection.ranking import Floats, Indices
from fedflock_server.selection.work_plans import FittedWork, label_counts

_MAX_IDLE_ROUNDS = 30
_INITIAL_SHARD_CAP = 1000
_ROUNDS_TO_DOUBLE = 30
_MIN_COMPUTE_TO_OVERHEAD = 20


class AdaptiveMemory(Memory):
    """The adaptive selector's saved state: devices' overheads, and how often coverage doubled."""

    overheads_s: dict[str, float] = Field(default_factory=dict)
    """What each device's last round took beyond computing."""
    widenings: int = 0
    widened_in: int = 0


class Adaptive(Selector):
    """The default selector: fits each device's work to a deadline, and balances the classes."""

    work: float = Field(0.5, gt=0, le=100)
    """A full workload, as a multiple of `epochs` passes over the mean device's samples."""
    coverage: float = Field(0.1, gt=0, le=1)
    """At first, the deadline lets the holders of this share of every class do a full workload."""
    patience: int = Field(15, ge=1, le=10_000)
    """After this many rounds without a better model, that share doubles."""
    balance: bool = True
    """Favour devices that hold the classes which the cohort lacks."""
    momentum: float = Field(0.5, ge=0, lt=1)
    """Server momentum, as in FedAvgM."""
    borrow: bool = True
    """Also use idle devices of other clusters."""
    overlap: bool = True
    """Start the next round while the server scores the last."""
    memory: AdaptiveMemory = Field(default_factory=AdaptiveMemory)

    def choose(self, round: Round) -> Choice:
        devices = [*round.members, *(round.outsiders if self.borrow else ())]
        labels, known = label_counts(devices), self.memory.overheads_s
        # Capping by the measured transfer time lets a device whose link has recovered be chosen.
        overheads = np.array(
            [min(known.get(c.id, c.transfer_s), 4 * c.transfer_s) for c in devices]
        )
        deadline_s, budgets, full = FittedWork(work=self.work, coverage=self._coverage).fit(
            devices, labels, overheads, _largest_useful_shard(devices, overheads, round)
        )
        fleet = labels.sum(0) / labels.sum()
        mixes = labels / labels.sum(1, keepdims=True)

        able = np.flatnonzero(budgets > 0)
        priorities = self._priorities([devices[i] for i in able], budgets[able] / full, round)
        cohort = able[self._pick(priorities, mixes[able], fleet, round.cohort_size)]
        weights = np.sqrt(budgets[cohort] * np.array([max(devices[i].samples, 1) for i in cohort]))
        ids = [devices[i].id for i in cohort]
        shares = weights / weights.sum()
        return Choice(
            {
                id: f"{budgets[i]:.0f} samples fit in {deadline_s:.2f} s; weight {share:.2f}"
                for id, i, share in zip(ids, cohort, shares, strict=True)
            },
            samples=dict(zip(ids, np.ceil(budgets[cohort]).astype(int).tolist(), strict=True)),
            weights=dict(zip(ids, shares.tolist(), strict=True)),
            momentum=self.momentum,
            overlap=self.overlap,
            notes={"deadline_s": deadline_s, "coverage": self._coverage, "able": len(able)},
        )

    def learn(self, round: Round, results: Sequence[Participation]) -> None:
        memory = self.memory
        for result in results:
            memory.overheads_s[result.id] = max(result.latency_s - result.compute_s, 0.0)
        best = int(np.argmax(round.accuracies)) if round.accuracies else 0
        if round.number - max(best + 1, memory.widened_in) > self.patience and self._coverage < 1:
            memory.widenings, memory.widened_in = memory.widenings + 1, round.number

    @property
    def _coverage(self) -> float:
        return float(min(1.0, self.coverage * 2**self.memory.widenings))

    def _priorities(self, devices: Sequence[Candidate], work: Floats, round: Round) -> Floats:
        """Log weights plus Gumbel noise, so that taking the highest is a weighted draw."""
        losses = np.array([c.loss_before or np.nan for c in devices])
        usual = float(np.nanmedian(losses)) if np.isfinite(losses).any() else 1.0
        losses = np.clip(np.nan_to_num(losses / usual, nan=1.0), 0.5, 2)
        idle = np.array([round.number - (c.last_round or -_MAX_IDLE_ROUNDS) for c in devices])
        logs: Floats = np.log(work * losses * np.clip(idle, 1, _MAX_IDLE_ROUNDS))
        return logs + round.rng.gumbel(size=len(devices))

    def _pick(self, priorities: Floats, mixes: Floats, fleet: Floats, size: int) -> Indices:
        if not self.balance:
            return np.argsort(-priorities)[:size]
        # The shortlist has the devices of highest priority, and the best holder of each class.
        holders = np.argmax(priorities[:, None] + 3 * np.log(mixes + 1e-9), 0)
        short = np.union1d(np.argsort(-priorities)[: 5 * size], holders)
        scores, held, chosen = priorities[short], np.zeros_like(fleet), []
        for _ in range(min(size, len(short))):
            lack = (fleet + 1e-9) / (held + fleet + 1e-9)
            pick = int(np.argmax(scores + 3 * np.log(mixes[short] @ lack)))
            chosen.append(short[pick])
            scores[pick], held = -np.inf, held + mixes[short[pick]]
        return np.array(chosen)


def _largest_useful_shard(devices: Sequence[Candidate], overheads: Floats, round: Round) -> float:
    """A cap on the shard size that a full workload is based on, for a task with a target.

    Early on, devices with large shards drift apart, so many short rounds gain more than a few long
    ones. The cap stays large enough for training to outlast the transfers.
    """
    if round.target_accuracy is None:
        return math.inf
    overhead_samples = overheads / np.array([max(c.seconds_per_sample, 1e-9) for c in devices])
    doublings = min((round.number - 1) / _ROUNDS_TO_DOUBLE, 30)
    by_round = _INITIAL_SHARD_CAP * 2**doublings * float(np.mean([c.epochs for c in devices]))
    return float(max(by_round, _MIN_COMPUTE_TO_OVERHEAD * np.median(overhead_samples)))
