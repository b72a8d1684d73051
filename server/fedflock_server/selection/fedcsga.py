"""FedCSGA (Haider et al., arXiv 2611.04667, Algorithm 1 and Eqs. 5 to 10)."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from fedflock_server.selection.base import Candidate, Choice, Memory, Round
from fedflock_server.selection.ranking import Floats, round_half_up
from fedflock_server.selection.resources import ResourceSelector
from fedflock_server.selection.subsets import fitness, genetic_search, sweep


class FedCsgaMemory(Memory):
    """FedCSGA's saved state: offsets that start a late joiner at the median selection count."""

    head_starts: dict[str, float] = Field(default_factory=dict)


class FedCsga(ResourceSelector):
    """FedCSGA: a genetic search for a cohort of fast, high-loss, seldom chosen devices (Eq. 7)."""

    solver: Literal["ga", "sweep"] = "ga"
    """The published genetic algorithm, or a bisection that comes closer to the best fitness."""
    decay: float = Field(0.03, ge=0, le=10)
    """How fast a device's weight falls each time that it is chosen (gamma, Eq. 5)."""
    population: int = Field(30, ge=2, le=200)
    """The number of candidate cohorts in each generation (P)."""
    generations: int = Field(30, ge=1, le=200)
    """The number of generations to breed (G)."""
    parent_fraction: float = Field(0.5, gt=0, le=1)
    """The fraction of a generation that survives as parents (rho_p)."""
    child_fraction: float = Field(0.5, gt=0, le=1)
    """The size of a tournament, as a fraction of the population (rho_c)."""
    memory: FedCsgaMemory = Field(default_factory=FedCsgaMemory)

    def choose(self, round: Round) -> Choice:
        members, size = round.members, round.cohort_size
        resources = self.resources(members)
        counts = self._selection_counts(members)
        # Eq. 5. Subtracting the least count keeps the same best subset and cannot underflow.
        weights = np.exp(-self.decay * (counts - counts.min()))
        notes = {}
        if len(members) <= size:
            chosen = list(range(len(members)))
        elif self.solver == "sweep":
            chosen, notes["fitness_bound"] = sweep(resources.total, weights, size, round.rng)
        else:
            chosen = genetic_search(
                resources.total,
                weights,
                size,
                round.rng,
                population=self.population,
                generations=self.generations,
                parents=max(1, round_half_up(self.parent_fraction * self.population)),
                tournament=max(2, round_half_up(self.child_fraction * self.population)),
            )
        notes["fitness"] = fitness(resources.total, weights, chosen)
        why = {members[i].id: f"{resources.explain(i)}; history {weights[i]:.2f}" for i in chosen}
        return Choice(why, notes=notes)

    def _selection_counts(self, members: Sequence[Candidate]) -> Floats:
        offsets = self.memory.head_starts
        if newcomers := [c for c in members if c.id not in offsets]:
            known = [c.times_chosen + offsets[c.id] for c in members if c.id in offsets]
            median = float(np.median(known)) if known else 0.0
            offsets.update({c.id: max(0.0, median - c.times_chosen) for c in newcomers})
        return np.array([c.times_chosen + offsets[c.id] for c in members])
