"""FedMIX's running estimates of each device's loss and latency (Luo et al., Eq. 39)."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from fedflock_server.selection.base import Candidate, Memory, Participation, Round, Selector

# Twice the interval at which the coordinator measures a collapsed link again.
TRUSTED_ROUNDS = 10
# On a fast link, a stall this short can be many times the usual latency and mean nothing.
_JITTER_S = 0.2


@dataclass
class Estimate:
    latency_s: float
    best_latency_s: float
    confirmed: int
    """The last round with news of its latency."""
    measurements: int | None
    """The candidate's count as last seen. None after a participation, which raises it."""
    loss: float | None = None


class Estimates(Memory):
    devices: dict[str, Estimate] = Field(default_factory=dict)


class EstimatingSelector(Selector):
    smoothing: float = Field(0.3, gt=0, le=1)
    """The weight of a new observation in a moving average (beta, Eq. 39)."""
    collapse_ratio: float | None = Field(4.0, gt=1, le=1000)
    """A change of latency by more than this factor is a collapse or a recovery, not noise.

    None gives the paper's plain average, and sets no device aside.
    """
    memory: Estimates = Field(default_factory=Estimates)

    def _average(self, old: float | None, new: float) -> float:
        return new if old is None else (1 - self.smoothing) * old + self.smoothing * new

    def _far_above(self, latency_s: float, usual_s: float) -> bool:
        ratio = self.collapse_ratio
        return ratio is not None and latency_s > ratio * usual_s + _JITTER_S

    def _observe_latency(self, estimate: Estimate, latency_s: float) -> None:
        # An average needs a dozen observations to forget an outlier of 100 times, and a device
        # that looks slow is seldom observed. So a jump starts the average anew.
        low, high = sorted((estimate.latency_s, latency_s))
        old = None if self._far_above(high, low) else estimate.latency_s
        estimate.latency_s = self._average(old, latency_s)
        estimate.best_latency_s = min(estimate.best_latency_s, estimate.latency_s)

    def _observe_participation(self, result: Participation, number: int) -> None:
        estimate = self.memory.devices[result.id]
        if result.counted:
            estimate.measurements = None
        # The time until it was given up is a lower bound: failing early is not being fast.
        if result.counted or result.latency_s > estimate.latency_s:
            self._observe_latency(estimate, result.latency_s)
            estimate.confirmed = number

    def _refresh(self, round: Round) -> set[str]:
        """Take in what was measured outside training. Returns the devices that have collapsed."""
        offered = [*round.members, *round.outsiders]
        for c in offered:
            estimate = self.memory.devices.get(c.id)
            if estimate is None:
                estimate = Estimate(c.latency_s, c.latency_s, round.number, c.measurements)
                self.memory.devices[c.id] = estimate
            worse = self._far_above(c.latency_s, estimate.latency_s)
            # A participation has been counted already, unless something has happened since.
            if c.measurements != estimate.measurements and (
                estimate.measurements is not None or worse
            ):
                self._observe_latency(estimate, c.latency_s)
                # A probe times neither training nor the upload, so it repeats old bad news.
                if worse or c.probe_loss is None:
                    estimate.confirmed = round.number
            estimate.measurements = c.measurements
        return self._collapsed(offered, round.number)

    def _collapsed(self, offered: Sequence[Candidate], number: int) -> set[str]:
        """Those far slower than both their own best and the fleet. Being slow is not enough."""
        median = statistics.median(self.memory.devices[c.id].latency_s for c in offered)
        collapsed = set()
        for c in offered:
            estimate = self.memory.devices[c.id]
            if not self._far_above(estimate.latency_s, max(estimate.best_latency_s, median)):
                continue
            if number - estimate.confirmed <= TRUSTED_ROUNDS:
                collapsed.add(c.id)
            else:  # Nothing has confirmed it, and one bad round must not bar a device for good.
                estimate.latency_s = c.latency_s
        return collapsed
