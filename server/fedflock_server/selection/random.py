from fedflock_server.selection.base import Choice, Round, Selector
from fedflock_server.selection.ranking import sample


class Random(Selector):
    """FedAvg's selection: samples the cohort uniformly at random from the cluster's members."""

    def choose(self, round: Round) -> Choice:
        drawn = sample(round.members, round.cohort_size, round.rng)
        return Choice({c.id: "at random" for c in drawn})
