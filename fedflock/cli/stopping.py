"""Ctrl-C and SIGTERM end a command through its own clean-up."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any, TypeVar

T = TypeVar("T")


def until_stopped(work: Coroutine[Any, Any, T]) -> T:
    """Run `work`. A signal cancels it, and then raises KeyboardInterrupt here."""

    async def guarded() -> T:
        loop, task = asyncio.get_running_loop(), asyncio.ensure_future(work)

        def stop(*_: object) -> None:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)  # a second one is not kept waiting
            loop.call_soon_threadsafe(task.cancel)

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
            if hasattr(signal, "pthread_kill"):  # this also wakes the loop, on any thread's signal
                loop.add_signal_handler(number, stop)
        return await task

    try:
        return asyncio.run(guarded())
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None
