"""A device that keeps failing, restarting or declining gets no work for a while."""

import bisect
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from fedflock_server.state.commands import Command, Notice
from fedflock_server.state.run_state import DeviceProfile

FAILURES_BEFORE_BACKOFF = 3
FIRST_BACKOFF_S = 30
LONGEST_BACKOFF_S = 900
DECLINED_BACKOFF_S = 60


@dataclass
class FailureRecord:
    """One device's consecutive failures at one task, and when it may be given work again."""

    count: int = 0
    reason: str = ""
    backoff_until_s: float = 0.0


class Backoffs:
    """Counts each device's failures, and says until when it is paused."""

    def __init__(self, devices: Mapping[str, DeviceProfile], outbox: list[Command]) -> None:
        self.failures: dict[str, dict[str, FailureRecord]] = defaultdict(dict)
        """By task, then by device."""
        self.ends_s: list[float] = []
        """In order of time."""
        self._devices, self._outbox = devices, outbox

    def record_failure(self, id: str, task: str, reason: str, now: float) -> None:
        failure = self.failures[task].setdefault(id, FailureRecord())
        failure.count, failure.reason = failure.count + 1, reason
        text = f"{task}: {id} failed: {reason}"
        if (excess := failure.count - FAILURES_BEFORE_BACKOFF) >= 0:
            backoff_s = _backoff_s(excess)
            failure.backoff_until_s = now + backoff_s
            bisect.insort(self.ends_s, failure.backoff_until_s)
            text += f"; after {failure.count} failures in a row it gets no work for {backoff_s} s"
        self._outbox.append(Notice(text, warning=True))

    def record_restart(self, id: str, excess: int, now: float) -> None:
        """The device has crashed `excess` more times than are needed for a backoff."""
        self._pause(id, "it keeps restarting", now + _backoff_s(excess))
        text = f"{id} keeps restarting, and gets no work for {_backoff_s(excess)} s"
        self._outbox.append(Notice(text, warning=True))

    def record_decline(self, id: str, reason: str, now: float) -> None:
        self._pause(id, "", now + DECLINED_BACKOFF_S)
        text = f"{id} declines work, and is asked again in {DECLINED_BACKOFF_S} s: {reason}"
        self._outbox.append(Notice(text, warning=True))

    def clear_failures(self, id: str, task: str) -> None:
        """A device that has only declined work keeps its backoff."""
        if (failure := self.failures[task].get(id)) and failure.count:
            del self.failures[task][id]

    def end_due(self, now: float) -> bool:
        """Returns whether any backoff has ended since the last call."""
        ended = bisect.bisect(self.ends_s, now)
        del self.ends_s[:ended]
        return ended > 0

    def _pause(self, id: str, reason: str, until_s: float) -> None:
        """This backoff applies to every task, and is not counted as a failure."""
        for task in self._devices[id].shards:
            failure = self.failures[task].setdefault(id, FailureRecord())
            failure.backoff_until_s = max(failure.backoff_until_s, until_s)
            failure.reason = failure.reason if failure.count else reason
        bisect.insort(self.ends_s, until_s)


def _backoff_s(doublings: int) -> int:
    return min(FIRST_BACKOFF_S << min(doublings, 10), LONGEST_BACKOFF_S)
