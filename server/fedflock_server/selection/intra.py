"""FedMIX inside one cluster (Luo et al., Algorithm 2). On its own, the paper's Intra-FL."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from pydantic import Field

from fedflock_server.selection.base import Candidate, Choice, Participation, Probe, Round
from fedflock_server.selection.estimates import EstimatingSelector
from fedflock_server.selection.ranking import ceil_share, min_max


def bonus(number: int, times: int) -> float:
    """Eq. 41: how little is known, in round `number`, of something tried `times` times."""
    return math.sqrt(math.log(number + 1) / (times + 1))


@dataclass(frozen=True)
class Evidence:
    """What the utility of a member, or of the cluster that an outsider stands for, rests on."""

    device: Candidate
    loss: float | None
    latency_s: float
    times: int


class Intra(EstimatingSelector):
    """Takes the members with high loss, low latency and few turns so far."""

    ratio: float = Field(0.5, gt=0, le=1)
    """The share of the cluster that trains, seats permitting (rho, Eq. 37)."""
    latency_weight: float = Field(0.5, ge=0, le=100)
    """The penalty for being slow (lambda_T, Eq. 42)."""
    uncertainty_weight: float = Field(0.2, ge=0, le=100)
    """The reward for having had few turns (lambda_U, Eq. 42)."""
    probe: Literal["fresh", "reported"] = "fresh"
    """Have devices score the current model each round, or use what participants reported."""
    probe_batches: int = Field(2, ge=1, le=1000)
    """How many batches a probed device scores (B_eval and B_probe)."""

    def to_probe(self, round: Round) -> Probe:
        if self.probe == "reported":
            return Probe()
        return Probe([c.id for c in self._askable(round, self._refresh(round))], self.probe_batches)

    def choose(self, round: Round) -> Choice:
        return Choice(self._members(round, round.seats, self._refresh(round)))

    def learn(self, round: Round, results: Sequence[Participation]) -> None:
        for result in results:
            self._observe_participation(result, round.number)
            if self.probe == "reported" and result.loss_before is not None:
                estimate = self.memory.devices[result.id]
                estimate.loss = self._average(estimate.loss, result.loss_before)

    def _askable(self, round: Round, collapsed: Collection[str]) -> list[Candidate]:
        return [c for c in round.members if c.id not in collapsed]

    def _quota(self, round: Round, seats: int) -> int:
        """Eq. 37."""
        return max(1, min(ceil_share(self.ratio, len(round.members)), seats))

    def _members(self, round: Round, seats: int, collapsed: Collection[str]) -> dict[str, str]:
        """Eq. 43. The collapsed come last and are scaled apart, or they would flatten the rest."""
        sound: list[Evidence] = []
        aside: list[Evidence] = []
        for c in round.members:
            estimate = self.memory.devices[c.id]
            if c.probe_loss is not None:
                estimate.loss = self._average(estimate.loss, c.probe_loss)
            evidence = Evidence(c, estimate.loss, estimate.latency_s, c.times_chosen)
            (aside if c.id in collapsed else sound).append(evidence)
        ranked = self._rank(sound, round.number)
        ranked += [(c, "collapsed, but needed") for c, _ in self._rank(aside, round.number)]
        return {c.id: reason for c, reason in ranked[: self._quota(round, seats)]}

    def _rank(self, pool: Sequence[Evidence], number: int) -> list[tuple[Candidate, str]]:
        """By utility (Eq. 42), with reasons. Of two equals the faster comes first."""
        loss = min_max([e.loss for e in pool])
        latency = min_max([e.latency_s for e in pool])
        uncertainty = min_max([bonus(number, e.times) for e in pool])
        utility = loss - self.latency_weight * latency + self.uncertainty_weight * uncertainty
        return [
            (
                pool[i].device,
                f"utility {utility[i]:.2f}: loss {loss[i]:.2f}, latency {latency[i]:.2f}, "
                f"uncertainty {uncertainty[i]:.2f}",
            )
            for i in np.lexsort((latency, -utility))
        ]
