"""How many bits one direction of a link can carry over time."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count
from typing import Protocol


class Capacity(Protocol):
    def carried(self, start_s: float, end_s: float) -> float:
        """The bits that can pass between two times."""

    def finish(self, start_s: float, bits: float) -> float:
        """When the last of `bits` (more than 0) has passed, if the first sets out at `start_s`."""


@dataclass(frozen=True)
class Steady:
    rate: float

    def carried(self, start_s: float, end_s: float) -> float:
        return self.rate * (end_s - start_s)

    def finish(self, start_s: float, bits: float) -> float:
        return start_s + bits / self.rate if self.rate else math.inf


@dataclass(frozen=True)
class Slotted:
    """A rate that holds for one slot of time, and is then another."""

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
