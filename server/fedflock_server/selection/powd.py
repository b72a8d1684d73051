import math

from pydantic import Field

from fedflock_server.selection.base import Choice, Probe, Round, Selector
from fedflock_server.selection.ranking import sample, top_k


class PowD(Selector):
    """Power-of-Choice (Cho et al., 2022): probes d random devices, selects the highest losses."""

    candidates: int | None = Field(None, ge=1, le=100_000)
    """The number probed (d), at least the cohort size. By default max(20, 2 x cohort size)."""
    probe_batches: int = Field(16, ge=1, le=1000)
    """How many batches each probed device scores."""

    def to_probe(self, round: Round) -> Probe:
        if len(round.members) <= round.cohort_size:
            return Probe()
        count = max(self.candidates or max(20, 2 * round.cohort_size), round.cohort_size)
        return Probe([c.id for c in sample(round.members, count, round.rng)], self.probe_batches)

    def choose(self, round: Round) -> Choice:
        losses = [-math.inf if c.probe_loss is None else c.probe_loss for c in round.members]
        chosen = [round.members[i] for i in top_k(losses, round.cohort_size, round.rng)]
        probed = {c.id: f"loss {c.probe_loss:.2f}" for c in chosen if c.probe_loss is not None}
        return Choice({c.id: probed.get(c.id, "fills the cohort") for c in chosen})
