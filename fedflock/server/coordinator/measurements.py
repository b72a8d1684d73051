"""From what devices measured to what they will take next time."""

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import median

from fedflock.common.text import printable
from fedflock.common.work import Report, Transfer
from fedflock.server.coordinator.state import Device, Direction

MAX_LOSS = 100.0
"""Far above what guessing scores, so only a broken or boastful device meets it."""

_TELLING_BYTES = 64 << 10
"""A smaller transfer is mostly overhead, and says little about a much larger one."""
_COLLAPSE_FACTOR = 3
_COLLAPSE_S = 0.2


def bounded(report: Report) -> Report:
    """With its losses in range, since selectors favour a high one, and its text safe to show."""
    effort = replace(
        report.effort,
        loss=_bounded_loss(report.effort.loss),
        rms_loss=_bounded_loss(report.effort.rms_loss),
        loss_before=_bounded_loss(report.effort.loss_before),
    )
    return replace(report, effort=effort, reason=printable(report.reason))


def _bounded_loss(loss: float | None) -> float | None:
    return None if loss is None or math.isnan(loss) else min(max(loss, 0.0), MAX_LOSS)


def record(device: Device, report: Report, task: str, setting: int | None) -> None:
    """Take in a report. `setting` is the one it trained with, if it trained."""
    for direction, transfer in ((device.down, report.download), (device.up, report.upload)):
        if transfer and transfer.size:
            direction.last = transfer
            if not direction.best or _pace(transfer) < _pace(direction.best):
                direction.best = transfer
    effort, holding = report.effort, device.holdings.get(task)
    if holding and setting is not None and effort.samples_seen and effort.compute_s:
        speeds = list(holding.seconds_per_sample)
        speeds[setting] = effort.compute_s / effort.samples_seen
        device.holdings[task] = replace(holding, seconds_per_sample=tuple(speeds))
    device.measurements += 1


def link_collapsed(device: Device) -> bool:
    """Whether its link was last seen far slower than it has been."""
    for direction in (device.down, device.up):
        last, best = direction.last, direction.best
        if (
            last
            and best
            and last.seconds > _COLLAPSE_FACTOR * _pace(best) * last.size + _COLLAPSE_S
        ):
            return True
    return False


class TransferTimes:
    """Seconds to move one model. A device not yet measured is taken to be like the median."""

    def __init__(self, devices: Iterable[Device], size: int) -> None:
        self._size = size
        known = [(self._measured(d.down), self._measured(d.up)) for d in devices]
        self._usual_down = median([down for down, _ in known if down is not None] or [0.0])
        self._usual_up = median([up for _, up in known if up is not None] or [self._usual_down])

    def download_s(self, device: Device) -> float:
        return self._measured(device.down) or self._usual_down

    def both_ways_s(self, device: Device) -> float:
        # A probe measures only the way down, and the way up is seldom faster.
        down = self.download_s(device)
        return down + (self._measured(device.up) or max(self._usual_up, down))

    def _measured(self, direction: Direction) -> float | None:
        last = direction.last
        if last and (last.size >= min(self._size / 2, _TELLING_BYTES) or last.seconds > 1):
            return _pace(last) * self._size
        return None


def _pace(transfer: Transfer) -> float:
    return transfer.seconds / transfer.size
