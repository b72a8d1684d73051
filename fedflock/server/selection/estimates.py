"""FedMIX's running estimates of each device's loss and latency (Luo et al., Eq. 39)."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from fedflock.server.selection.base import Candidate, Memory, Participation, Round, Selector

# Twice the interval at which the coordinator measures a collapsed link again.
TRUSTED_ROUNDS = 10


@dataclass
class Estimate:
    latency_s: float
    best_latency_s: float
    observed: int
    """The round of the last observation of latency."""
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

    def _observe_latency(self, estimate: Estimate, latency_s: float, number: int) -> None:
        low, high = sorted((estimate.latency_s, latency_s))
        # An average needs a dozen observations to forget an outlier of 100 times, and a device
        # that looks slow is seldom observed. So a jump starts the average anew.
        jumped = self.collapse_ratio is not None and high > self.collapse_ratio * low
        estimate.latency_s = latency_s if jumped else self._average(estimate.latency_s, latency_s)
        estimate.best_latency_s = min(estimate.best_latency_s, estimate.latency_s)
        estimate.observed = number

    def _observe_participation(self, result: Participation, number: int) -> None:
        estimate = self.memory.devices[result.id]
        if result.counted:
            estimate.measurements = None
        # The time until it was given up is a lower bound: failing early is not being fast.
        if result.counted or result.latency_s > estimate.latency_s:
            self._observe_latency(estimate, result.latency_s, number)

    def _refresh(self, round: Round) -> set[str]:
        """Take in what was measured outside training. Returns the devices that have collapsed."""
        offered = [*round.members, *round.outsiders]
        for c in offered:
            estimate = self.memory.devices.get(c.id)
            if estimate is None:
                estimate = Estimate(c.latency_s, c.latency_s, round.number, c.measurements)
                self.memory.devices[c.id] = estimate
            # Not `>`: the count may start again when the server or the device does.
            elif estimate.measurements not in (None, c.measurements):
                self._observe_latency(estimate, c.latency_s, round.number)
            estimate.measurements = c.measurements
        return self._collapsed(offered, round.number)

    def _collapsed(self, offered: Sequence[Candidate], number: int) -> set[str]:
        """Those far slower than both their own best and the fleet. Being slow is not enough."""
        if self.collapse_ratio is None:
            return set()
        median = statistics.median(self.memory.devices[c.id].latency_s for c in offered)
        collapsed = set()
        for c in offered:
            estimate = self.memory.devices[c.id]
            if estimate.latency_s <= self.collapse_ratio * max(estimate.best_latency_s, median):
                continue
            if number - estimate.observed <= TRUSTED_ROUNDS:
                collapsed.add(c.id)
            else:  # Nothing has confirmed it, and one bad round must not bar a device for good.
                estimate.latency_s = c.latency_s
        return collapsed
