"""The queue that a relay's connections share in each direction. Use it only on its event loop."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from fedflock_common.links import Channel, Direction

SEGMENT_BYTES = 1460
MAX_PIECE_BYTES = 256 * 1024
# A piece arrives all at once, so it may take at most this much of the link's time.
# Smaller pieces cost more wake-ups: at 10 ms a busy relay takes 3% of a core.
PIECE_S = 0.025
# Senders pause when the backlog reaches QUEUE_S, as at a modem's buffer, and resume at REFILL_S.
# What is queued keeps the link busy while the relay's thread waits for a processor.
QUEUE_S = 0.12
REFILL_S = 0.08
# The limit on bytes queued or in flight: 100 Mbit/s for 5 s.
MAX_QUEUED_BYTES = 64_000_000


@dataclass(slots=True)
class _QueuedChunk:
    """A chunk of relayed bytes, with its departure and arrival times and its delivery callback."""

    size: int
    deliver: Callable[[], object]
    leaves_at: float = math.inf
    arrives_at: float = math.inf


class LinkQueue:
    """Delays the bytes that cross a relay in one direction, according to the link's channel."""

    def __init__(self, direction: Direction, channel: Channel) -> None:
        self.delivered = 0
        self._loop = asyncio.get_running_loop()
        self._direction = direction
        self._channel = channel
        self._epoch = self._free_at = self._loop.time()
        self._pieces: deque[_QueuedChunk] = deque()
        self._queued_bytes = 0
        self._frozen = False
        self._waiting: dict[Callable[[], None], None] = {}  # An ordered set.
        self._timer: asyncio.TimerHandle | None = None

    @property
    def idle(self) -> bool:
        return self._free_at <= self._loop.time()

    def piece_size(self) -> int:
        start_s = max(self._free_at, self._loop.time()) - self._epoch
        size = self._channel.carried(self._direction, start_s, start_s + PIECE_S)
        return min(max(int(size), SEGMENT_BYTES), MAX_PIECE_BYTES)

    def send(self, size: int, deliver: Callable[[], object]) -> None:
        """Call `deliver` when `size` bytes would have crossed, after all that was sent before."""
        piece = _QueuedChunk(size, deliver)
        self._schedule(piece)
        self._pieces.append(piece)
        self._queued_bytes += size
        self._set_timer()

    def has_room(self, wake: Callable[[], None]) -> bool:
        """Return whether the caller may send more. If not, `wake` is called when it can retry."""
        backlog_s = self._free_at - self._loop.time()
        if not self._frozen and backlog_s < QUEUE_S and self._queued_bytes < MAX_QUEUED_BYTES:
            return True
        self._waiting[wake] = None
        self._set_timer()
        return False

    def set_channel(self, channel: Channel) -> None:
        self._channel, self._epoch = channel, self._loop.time()
        self._reschedule(leaving_after=self._epoch)

    def freeze(self, on: bool) -> None:
        """Pause or resume delivery. On resuming, all queued data is sent again, as TCP would do."""
        if on != self._frozen:
            self._frozen = on
            self._reschedule(leaving_after=-math.inf)

    def clear(self) -> None:
        self._pieces.clear()
        self._waiting.clear()
        self._queued_bytes = 0
        self._reschedule(leaving_after=-math.inf)

    def _schedule(self, piece: _QueuedChunk) -> None:
        start_s = max(self._free_at, self._loop.time()) - self._epoch
        leaves_s = self._channel.departure(self._direction, start_s, piece.size)
        piece.leaves_at = self._free_at = self._epoch + leaves_s
        piece.arrives_at = piece.leaves_at + self._channel.delay(self._direction, leaves_s)

    def _reschedule(self, leaving_after: float) -> None:
        self._free_at = self._loop.time()
        for piece in self._pieces:
            if piece.leaves_at > leaving_after:
                self._schedule(piece)
        self._set_timer()

    def _refill_at(self) -> float:
        can_refill = self._waiting and self._queued_bytes < MAX_QUEUED_BYTES
        return self._free_at - REFILL_S if can_refill else math.inf

    def _set_timer(self) -> None:
        when = min(self._pieces[0].arrives_at if self._pieces else math.inf, self._refill_at())
        if self._frozen:
            when = math.inf
        if self._timer is not None:
            if self._timer.when() == when:
                return
            self._timer.cancel()
        self._timer = self._loop.call_at(when, self._release) if when < math.inf else None

    def _release(self) -> None:
        self._timer = None
        now = self._loop.time()
        while self._pieces and self._pieces[0].arrives_at <= now:
            piece = self._pieces.popleft()
            self._queued_bytes -= piece.size
            self.delivered += piece.size
            piece.deliver()
        if self._refill_at() <= now:
            waiting, self._waiting = self._waiting, {}
            for wake in waiting:
                wake()
        self._set_timer()
