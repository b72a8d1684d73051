"""One device's link as a pure, thread-safe function of time, for the relay, tc and simulator."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fedflock_common.links.capacity import Capacity, ConstantRate
from fedflock_common.links.draws import uniform

Direction = Literal["up", "down"]
DIRECTIONS: tuple[Direction, Direction] = ("up", "down")


@dataclass(frozen=True)
class RateOverride:
    """A time interval in which `rate` replaces a link's normal rate. An outage has rate 0."""

    start_s: float
    duration_s: float
    rate: float
    every_s: float | None = None
    """If set, the interval recurs once in each period of this length, at a random time."""


@dataclass(frozen=True)
class Channel:
    """Computes an emulated link's rate, delay and transfer times, in seconds since its start."""

    seed: int
    device: str
    capacities: Mapping[Direction, Capacity]
    overrides: Mapping[Direction, Sequence[RateOverride]]
    """Where two overrides overlap, the later one in the list applies."""
    delay_s: float
    jitter_s: float

    def arrival(self, direction: Direction, start_s: float, size: int) -> float:
        """Return the time at which the last of `size` bytes, sent at `start_s`, arrives."""
        sent_s = self.departure(direction, start_s, size)
        return sent_s + self.delay(direction, sent_s)

    def departure(self, direction: Direction, start_s: float, size: int) -> float:
        """Return the time at which the last byte leaves. Even 0 bytes wait for an outage to end."""
        bits = 8.0 * size
        for begin, end, capacity in self._intervals(direction, start_s):
            if capacity == ConstantRate(0.0):  # an outage
                continue
            # Less than a thousandth of a bit is a rounding error, not worth waiting for.
            finish = capacity.finish(begin, bits) if bits > 1e-3 else begin
            if finish <= end:
                break
            bits -= capacity.carried(begin, end)
            if bits <= 1e-3:
                return end
        return finish

    def carried(self, direction: Direction, start_s: float, end_s: float) -> float:
        """Return the number of bytes that can be sent between two times."""
        bits = 0.0
        for begin, end, capacity in self._intervals(direction, start_s):
            bits += capacity.carried(begin, min(end, end_s))
            if end >= end_s:
                break
        return bits / 8

    def rate(self, direction: Direction, start_s: float, end_s: float) -> float:
        """Return the mean rate between two times, in bits a second."""
        return 8 * self.carried(direction, start_s, end_s) / (end_s - start_s)

    def next_change(self, direction: Direction, time_s: float) -> float:
        """Return the next time an outage or rate change may begin or end, or infinity if never."""
        return next(self._intervals(direction, time_s))[1]

    def delay(self, direction: Direction, time_s: float) -> float:
        """Return the one-way delay of a byte that leaves at `time_s`: `delay_s` plus jitter.

        It drifts from one random value to the next, slowly enough that no byte overtakes another.
        """
        if not self.jitter_s:
            return self.delay_s
        knot, fraction = divmod(time_s / (4 * self.jitter_s), 1)
        before = uniform(self.seed, self.device, direction, int(knot))
        after = uniform(self.seed, self.device, direction, int(knot) + 1)
        return self.delay_s + self.jitter_s * (2 * (before + (after - before) * fraction) - 1)

    def _intervals(
        self, direction: Direction, begin: float
    ) -> Iterator[tuple[float, float, Capacity]]:
        """Yield consecutive (start, end, capacity) intervals that cover all time from `begin`."""
        while begin < math.inf:
            capacity, end = self.capacities[direction], math.inf
            for override in self.overrides[direction]:
                start, stop = self._occurrence(override, begin)
                if begin < start:
                    end = min(end, start)
                elif begin < stop:
                    capacity, end = ConstantRate(override.rate), stop
            yield begin, end, capacity
            begin = end

    def _occurrence(self, override: RateOverride, time_s: float) -> tuple[float, float]:
        """Return the start and end of the occurrence in force at `time_s`, or of the next one."""
        if override.every_s is None:
            return override.start_s, override.start_s + override.duration_s
        period = max(0, int((time_s - override.start_s) // override.every_s))
        while True:
            draw = uniform(self.seed, self.device, "outage", repr(override.every_s), period)
            start = override.start_s + period * override.every_s
            start += draw * (override.every_s - override.duration_s)
            if time_s < start + override.duration_s:
                return start, start + override.duration_s
            period += 1
