from fedflock_server.selection.base import Candidate, Round
from fedflock_server.selection.fedmix import FedMix
from fedflock_server.selection.ranking import sample


class Inter(FedMix):
    """Inter-FL, A-CoDa's ablation of FedMIX: random members, plus recruits from other clusters."""

    def _probe_targets(self, round: Round, collapsed: set[str]) -> list[Candidate]:
        members = {c.id for c in round.members}
        return [c for c in super()._probe_targets(round, collapsed) if c.id not in members]

    def _choose_members(self, round: Round, limit: int, collapsed: set[str]) -> dict[str, str]:
        drawn = sample(round.members, self._quota(round, limit), round.rng)
        return {c.id: "at random" for c in drawn}
