"""FedMIX's moving averages of each device's loss and latency (Luo et al., Eq. 39)."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field

from fedflock_server.selection.base import Candidate, Memory, Participation, Round, Selector

# This is twice the interval at which the coordinator measures a collapsed link again.
COLLAPSE_EXPIRY_ROUNDS = 10
# A delay this short is ignored as jitter, although it can be many times a fast link's latency.
_JITTER_S = 0.2


@dataclass
class DeviceEstimate:
    """The exponential moving averages of one device's round latency and loss."""

    latency_s: float
    best_latency_s: float
    confirmed: int
    """The last round in which its latency was observed."""
    measurements: int | None
    """The last `Candidate.measurements` seen. None after training, which also raises that count."""
    loss: float | None = None


class EstimatesMemory(Memory):
    """Selector state that holds each device's latency and loss estimates between rounds."""

    devices: dict[str, DeviceEstimate] = Field(default_factory=dict)


class EstimatingSelector(Selector):
    """Base class of selectors that track each device's latency and loss with moving averages."""

    smoothing: float = Field(0.3, gt=0, le=1)
    """The weight of a new observation in a moving average (beta, Eq. 39)."""
    collapse_ratio: float | None = Field(4.0, gt=1, le=1000)
    """A change of latency by more than this factor is a collapse or a recovery, not noise.

    None gives the paper's plain average, and never excludes a device as collapsed.
    """
    memory: EstimatesMemory = Field(default_factory=EstimatesMemory)

    def _ema(self, old: float | None, new: float) -> float:
        return new if old is None else (1 - self.smoothing) * old + self.smoothing * new

    def _much_slower(self, latency_s: float, usual_s: float) -> bool:
        ratio = self.collapse_ratio
        return ratio is not None and latency_s > ratio * usual_s + _JITTER_S

    def _observe_latency(self, estimate: DeviceEstimate, latency_s: float) -> None:
        # An average needs a dozen observations to forget an outlier of 100 times, and a device
        # that looks slow is seldom observed. A large jump therefore resets the average.
        low, high = sorted((estimate.latency_s, latency_s))
        old = None if self._much_slower(high, low) else estimate.latency_s
        estimate.latency_s = self._ema(old, latency_s)
        estimate.best_latency_s = min(estimate.best_latency_s, estimate.latency_s)

    def _observe_participation(self, result: Participation, number: int) -> None:
        estimate = self.memory.devices[result.id]
        if result.counted:
            estimate.measurements = None
        # The time until a failure is only a lower bound, so it must not lower the average.
        if result.counted or result.latency_s > estimate.latency_s:
            self._observe_latency(estimate, result.latency_s)
            estimate.confirmed = number

    def _update_estimates(self, round: Round) -> set[str]:
        """Apply the measurements made outside training, and return the collapsed devices' ids."""
        offered = [*round.members, *round.outsiders]
        for c in offered:
            estimate = self.memory.devices.get(c.id)
            if estimate is None:
                estimate = DeviceEstimate(c.latency_s, c.latency_s, round.number, c.measurements)
                self.memory.devices[c.id] = estimate
            worse = self._much_slower(c.latency_s, estimate.latency_s)
            # `learn` already applied the last training round, unless the device has slowed since.
            just_trained = estimate.measurements is None
            if c.measurements != estimate.measurements and (worse or not just_trained):
                self._observe_latency(estimate, c.latency_s)
                # A probe times neither training nor the upload, so it confirms no old slowdown.
                if worse or c.probe_loss is None:
                    estimate.confirmed = round.number
            estimate.measurements = c.measurements
        return self._find_collapsed(offered, round.number)

    def _find_collapsed(self, offered: Sequence[Candidate], number: int) -> set[str]:
        """Return the devices that are far slower than both their own best and the median."""
        median = statistics.median(self.memory.devices[c.id].latency_s for c in offered)
        collapsed = set()
        for c in offered:
            estimate = self.memory.devices[c.id]
            if not self._much_slower(estimate.latency_s, max(estimate.best_latency_s, median)):
                continue
            if number - estimate.confirmed <= COLLAPSE_EXPIRY_ROUNDS:
                collapsed.add(c.id)
            else:  # The slowdown is unconfirmed, and one bad round must not exclude it for ever.
                estimate.latency_s = c.latency_s
        return collapsed
