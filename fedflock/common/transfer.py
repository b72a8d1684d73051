"""Sending a model in pieces, a window ahead of the receiver's word that they arrived.

A write that has returned is only buffered. Without the window, a slow link would hold minutes of
data, and pings and heartbeats would wait behind it.
"""

import asyncio
import hashlib
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from fedflock.v1.work_pb2 import Blob

SMALLEST_WINDOW = 256 << 10
LARGEST_WINDOW = 2 << 20
SMALL_MODEL_BYTES = 1 << 20
"""Up to here, hashing and copying take less time than handing them to a thread."""

_PIECES_A_WINDOW = 8
_FIRST_PIECE = 16 << 10
"""Each piece is a sign of life, so on a slow link it must not take long: 2 s at 64 kbit/s."""
_MEMORY_S = 2.0

T = TypeVar("T")


def describe(model: bytes | bytearray) -> Blob:
    return Blob(size=len(model), sha256=hashlib.sha256(model).digest())


async def off_loop(size: int, work: Callable[[], T]) -> T:
    """Do work whose time grows with a model's `size`, without holding up the event loop."""
    return work() if size <= SMALL_MODEL_BYTES else await asyncio.to_thread(work)


async def send_pieces(
    model: bytes,
    offset: int,
    write: Callable[[bytes], Awaitable[None]],
    read_received: Callable[[], Awaitable[int]],
) -> None:
    """Return once the receiver holds it all. The window grows by what arrived lately."""
    sent = received = offset
    marks = deque([(time.monotonic(), received)])
    while received < len(model):
        lately = received - marks[0][1]
        window = min(SMALLEST_WINDOW + lately, LARGEST_WINDOW)
        if sent < len(model) and sent - received < window:
            size = min(window // _PIECES_A_WINDOW, max(lately // 2, _FIRST_PIECE))
            piece = model[sent : sent + size]
            await write(piece)
            sent += len(piece)
            continue
        received = max(received, min(await read_received(), sent))
        marks.append((now := time.monotonic(), received))
        while marks[0][0] < now - _MEMORY_S:
            marks.popleft()
