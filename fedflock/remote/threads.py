"""Runs a coroutine for a caller that is not asynchronous."""

import asyncio
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

T = TypeVar("T")


def run_in_thread(coroutine: Coroutine[Any, Any, T]) -> T:
    """Run `coroutine` on a new thread, because a notebook's main thread has its own event loop."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(coroutine)

    def run() -> T:
        try:
            return loop.run_until_complete(task)
        finally:
            loop.run_until_complete(_end_leftovers())

    try:
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(run).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)  # if we were interrupted
    finally:
        close_loop(loop)


def close_loop(loop: asyncio.AbstractEventLoop) -> None:
    """Close a loop that has made gRPC calls, and ignore what gRPC still hands to it.

    gRPC reports the end of a cancelled call a moment later. A closed loop would raise an error
    for that, and the next loop that uses gRPC would log the traceback.
    """
    loop.call_soon_threadsafe = lambda *_, **__: None  # type: ignore[assignment]
    loop.close()


async def _end_leftovers() -> None:
    """A broken gRPC call leaves tasks and generators, of which a closing loop would complain."""
    await asyncio.sleep(0)  # a generator that has just been freed becomes a task in this turn
    if pending := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in pending:
            task.cancel()
        await asyncio.wait(pending, timeout=1)
    await asyncio.get_running_loop().shutdown_asyncgens()
