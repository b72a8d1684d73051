"""The history-only arm of FedCSGA's ablation."""

from fedflock_server.selection.base import Choice, Round, Selector
from fedflock_server.selection.ranking import top_k


class LeastChosen(Selector):
    """Takes the members that have had the fewest turns."""

    def choose(self, round: Round) -> Choice:
        members = round.members
        chosen = top_k([-c.times_chosen for c in members], round.cohort_size, round.rng)
        return Choice({members[i].id: f"{members[i].times_chosen} turns so far" for i in chosen})
