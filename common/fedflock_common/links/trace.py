"""Mahimahi traces: a line for each millisecond at which 1,500 bytes may pass, played in a loop."""

import math
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationInfo, field_validator

from fedflock_common.config.settings import Settings
from fedflock_common.links.draws import uniform

PACKET_BITS = 1500 * 8
MAX_FILE_BYTES = 20_000_000
# A tolerance in packets. Without it, a rounding error could delay a transfer by a whole gap.
_ROUNDING = 1e-6


@dataclass(frozen=True)
class TraceReplay:
    """A link capacity that replays a trace in a loop. Each packet takes its millisecond."""

    times_ms: Sequence[int]
    """The packet times, sorted and all below `period_ms`."""
    period_ms: int
    offset_s: float

    def carried(self, start_s: float, end_s: float) -> float:
        return (self._packets_by(end_s) - self._packets_by(start_s)) * PACKET_BITS

    def finish(self, start_s: float, bits: float) -> float:
        packets = self._packets_by(start_s) + bits / PACKET_BITS
        loops, index = divmod(math.ceil(packets - _ROUNDING) - 1, len(self.times_ms))
        ms = self.times_ms[index]
        first, last = bisect_left(self.times_ms, ms), bisect_right(self.times_ms, ms)
        fraction = (packets - loops * len(self.times_ms) - first) / (last - first)
        return max(start_s, (loops * self.period_ms + ms + fraction) / 1000 - self.offset_s)

    def _packets_by(self, time_s: float) -> float:
        loops, within = divmod((time_s + self.offset_s) * 1000, self.period_ms)
        ms = int(within)
        first, last = bisect_left(self.times_ms, ms), bisect_right(self.times_ms, ms)
        return loops * len(self.times_ms) + first + (last - first) * (within - ms)


class Trace(Settings):
    """A link rate that follows a recorded Mahimahi trace file."""

    trace: Path
    """A Mahimahi file, relative to the workflow file."""
    random_start: bool = False
    """Start each device at its own point of the trace, so that they do not all stall at once."""

    @field_validator("trace")
    @classmethod
    def _find_and_check(cls, path: Path, info: ValidationInfo) -> Path:
        folder = Path((info.context or {}).get("folder") or ".")
        try:
            path = (folder / path.expanduser()).resolve()
            _read(path)
        except (OSError, RuntimeError):  # a name too long, an unknown ~user, a loop of links
            raise ValueError(f"there is no trace file at {path}") from None
        return path

    def capacity(self, seed: int, device: str) -> TraceReplay:
        times_ms, period_ms = _read(self.trace)
        offset_ms = int(uniform(seed, device, "start") * period_ms) if self.random_start else 0
        return TraceReplay(times_ms, period_ms, offset_ms / 1000)


def _read(path: Path) -> tuple[Sequence[int], int]:
    if not path.is_file():
        raise ValueError(f"there is no trace file at {path}")
    status = path.stat()
    if status.st_size > MAX_FILE_BYTES:
        raise ValueError(f"the trace {path} is larger than {MAX_FILE_BYTES // 10**6} MB")
    try:
        return _parse(path, (status.st_mtime_ns, status.st_size))
    except OSError as error:
        raise ValueError(f"cannot read the trace {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ValueError(f"the trace {path} is not UTF-8 text") from error


@lru_cache(maxsize=64)
def _parse(path: Path, _version: tuple[int, int]) -> tuple[Sequence[int], int]:
    """Return the packet times and the period. The cache lets all devices share one copy."""
    times_ms = array("q")
    with path.open(encoding="utf-8-sig") as lines:
        for number, line in enumerate(lines, start=1):
            if not (text := line.strip()):
                continue
            if not text.isdecimal() or len(text) > 10:
                raise ValueError(
                    f"{path}, line {number}: expected whole milliseconds from the start of the "
                    f"trace, as in Mahimahi's format, but found {text[:40]!r}"
                )
            if times_ms and int(text) < times_ms[-1]:
                raise ValueError(f"{path}, line {number}: the time decreases to {text}")
            times_ms.append(int(text))
    if not times_ms or times_ms[-1] == 0:
        raise ValueError(f"the trace {path} has no time above 0")
    # The last millisecond of one loop is millisecond 0 of the next.
    period_ms = times_ms[-1]
    wrapped = bisect_left(times_ms, period_ms)
    return array("q", [0]) * (len(times_ms) - wrapped) + times_ms[:wrapped], period_ms
