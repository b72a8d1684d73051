"""Turns Ctrl-C and SIGTERM into cancellation, so that a command runs its clean-up code."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def until_stopped(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. A signal cancels it, and then raises KeyboardInterrupt here."""

    async def run_with_handlers() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)

        def stop(*_: object) -> None:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)  # a second signal ends the process at once
            loop.call_soon_threadsafe(task.cancel)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
            if hasattr(signal, "pthread_kill"):  # this also wakes the loop, on any thread's signal
                loop.add_signal_handler(number, stop)
        return await task

    try:
        return asyncio.run(run_with_handlers())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
