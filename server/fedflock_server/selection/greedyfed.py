import math
from collections.abc import Mapping, Sequence
from functools import cache

import numpy as np
from pydantic import Field

from fedflock_server.selection.base import Choice, Memory, Participation, Round, Selector, Updates
from fedflock_server.selection.ranking import top_k


class GreedyFedMemory(Memory):
    """GreedyFed's saved state: the sum and the count of each device's Shapley values."""

    values: dict[str, tuple[float, int]] = Field(default_factory=dict)


class GreedyFed(Selector):
    """GreedyFed (Singhal et al., 2024): tries every device, then selects by mean Shapley value."""

    permutations: int = Field(50, ge=1, le=1000)
    """The maximum number of permutations sampled in a round, for each update."""
    tolerance: float = Field(1e-4, ge=0, le=1)
    """A permutation is truncated once its loss is this close to the loss with all the updates."""
    convergence: float = Field(0.05, ge=0, le=1)
    """Stop sampling when a pass moves the values by less than this fraction. 0 disables this."""
    memory: GreedyFedMemory = Field(default_factory=GreedyFedMemory)

    def choose(self, round: Round) -> Choice:
        scores = []
        for c in round.members:
            total, count = self.memory.values.get(c.id, (0.0, 0))
            scores.append(total / max(count, 1) if c.times_chosen else math.inf)
        reasons = ["first turn" if s == math.inf else f"Shapley value {s:.4f}" for s in scores]
        chosen = top_k(scores, round.cohort_size, round.rng)
        return Choice({round.members[i].id: reasons[i] for i in chosen})

    def appraise(self, updates: Updates, rng: np.random.Generator) -> Mapping[str, Sequence[float]]:
        """Estimate Shapley values by truncated Monte Carlo. Each device is first once a pass."""
        devices = sorted(updates.devices)

        @cache  # Each call evaluates a model on the validation data.
        def loss(subset: frozenset[int]) -> float:
            return updates.validation_loss([devices[i] for i in sorted(subset)])

        everyone = frozenset(range(len(devices)))
        totals, values = np.zeros(len(devices)), np.zeros(len(devices))
        for passes in range(1, self.permutations + 1):
            for leader in everyone:
                before: frozenset[int] = frozenset()
                for i in [leader, *rng.permutation(sorted(everyone - {leader})).tolist()]:
                    if abs(loss(before) - loss(everyone)) < self.tolerance:
                        break
                    totals[i] += loss(before) - loss(before | {i})
                    before |= {i}
            previous, values = values, totals / (passes * len(devices))
            if not np.isfinite(values).all():
                return {}
            if np.abs(values - previous).sum() < self.convergence * np.abs(values).sum():
                break
        return {device: [value] for device, value in zip(devices, values.tolist(), strict=True)}

    def learn(self, round: Round, results: Sequence[Participation]) -> None:
        for result in results:
            if result.appraisal:
                total, count = self.memory.values.get(result.id, (0.0, 0))
                self.memory.values[result.id] = (total + result.appraisal[0], count + 1)
