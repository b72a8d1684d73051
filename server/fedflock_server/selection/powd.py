"""Power-of-Choice (Cho, Wang and Joshi, 2022)."""

import math

from pydantic import Field

from fedflock_server.selection.base import Choice, Probe, Round, Selector
from fedflock_server.selection.ranking import best, draw


class PowD(Selector):
    """Has a random few score the current model, and takes those on whom it does worst."""

    candidates: int | None = Field(None, ge=1, le=100_000)
    """How many are probed (d), at least the seats. By default 20, or twice the seats if more."""
    probe_batches: int = Field(16, ge=1, le=1000)
    """How many batches each of them scores."""

    def to_probe(self, round: Round) -> Probe:
        if len(round.members) <= round.seats:
            return Probe()
        count = max(self.candidates or max(20, 2 * round.seats), round.seats)
        return Probe([c.id for c in draw(round.members, count, round.rng)], self.probe_batches)

    def choose(self, round: Round) -> Choice:
        losses = [-math.inf if c.probe_loss is None else c.probe_loss for c in round.members]
        chosen = [round.members[i] for i in best(losses, round.seats, round.rng)]
        return Choice(
            {
                c.id: "fills a seat" if c.probe_loss is None else f"loss {c.probe_loss:.2f}"
                for c in chosen
            }
        )
