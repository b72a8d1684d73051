import math
import statistics
from collections.abc import Sequence

import numpy as np
from pydantic import Field

from fedflock_server.selection import ranking
from fedflock_server.selection.base import Candidate, Choice, Memory, Participation, Round, Selector
from fedflock_server.selection.ranking import Floats


class OortMemory(Memory):
    """Oort's saved state: each tried device's utility, and the state of the pacer."""

    tried: dict[str, tuple[float, int]] = Field(default_factory=dict)
    """Each device's statistical utility, and the round in which it was measured."""
    round_utilities: list[float] = Field(default_factory=list)
    relaxations: int = 0


class Oort(Selector):
    """Oort (Lai et al., OSDI 2021): favours high loss, penalises stragglers, and explores."""

    exploration: float = Field(0.9, ge=0, le=1)
    """The fraction of the first round's cohort that is given to untried devices."""
    exploration_decay: float = Field(0.95, ge=0, le=1)
    """The exploration fraction is multiplied by this each round."""
    min_exploration: float = Field(0.2, ge=0, le=1)
    """The exploration fraction never decays below this."""
    percentile: float = Field(10, ge=0, le=100)
    """The percentile of the members' latencies that is the initial preferred round duration (T)."""
    penalty: float = Field(2, ge=0, le=10)
    """The score of a slower device is multiplied by (T / latency) to this power."""
    pacer_window: int = Field(20, ge=1, le=1000)
    """The pacer compares the utility of this many rounds with that of as many rounds before."""
    pacer_step: float = Field(5, ge=0, le=100)
    """The pacer adds this to `percentile` when the two windows' utilities are within 10%."""
    clip: float = Field(0.98, gt=0, le=1)
    """The quantile at which utilities are clipped."""
    cutoff: float = Field(0.7, ge=0, le=1)
    """Sample only devices that score at least this fraction of the lowest of the top scores."""
    overselect: float = Field(1.1, ge=1, le=3)
    """Choose this multiple of the cohort size, and close the round once a full cohort reports."""
    memory: OortMemory = Field(default_factory=OortMemory)

    def choose(self, round: Round) -> Choice:
        percentile = min(100, self.percentile + self.pacer_step * self.memory.relaxations)
        preferred_s = float(np.percentile([c.latency_s for c in round.members], percentile))
        tried = [c for c in round.members if c.id in self.memory.tried]
        untried = [c for c in round.members if c.id not in self.memory.tried]
        wanted = min(ranking.round_half_up(self.overselect * round.cohort_size), len(round.members))
        share = max(
            self.exploration * self.exploration_decay ** (round.number - 1),
            min(self.min_exploration, self.exploration),
        )
        explore = ranking.stochastic_round(share * wanted, round.rng)
        explore = max(min(explore, len(untried)), wanted - len(tried))
        # Only the number of samples and the speed of an untried device are known.
        prior = np.array([c.samples for c in untried]) * self._penalties(untried, preferred_s)
        drawn = ranking.sample_weighted(untried, _log(prior), explore, round.rng)
        reasons = {c.id: "untried" for c in drawn}
        if wanted > explore:
            reasons |= self._exploit(tried, wanted - explore, preferred_s, round)
        enough = round.cohort_size if wanted > round.cohort_size else None
        return Choice(reasons, enough, notes={"preferred_s": preferred_s, "exploration": share})

    def learn(self, round: Round, results: Sequence[Participation]) -> None:
        counted = [r for r in results if r.counted]
        utilities = {r.id: r.samples_seen * r.rms_loss for r in counted if r.rms_loss is not None}
        mean = statistics.fmean(utilities.values() or [0.0])
        for result in results:
            # A device that did not finish gets the mean, or it would be explored for ever.
            self.memory.tried[result.id] = (utilities.get(result.id, mean), round.number)
        window = self.pacer_window
        recent = self.memory.round_utilities = [*self.memory.round_utilities, mean][-2 * window :]
        if round.number % window == 0 and len(recent) == 2 * window:
            earlier, later = sum(recent[:window]), sum(recent[window:])
            if abs(later - earlier) <= 0.1 * earlier:
                self.memory.relaxations += 1

    def _penalties(self, devices: Sequence[Candidate], preferred_s: float) -> Floats:
        ratios = [preferred_s / c.latency_s if c.latency_s > preferred_s else 1.0 for c in devices]
        return np.array([ratio**self.penalty for ratio in ratios])

    def _exploit(
        self, tried: Sequence[Candidate], count: int, preferred_s: float, round: Round
    ) -> dict[str, str]:
        raw, last_rounds = np.array([self.memory.tried[c.id] for c in tried]).T
        utility = ranking.min_max(np.minimum(raw, np.quantile(raw, self.clip)))
        staleness = np.sqrt(0.1 * math.log(round.number) / last_rounds)
        speed = self._penalties(tried, preferred_s)
        scores = (utility + staleness) * speed
        pool = np.flatnonzero(scores >= self.cutoff * np.sort(scores)[-count])
        drawn = ranking.sample_weighted(pool.tolist(), _log(scores[pool]), count, round.rng)
        return {
            tried[i].id: f"score {scores[i]:.2f}: utility {utility[i]:.2f}, "
            f"staleness {staleness[i]:.2f}, speed {speed[i]:.2f}"
            for i in drawn
        }


def _log(weights: Floats) -> Floats:
    return np.log(np.maximum(weights, 1e-300))
