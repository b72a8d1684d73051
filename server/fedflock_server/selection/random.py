"""FedAvg's selection."""

from fedflock_server.selection.base import Choice, Round, Selector
from fedflock_server.selection.ranking import draw


class Random(Selector):
    """Draws members uniformly."""

    def choose(self, round: Round) -> Choice:
        return Choice({c.id: "at random" for c in draw(round.members, round.seats, round.rng)})
