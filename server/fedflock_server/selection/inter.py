"""Inter-FL, the A-CoDa paper's ablation of FedMIX."""

from collections.abc import Collection

from fedflock_server.selection.base import Candidate, Round
from fedflock_server.selection.fedmix import FedMix
from fedflock_server.selection.ranking import draw


class Inter(FedMix):
    """Draws members at random, and recruits as FedMIX does."""

    def _askable(self, round: Round, collapsed: Collection[str]) -> list[Candidate]:
        members = {c.id for c in round.members}
        return [c for c in super()._askable(round, collapsed) if c.id not in members]

    def _members(self, round: Round, seats: int, collapsed: Collection[str]) -> dict[str, str]:
        drawn = draw(round.members, self._quota(round, seats), round.rng)
        return {c.id: "at random" for c in drawn}
