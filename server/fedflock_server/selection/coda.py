"""CoDa-FL, the forerunner of A-CoDa."""

from fedflock_server.selection.base import Choice, Round, Selector


class Coda(Selector):
    """Takes the whole cluster, however many seats there are."""

    def choose(self, round: Round) -> Choice:
        return Choice({c.id: f"member of cluster {c.cluster}" for c in round.members})
