"""One direction of a relayed link: a queue that lets each piece out when the channel says so."""

import asyncio
import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from fedflock_common.links import Channel, Direction

SEGMENT_BYTES = 1460
MAX_PIECE_BYTES = 256 * 1024
# A piece arrives all at once, so it is worth no more than this much of the link's time.
# Smaller pieces cost more wake-ups: at 10 ms a busy relay takes 3% of a core.
PIECE_S = 0.025
# Senders stop when this much waits for the link, as at a modem's buffer, and go on at REFILL_S.
# What is queued keeps the link busy while the relay's thread waits for a processor.
QUEUE_S = 0.12
REFILL_S = 0.08
# Queued and in flight together: 100 Mbit/s for 5 s.
MAX_HELD_BYTES = 64_000_000


@dataclass(slots=True)
class _Piece:
    size: int
    deliver: Callable[[], object]
    leaves_at: float = math.inf
    arrives_at: float = math.inf


class LinkQueue:
    """Shared by all connections of a relay. Use it only on its event loop."""

    def __init__(self, direction: Direction, channel: Channel) -> None:
        self.delivered = 0
        self._loop = asyncio.get_running_loop()
        self._direction = direction
        self._channel = channel
        self._epoch = self._free_at = self._loop.time()
        self._pieces: deque[_Piece] = deque()
        self._held = 0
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
        piece = _Piece(size, deliver)
        self._book(piece)
        self._pieces.append(piece)
        self._held += size
        self._set_timer()

    def has_room(self, wake: Callable[[], None]) -> bool:
        """Whether to send more. If not, `wake` is called when that may have changed."""
        backlog_s = self._free_at - self._loop.time()
        if not self._frozen and backlog_s < QUEUE_S and self._held < MAX_HELD_BYTES:
            return True
        self._waiting[wake] = None
        self._set_timer()
        return False

    def set_channel(self, channel: Channel) -> None:
        self._channel, self._epoch = channel, self._loop.time()
        self._book_again(leaving_after=self._epoch)

    def freeze(self, on: bool) -> None:
        """Hold everything. On thawing it is all sent again, as TCP would."""
        if on != self._frozen:
            self._frozen = on
            self._book_again(leaving_after=-math.inf)

    def clear(self) -> None:
        self._pieces.clear()
        self._waiting.clear()
        self._held = 0
        self._book_again(leaving_after=-math.inf)

    def _book(self, piece: _Piece) -> None:
        start_s = max(self._free_at, self._loop.time()) - self._epoch
        leaves_s = self._channel.departure(self._direction, start_s, piece.size)
        piece.leaves_at = self._free_at = self._epoch + leaves_s
        piece.arrives_at = piece.leaves_at + self._channel.delay(self._direction, leaves_s)

    def _book_again(self, leaving_after: float) -> None:
        self._free_at = self._loop.time()
        for piece in self._pieces:
            if piece.leaves_at > leaving_after:
                self._book(piece)
        self._set_timer()

    def _refill_at(self) -> float:
        can_refill = self._waiting and self._held < MAX_HELD_BYTES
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
            self._held -= piece.size
            self.delivered += piece.size
            piece.deliver()
        if self._refill_at() <= now:
            waiting, self._waiting = self._waiting, {}
            for wake in waiting:
                wake()
        self._set_timer()
