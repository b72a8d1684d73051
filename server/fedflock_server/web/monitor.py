"""A live run's view, made off the event loop, and so seldom that watching does not slow the run."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from fedflock_server.jobs.run import Run
from fedflock_server.web.history import History, RoundTimeline
from fedflock_server.web.view import LAPS_AT_ONCE, View, compose

T = TypeVar("T")

CPU_SHARE = 0.02
"""Of one core. The larger the fleet, the longer one view is kept."""
_SHORTEST_S = 0.5


@dataclass
class _Shot:
    view: View
    taken_s: float
    cost_s: float
    forms: dict[Callable[[View], bytes], bytes] = field(default_factory=dict)

    @property
    def life_s(self) -> float:
        return max(_SHORTEST_S, self.cost_s / CPU_SHARE)


class Monitor:
    def __init__(self, run: Run) -> None:
        self.page: str | None = None
        self._run = run
        self._history = History(run.store.folder)
        self._shot: _Shot | None = None
        self._turn = asyncio.Lock()

    @property
    def refresh_s(self) -> float:
        return max(1.0, self._shot.life_s if self._shot else 0)

    async def read(self, form: Callable[[View], bytes], keep: bool = True) -> bytes:
        """However many ask, each form of a view is made once, unless it is too large to `keep`."""
        async with self._turn:
            shot = self._shot
            if shot is None or time.monotonic() > shot.taken_s + shot.life_s:
                shot = self._shot = await _to_the_end(self._shoot)
            if form in shot.forms:
                return shot.forms[form]
            data, cost_s = await _to_the_end(lambda: _timed(lambda: form(shot.view)))
            if keep:
                shot.forms[form] = data
                shot.cost_s += cost_s
            return data

    async def laps(self, end: int) -> list[RoundTimeline]:
        async with self._turn:
            return await _to_the_end(lambda: self._history.laps(end, LAPS_AT_ONCE))

    def forget(self) -> None:
        """The next reader gets a new view."""
        self._shot = None

    def _shoot(self) -> _Shot:
        run, history = self._run, self._history
        history.catch_up(run.coordinator.summary())  # not timed: each round is read only once
        name, summary = run.store.folder.resolve().name, run.coordinator.summary()
        view, cost_s = _timed(
            lambda: compose(name, summary, run.snapshot(), history, live=True, page=self.page)
        )
        view.refresh_s = max(1.0, cost_s / CPU_SHARE)
        return _Shot(view, time.monotonic(), cost_s)


def _timed(work: Callable[[], T]) -> tuple[T, float]:
    before = time.thread_time()
    return work(), time.thread_time() - before


async def _to_the_end(work: Callable[[], T]) -> T:
    """On a thread. A caller that hangs up must not free the history while it is being read."""
    future = asyncio.ensure_future(asyncio.to_thread(work))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise
