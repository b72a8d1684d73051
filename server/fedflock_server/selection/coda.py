from fedflock_server.selection.base import Choice, Round, Selector


class Coda(Selector):
    """CoDa-FL, A-CoDa's forerunner: selects the whole cluster, whatever the cohort size."""

    def choose(self, round: Round) -> Choice:
        return Choice({c.id: f"member of cluster {c.cluster}" for c in round.members})
