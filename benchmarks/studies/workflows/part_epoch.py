from fedflock import Choice, Round, Selector


class PartEpoch(Selector):
    """FedAvg in which every device trains on the same number of samples."""

    samples: int

    def choose(self, round: Round) -> Choice:
        ids = [member.id for member in round.members]
        return Choice(dict.fromkeys(ids, "all train"), samples=dict.fromkeys(ids, self.samples))
