"""Builds the live page's data off the event loop, and caches it to limit the CPU cost."""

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
"""The share of one core that views may use. A view that took longer to build is cached longer."""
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
        """Return the current view as rendered by `form`. With `keep`, the result is cached too."""
        async with self._lock:
            cached = self._cached
            if cached is None or time.monotonic() > cached.taken_s + cached.life_s:
                cached = self._cached = await _run_to_completion(self._build_view)
            return cached.forms.get(form) or await _run_to_completion(cached.render, form, keep)

    async def timelines(self, end: int) -> list[RoundTimeline]:
        async with self._lock:
            return await _run_to_completion(self._history.timelines, end, ROUNDS_PER_PAGE)

    def forget(self) -> None:
        """Drop the cached view, so that the next read builds a new one."""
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
    """Run `work` on a thread, and wait for it even if cancelled, so that the lock stays held."""
    future = asyncio.ensure_future(asyncio.to_thread(work, *args))
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise
