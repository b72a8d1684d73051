"""fedflock's own method: a short common deadline, and a cohort that covers every class.

1. The deadline is the shortest in which the holders of a share of *every* class can do a full
   piece of work. That share grows whenever progress stalls, so in the end all devices are heard.
2. Each device is given as many samples as fit in the deadline.
3. Seats go one by one to devices with a high loss, a long rest, much work done in the time, and the
   classes that the cohort still lacks.
4. An update weighs more the more work it holds, and the server adds momentum.
"""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from fedflock_server.selection.base import Candidate, Choice, Memory, Participation, Round, Selector
from fedflock_server.selection.ranking import Floats, Indices

_LEAST_SHARE_OF_WORK = 0.3
_MOST_SHARES_OF_WORK = 2.0
_MOST_EPOCHS = 3
_LONGEST_REST = 30
_FIRST_SHARD = 1000
_ROUNDS_TO_DOUBLE = 30
_LEAST_OVERHEADS = 20


class AdaptiveMemory(Memory):
    overheads_s: dict[str, float] = Field(default_factory=dict)
    """What each device's last round took beyond computing."""
    widenings: int = 0
    widened_in: int = 0


class Adaptive(Selector):
    """Fits each device's work to a common deadline, and balances the classes of each round."""

    work: float = Field(0.5, gt=0, le=100)
    """A full piece of work, as a multiple of `epochs` over the mean device's samples."""
    coverage: float = Field(0.1, gt=0, le=1)
    """At first, the share of each class whose holders can do a full piece by the deadline."""
    patience: int = Field(15, ge=1, le=10_000)
    """After this many rounds without a better model, that share doubles."""
    balance: bool = True
    """Favour devices that hold the classes which the cohort lacks."""
    momentum: float = Field(0.5, ge=0, lt=1)
    """The server's."""
    borrow: bool = True
    """Also draw on idle devices of other clusters."""
    overlap: bool = True
    """Start the next round while the server scores the last."""
    memory: AdaptiveMemory = Field(default_factory=AdaptiveMemory)

    def choose(self, round: Round) -> Choice:
        devices = [*round.members, *(round.outsiders if self.borrow else ())]
        labels = _label_counts(devices)
        deadline_s, budgets, full = self._budgets(devices, labels, round)
        fleet = labels.sum(0) / labels.sum()
        mixes = labels / labels.sum(1, keepdims=True)

        able = np.flatnonzero(budgets > 0)
        merits = self._merits([devices[i] for i in able], budgets[able] / full, round)
        seats = able[self._fill_seats(merits, mixes[able], fleet, round.seats)]
        weights = np.sqrt(budgets[seats] * np.array([max(devices[i].samples, 1) for i in seats]))
        ids = [devices[i].id for i in seats]
        shares = weights / weights.sum()
        return Choice(
            {
                id: f"{budgets[i]:.0f} samples fit in {deadline_s:.2f} s; weight {share:.2f}"
                for id, i, share in zip(ids, seats, shares, strict=True)
            },
            samples=dict(zip(ids, np.ceil(budgets[seats]).astype(int).tolist(), strict=True)),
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

    def _budgets(
        self, devices: Sequence[Candidate], labels: Floats, round: Round
    ) -> tuple[float, Floats, float]:
        """The deadline; the samples that each is to train on, or 0; and a full piece of work."""
        known = self.memory.overheads_s
        # A link that was last seen faster than the device's last round has recovered since.
        overheads = np.array(
            [min(known.get(c.id, c.transfer_s), 4 * c.transfer_s) for c in devices]
        )
        paces = np.array([max(c.seconds_per_sample, 1e-9) for c in devices])
        most = np.array([_MOST_EPOCHS * c.epochs * max(c.samples, 1) for c in devices], float)
        shard = float(most.mean()) / _MOST_EPOCHS
        if round.target_accuracy is not None:
            shard = min(shard, _useful_shard(devices, overheads / paces, round.number))
        full = max(1.0, self.work * shard)
        needs = np.minimum(full, most)
        times = overheads + needs * paces
        order = np.argsort(times, kind="stable")
        covered = (np.cumsum(labels[order], 0) >= self._coverage * labels.sum(0) - 1e-9).all(1)
        deadline_s = float(times[order[np.argmax(covered)]])
        budgets = np.minimum((deadline_s - overheads) / paces, most)
        budgets = np.where(times <= deadline_s, np.maximum(budgets, needs), budgets)
        budgets[budgets < _LEAST_SHARE_OF_WORK * needs] = 0
        return deadline_s, np.minimum(budgets, _MOST_SHARES_OF_WORK * full), full

    def _merits(self, devices: Sequence[Candidate], work: Floats, round: Round) -> Floats:
        """Logarithms, with noise that makes the best of them a weighted draw."""
        losses = np.array([c.loss_before or np.nan for c in devices])
        usual = float(np.nanmedian(losses)) if np.isfinite(losses).any() else 1.0
        losses = np.clip(np.nan_to_num(losses / usual, nan=1.0), 0.5, 2)
        rests = np.array([round.number - (c.last_round or -_LONGEST_REST) for c in devices])
        merits: Floats = np.log(work * losses * np.clip(rests, 1, _LONGEST_REST))
        return merits + round.rng.gumbel(size=len(devices))

    def _fill_seats(self, merits: Floats, mixes: Floats, fleet: Floats, seats: int) -> Indices:
        if not self.balance:
            return np.argsort(-merits)[:seats]
        # Only the best few are looked at closely, and the best holder of each class.
        holders = np.argmax(merits[:, None] + 3 * np.log(mixes + 1e-9), 0)
        short = np.union1d(np.argsort(-merits)[: 5 * seats], holders)
        scores, held, chosen = merits[short], np.zeros_like(fleet), []
        for _ in range(min(seats, len(short))):
            lack = (fleet + 1e-9) / (held + fleet + 1e-9)
            pick = int(np.argmax(scores + 3 * np.log(mixes[short] @ lack)))
            chosen.append(short[pick])
            scores[pick], held = -np.inf, held + mixes[short[pick]]
        return np.array(chosen)


def _useful_shard(devices: Sequence[Candidate], forgone: Floats, number: int) -> float:
    """Early on, devices with large shards drift apart, so many short rounds gain more than a few
    long ones. That holds while a round outlasts the samples `forgone` during its transfers.
    """
    doublings = min((number - 1) / _ROUNDS_TO_DOUBLE, 30)
    by_round = _FIRST_SHARD * 2**doublings * float(np.mean([c.epochs for c in devices]))
    return float(max(by_round, _LEAST_OVERHEADS * np.median(forgone)))


def _label_counts(devices: Sequence[Candidate]) -> Floats:
    """A device that withholds its labels is taken to be like the others together."""
    classes = max(max(len(c.labels) for c in devices), 1)
    counts = np.array([c.labels + (0,) * (classes - len(c.labels)) for c in devices], float)
    counts[counts.sum(1) == 0] = counts.sum(0) if counts.any() else 1
    sizes = np.array([max(c.samples, 1) for c in devices])
    scaled: Floats = counts * (sizes / counts.sum(1))[:, None]
    return scaled
