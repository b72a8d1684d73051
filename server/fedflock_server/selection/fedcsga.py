"""FedCSGA (Haider et al., arXiv 2611.04667)."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from fedflock_server.selection.base import Candidate, Choice, Memory, Round
from fedflock_server.selection.ranking import Floats, nearest
from fedflock_server.selection.resources import ResourceSelector
from fedflock_server.selection.subsets import evolve, fitness, sweep


class FedCsgaMemory(Memory):
    head_starts: dict[str, float] = Field(default_factory=dict)
    """Added to a device's count, so that a late joiner does not look neglected."""


class FedCsga(ResourceSelector):
    """Searches for the subset that is rich in resources and has not been chosen too often."""

    solver: Literal["ga", "sweep"] = "ga"
    """The published genetic algorithm, or a bisection that comes closer to the best fitness."""
    decay: float = Field(0.03, ge=0, le=10)
    """How fast a device's weight falls each time that it is chosen (gamma, Eq. 5)."""
    population: int = Field(30, ge=2, le=200)
    """Subsets in each generation (P)."""
    generations: int = Field(30, ge=1, le=200)
    """Rounds of breeding (G)."""
    parent_fraction: float = Field(0.5, gt=0, le=1)
    """The share of a generation that survives (rho_p)."""
    child_fraction: float = Field(0.5, gt=0, le=1)
    """The size of a tournament, as a share of the population (rho_c)."""
    memory: FedCsgaMemory = Field(default_factory=FedCsgaMemory)

    def choose(self, round: Round) -> Choice:
        members = round.members
        resources = self.resources(members)
        counts = self._counts(members)
        # Eq. 5. Subtracting the least count keeps the same best subset and cannot underflow.
        weights = np.exp(-self.decay * (counts - counts.min()))
        notes = {}
        if len(members) <= round.seats:
            chosen = list(range(len(members)))
        elif self.solver == "sweep":
            chosen, notes["fitness_bound"] = sweep(resources.total, weights, round.seats, round.rng)
        else:
            chosen = self._evolve(resources.total, weights, round)
        notes["fitness"] = fitness(resources.total, weights, chosen)
        return Choice(
            {members[i].id: f"{resources.explain(i)}; history {weights[i]:.2f}" for i in chosen},
            notes=notes,
        )

    def _counts(self, members: Sequence[Candidate]) -> Floats:
        starts = self.memory.head_starts
        if newcomers := [c for c in members if c.id not in starts]:
            known = [c.times_chosen + starts[c.id] for c in members if c.id in starts]
            median = float(np.median(known)) if known else 0.0
            starts.update({c.id: max(0.0, median - c.times_chosen) for c in newcomers})
        return np.array([c.times_chosen + starts[c.id] for c in members])

    def _evolve(self, resources: Floats, weights: Floats, round: Round) -> list[int]:
        return evolve(
            resources,
            weights,
            round.seats,
            round.rng,
            population=self.population,
            generations=self.generations,
            parents=max(1, nearest(self.parent_fraction * self.population)),
            tournament=max(2, nearest(self.child_fraction * self.population)),
        )
