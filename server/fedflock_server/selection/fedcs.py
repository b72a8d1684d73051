import statistics

from pydantic import Field

from fedflock_server.selection.base import Choice, Round, Selector
from fedflock_server.selection.ranking import sample


class FedCs(Selector):
    """FedCS (Nishio and Yonetani, 2019): samples from members predicted to meet a deadline.

    Unlike in the paper, the devices do not share one channel.
    """

    deadline_s: float | None = Field(None, gt=0, le=86_400)
    """The deadline in seconds. By default it is the median of the members' latencies that round."""

    def choose(self, round: Round) -> Choice:
        deadline_s = self.deadline_s or statistics.median(c.latency_s for c in round.members)
        in_time = [c for c in round.members if c.latency_s <= deadline_s]
        fastest = min(round.members, key=lambda c: c.latency_s)
        chosen = sample(in_time, round.cohort_size, round.rng) or [fastest]
        reasons = {c.id: f"needs {c.latency_s:.2f} s of {deadline_s:.2f} s" for c in chosen}
        return Choice(reasons, notes={"deadline_s": deadline_s})
