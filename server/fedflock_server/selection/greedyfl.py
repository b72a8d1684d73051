"""GreedyFL, the FedCSGA paper's baseline without history or search."""

from fedflock_server.selection.base import Choice, Round
from fedflock_server.selection.ranking import best
from fedflock_server.selection.resources import ResourceSelector


class GreedyFl(ResourceSelector):
    """Takes the members with the highest resource scores."""

    def choose(self, round: Round) -> Choice:
        resources = self.resources(round.members)
        chosen = best(resources.total, round.seats, round.rng)
        return Choice({round.members[i].id: resources.explain(i) for i in chosen})
