"""The live page's data, made off the event loop and cached, so that watching costs little."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from fedflock_server.runtime.runtime import Runtime
from fedflock_server.web.history import RoundHistory, RoundTimeline
from fedflock_server.web.observer import observe
from fedflock_server.web.view import ROUNDS_PER_PAGE, PageView, build_view

T = TypeVar("T")

CPU_SHARE = 0.02
"""Of one core. The larger the fleet, the longer one view is kept."""
_SHORTEST_S = 0.5


@dataclass
class _CachedView:
    """A view of the run, with the CPU time that it took and the forms already rendered from it."""

    view: PageView
    taken_s: float
    cost_s: float
    forms: dict[Callable[[PageView], bytes], bytes] = field(default_factory=dict)

    @property
    def life_s(self) -> float:
        return max(_SHORTEST_S, self.cost_s / CPU_SHARE)

    def render(self, form: Callable[[PageView], bytes], keep: bool) -> bytes:
        before = time.thread_time()
        data = form(self.view)
        if keep:
            self.forms[form] = data
            self.cost_s += time.thread_time() - before
        return data


class Monitor:
    """Builds and caches the view of a live run for the page, the metrics and `fedflock status`."""

    def __init__(self, runtime: Runtime) -> None:
        self.page: str | None = None
        self._runtime = runtime
        self._history = RoundHistory(runtime.run.store.folder)
        self._cached: _CachedView | None = None
        self._lock = asyncio.Lock()

    @property
    def refresh_s(self) -> float:
        return max(1.0, self._cached.life_s if self._cached else 0)

    async def read(self, form: Callable[[PageView], bytes], keep: bool = True) -> bytes:
        """However many ask, each form of a view is made once, unless it is too large to `keep`."""
        async with self._lock:
            cached = self._cached
            if cached is None or time.monotonic() > cached.taken_s + cached.life_s:
                cached = self._cached = await _run_to_completion(self._build_view)
            return cached.forms.get(form) or await _run_to_completion(cached.render, form, keep)

    async def timelines(self, end: int) -> list[RoundTimeline]:
        async with self._lock:
            return await _run_to_completion(self._history.timelines, end, ROUNDS_PER_PAGE)

    def forget(self) -> None:
        """The next reader gets a new view."""
        self._cached = None

    def _build_view(self) -> _CachedView:
        run, history = self._runtime.run, self._history
        history.catch_up(run.coordinator.summary())  # not timed: each round is read only once
        name, summary = run.store.folder.resolve().name, run.coordinator.summary()
        before = time.thread_time()
        view = build_view(name, summary, observe(self._runtime), history, live=True, page=self.page)
        cost_s = time.thread_time() - before
        view.refresh_s = max(1.0, cost_s / CPU_SHARE)
        return _CachedView(view, time.monotonic(), cost_s)


async def _run_to_completion(work: Callable[..., T], *args: object) -> T:
    """On a thread. A caller that hangs up must not free the history while it is being read."""
    future = asyncio.ensure_future(asyncio.to_thread(work, *args))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise
