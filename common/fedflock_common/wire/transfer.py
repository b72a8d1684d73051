"""Sending a model in pieces, a window ahead of the receiver's word that they arrived.

A write that has returned is only buffered. Without the window, a slow link would hold minutes of
data, and pings and heartbeats would wait behind it.
"""

import asyncio
import time
from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from xxhash import xxh3_128

from fedflock_common.tensors.weights import Bytes
from fedflock_common.wire.v1.work_pb2 import Blob

SMALLEST_WINDOW = 256 << 10
LARGEST_WINDOW = 2 << 20
SMALL_MODEL_BYTES = 1 << 20
"""Up to here, hashing and copying take less time than handing them to a thread."""

_FIRST_PIECE = 16 << 10
"""Each piece is a sign of life, so on a slow link it must not take long: 2 s at 64 kbit/s."""
_PIECE_S = 0.5
_MEMORY_S = 2.0

T = TypeVar("T")

Digest = xxh3_128
"""It finds damage; forgery is TLS's concern. A Pi 4 has no instructions for SHA-256."""


def describe(model: Bytes) -> Blob:
    return Blob(size=len(model), digest=Digest(model).digest())


async def off_loop(size: int, work: Callable[[], T]) -> T:
    """Do work whose time grows with a model's `size`, without holding up the event loop."""
    return work() if size <= SMALL_MODEL_BYTES else await asyncio.to_thread(work)


async def send_pieces(
    model: bytes,
    offset: int,
    write: Callable[[Bytes], Awaitable[None]],
    read_received: Callable[[], Awaitable[int]],
    widest: Callable[[], int],
) -> None:
    """Return once the receiver holds it all. Window and pieces grow with what arrived lately."""
    sent = received = offset
    marks = deque([(time.monotonic(), received)])
    while received < len(model):
        lately, seconds = received - marks[0][1], marks[-1][0] - marks[0][0]
        window = SMALLEST_WINDOW + min(lately, max(widest() - SMALLEST_WINDOW, 0))
        timely = min(int(lately * _PIECE_S / (seconds or 1)), 4 * lately)
        # On boundaries of a power of two, the receiver's file system works in large pages.
        size = 1 << min(max(timely, _FIRST_PIECE), window // 2).bit_length() - 1
        end = min(sent - sent % size + size, len(model))
        if sent < end <= received + window:
            await write(memoryview(model)[sent:end])
            sent = end
            continue
        received = max(received, min(await read_received(), sent))
        marks.append((now := time.monotonic(), received))
        while marks[0][0] < now - _MEMORY_S:
            marks.popleft()
