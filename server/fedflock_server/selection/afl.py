import math

import numpy as np
from pydantic import Field

from fedflock_server.selection import ranking
from fedflock_server.selection.base import Choice, Round, Selector


class Afl(Selector):
    """Active Federated Learning (Goetz et al., 2019): favours a high sqrt(samples) x loss."""

    drop_fraction: float = Field(0.75, ge=0, le=1)
    """The fraction of members, lowest values first, left out of the weighted sample (alpha_1)."""
    sharpness: float = Field(0.01, ge=0, le=100)
    """A device's weight is exp(sharpness x value), where value = sqrt(samples) x loss (alpha_2)."""
    uniform_fraction: float = Field(0.1, ge=0, le=1)
    """The fraction of the cohort that is sampled uniformly (alpha_3)."""

    def choose(self, round: Round) -> Choice:
        members, rng = round.members, round.rng
        valued = [(c.id, math.sqrt(c.samples) * c.loss) for c in members if c.loss is not None]
        values = np.array([value for _, value in valued])
        kept = ranking.top_k(
            values, ranking.ceil_fraction(1 - self.drop_fraction, len(members)), rng
        )
        by_value = ranking.stochastic_round((1 - self.uniform_fraction) * round.cohort_size, rng)
        pool = [valued[i] for i in kept]
        drawn = ranking.sample_weighted(pool, self.sharpness * values[kept], by_value, rng)
        reasons = {device: f"value {value:.1f}" for device, value in drawn}
        rest = [c.id for c in members if c.id not in reasons]
        uniform = ranking.sample(rest, round.cohort_size - len(reasons), rng)
        return Choice(reasons | dict.fromkeys(uniform, "at random"))
