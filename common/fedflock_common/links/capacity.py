import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Protocol


class Capacity(Protocol):
    """Converts between time and bits for one direction of a link."""

    def carried(self, start_s: float, end_s: float) -> float:
        """Return the number of bits that can be sent between two times."""

    def finish(self, start_s: float, bits: float) -> float:
        """Return the time at which sending `bits` (more than 0) ends if it starts at `start_s`."""


@dataclass(frozen=True)
class ConstantRate:
    """A link capacity with a constant rate, in bits a second."""

    rate: float

    def carried(self, start_s: float, end_s: float) -> float:
        return self.rate * (end_s - start_s)

    def finish(self, start_s: float, bits: float) -> float:
        return start_s + bits / self.rate if self.rate else math.inf


@dataclass(frozen=True)
class SlottedRate:
    """A link capacity whose rate is constant within each time slot and differs between slots."""

    slot_s: float
    rate_in_slot: Callable[[int], float]

    def carried(self, start_s: float, end_s: float) -> float:
        bits = 0.0
        for begin, end, rate in self._slots(start_s):
            bits += rate * (min(end, end_s) - begin)
            if end >= end_s:
                break
        return bits

    def finish(self, start_s: float, bits: float) -> float:
        for begin, end, rate in self._slots(start_s):
            if bits <= rate * (end - begin):
                break
            bits -= rate * (end - begin)
        return begin + bits / rate

    def _slots(self, start_s: float) -> Iterator[tuple[float, float, float]]:
        for slot in count(int(start_s // self.slot_s)):
            begin = max(start_s, slot * self.slot_s)
            yield begin, (slot + 1) * self.slot_s, self.rate_in_slot(slot)
