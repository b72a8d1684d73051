from fedflock_server.selection.base import Choice, Round
from fedflock_server.selection.ranking import top_k
from fedflock_server.selection.resources import ResourceSelector


class GreedyFl(ResourceSelector):
    """GreedyFL, a baseline of the FedCSGA paper: selects the highest resource scores (Eq. 6)."""

    def choose(self, round: Round) -> Choice:
        resources = self.resources(round.members)
        chosen = top_k(resources.total, round.cohort_size, round.rng)
        return Choice({round.members[i].id: resources.explain(i) for i in chosen})
