"""FedMIX's selection inside one cluster (Luo et al., Algorithm 2)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from fedflock_server.selection.base import Candidate, Choice, Participation, Probe, Round
from fedflock_server.selection.estimates import EstimatingSelector
from fedflock_server.selection.ranking import ceil_fraction, min_max


def ucb_bonus(number: int, times: int) -> float:
    """Return the exploration bonus in round `number` after `times` selections (Eq. 41)."""
    return math.sqrt(math.log(number + 1) / (times + 1))


@dataclass(frozen=True)
class UtilityInputs:
    """One device's loss, latency and times chosen, by which FedMIX ranks it (A-CoDa, Eq. 42)."""

    device: Candidate
    loss: float | None
    latency_s: float
    times: int


class Intra(EstimatingSelector):
    """Intra-FL: selects the cluster's members with high loss, low latency and few selections."""

    ratio: float = Field(0.5, gt=0, le=1)
    """The fraction of the cluster that trains, up to the cohort size (rho, Eq. 37)."""
    latency_weight: float = Field(0.5, ge=0, le=100)
    """The penalty for being slow (lambda_T, Eq. 42)."""
    uncertainty_weight: float = Field(0.2, ge=0, le=100)
    """The reward for having seldom been chosen (lambda_U, Eq. 42)."""
    probe: Literal["fresh", "reported"] = "fresh"
    """Have devices score the current model each round, or use what participants reported."""
    probe_batches: int = Field(2, ge=1, le=1000)
    """How many batches a probed device scores (B_eval and B_probe)."""

    def to_probe(self, round: Round) -> Probe:
        if self.probe == "reported":
            return Probe()
        targets = self._probe_targets(round, self._update_estimates(round))
        return Probe([c.id for c in targets], self.probe_batches)

    def choose(self, round: Round) -> Choice:
        return Choice(self._choose_members(round, round.cohort_size, self._update_estimates(round)))

    def learn(self, round: Round, results: Sequence[Participation]) -> None:
        for result in results:
            self._observe_participation(result, round.number)
            if self.probe == "reported" and result.loss_before is not None:
                estimate = self.memory.devices[result.id]
                estimate.loss = self._ema(estimate.loss, result.loss_before)

    def _probe_targets(self, round: Round, collapsed: set[str]) -> list[Candidate]:
        return [c for c in round.members if c.id not in collapsed]

    def _quota(self, round: Round, limit: int) -> int:
        """Return how many of the cluster's members train, at most `limit` (Eq. 37)."""
        return max(1, min(ceil_fraction(self.ratio, len(round.members)), limit))

    def _choose_members(self, round: Round, limit: int, collapsed: set[str]) -> dict[str, str]:
        """Apply Eq. 43. Collapsed devices rank last and apart, so as not to skew the scaling."""
        pool = []
        for c in round.members:
            estimate = self.memory.devices[c.id]
            if c.probe_loss is not None:
                estimate.loss = self._ema(estimate.loss, c.probe_loss)
            pool.append(UtilityInputs(c, estimate.loss, estimate.latency_s, c.times_chosen))
        ranked = self._rank([e for e in pool if e.device.id not in collapsed], round.number)
        degraded = self._rank([e for e in pool if e.device.id in collapsed], round.number)
        ranked += [(c, "collapsed, but needed") for c, _ in degraded]
        return {c.id: reason for c, reason in ranked[: self._quota(round, limit)]}

    def _rank(self, pool: Sequence[UtilityInputs], number: int) -> list[tuple[Candidate, str]]:
        """Sort by falling utility (Eq. 42), the faster first on a tie, and give each a reason."""
        loss = min_max([e.loss for e in pool])
        latency = min_max([e.latency_s for e in pool])
        uncertainty = min_max([ucb_bonus(number, e.times) for e in pool])
        utility = loss - self.latency_weight * latency + self.uncertainty_weight * uncertainty
        reason = "utility {:.2f}: loss {:.2f}, latency {:.2f}, uncertainty {:.2f}"
        return [
            (pool[i].device, reason.format(utility[i], loss[i], latency[i], uncertainty[i]))
            for i in np.lexsort((latency, -utility))
        ]
