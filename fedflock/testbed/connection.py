"""One relayed TCP connection. Its handshake, data and shutdown all cross the emulated link."""

import asyncio
import socket
import struct
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import cast

from fedflock.testbed.link_queue import SEGMENT_BYTES, LinkQueue

# With this SO_LINGER, closing a socket resets the connection.
_NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)


def limit_buffers(sock: socket.socket) -> None:
    """Give a socket a real network's segment and buffer sizes, before it listens or connects.

    Loopback's 64 kB segments make the sender's kernel buffer megabytes. On a slow link that is
    minutes of data, behind which keep-alive pings would wait.
    """
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 * 1024)
    with suppress(OSError):  # Not every system lets it be set.
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, SEGMENT_BYTES)


class RelayedConnection:
    """Forwards data between an accepted socket (`near`) and a socket to the target (`far`)."""

    def __init__(
        self,
        target: tuple[str, int],
        up: LinkQueue,
        down: LinkQueue,
        idle_timeout_s: float | None,
        on_end: Callable[["RelayedConnection"], None],
    ) -> None:
        self.near, self.far = _SocketEnd(self, up), _SocketEnd(self, down)
        self.near.peer, self.far.peer = self.far, self.near
        self._target = target
        self._idle_timeout_s = idle_timeout_s
        self._on_end = on_end
        self._active_at: float | None = None
        self._expired = False
        self._dialling: asyncio.Task[None] | None = None
        self._was_reset = False

    def reset(self) -> None:
        self._was_reset = True
        if self._dialling is not None:
            self._dialling.cancel()
        self.near.reset()
        self.far.reset()

    def note_traffic(self) -> bool:
        """Record activity. Return False if an emulated NAT has dropped the connection as idle."""
        now = time.monotonic()
        if self._idle_timeout_s is not None and self._active_at is not None:
            self._expired |= now - self._active_at > self._idle_timeout_s
        self._active_at = now
        return not self._expired

    def connected(self, end: "_SocketEnd") -> None:
        if self._was_reset:
            end.reset()
        elif end is self.near:
            self.near.queue.send(0, self._start_dialling)
        else:
            self.far.queue.send(0, self.near.open)
            self.far.open()

    def disconnected(self) -> None:
        if self.near.transport is None and self.far.transport is None:
            self._on_end(self)

    def _start_dialling(self) -> None:
        self._dialling = asyncio.create_task(self._dial())

    async def _dial(self) -> None:
        loop = asyncio.get_running_loop()
        try:
            addresses = await loop.getaddrinfo(*self._target, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError):
            addresses = []
        for family, kind, protocol, _, address in addresses:
            with suppress(OSError), socket.socket(family, kind, protocol) as sock:
                limit_buffers(sock)
                sock.setblocking(False)
                await loop.sock_connect(sock, address)
                await loop.create_connection(lambda: self.far, sock=sock.dup())
                return
        self.far.queue.send(0, self.near.close)


class _SocketEnd(asyncio.BufferedProtocol):
    """One socket of a relayed connection. What it reads goes through `queue` to `peer`."""

    peer: "_SocketEnd"

    def __init__(self, connection: RelayedConnection, queue: LinkQueue) -> None:
        self.queue = queue
        self.transport: asyncio.Transport | None = None
        self._connection = connection
        self._buffer = bytearray()
        self._last_read = 0
        self._open = self._congested = self._read_eof = self._wrote_eof = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._throttle()
        self._connection.connected(self)

    def get_buffer(self, sizehint: int) -> bytearray:
        # Pieces start small and double, so that a transfer's first bytes arrive on time
        # and its bulk still costs few wake-ups.
        starting = self._last_read < len(self._buffer) and self.queue.idle
        size = SEGMENT_BYTES if starting else max(2 * self._last_read, SEGMENT_BYTES)
        self._buffer = bytearray(min(size, self.queue.piece_size()))
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._last_read = nbytes
        if self._connection.note_traffic():
            self.queue.send(nbytes, partial(self.peer._write, self._buffer[:nbytes]))
            self._throttle()

    def eof_received(self) -> bool:
        self._read_eof = True
        if not self._connection.note_traffic():
            return False
        self.queue.send(0, self.peer._write_eof)
        if self._wrote_eof:
            self.close()
        return True  # Half closed: the answer may still come.

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = None
        if exc is not None and self._connection.note_traffic():
            self.queue.send(0, self.peer.close if self._read_eof else self.peer.reset)
        self._connection.disconnected()

    def pause_writing(self) -> None:
        self._congested = True
        self.peer._throttle()

    def resume_writing(self) -> None:
        self._congested = False
        self.peer._throttle()

    def open(self) -> None:
        self._open = True
        self._throttle()

    def close(self) -> None:
        if self.transport is not None:
            self.transport.close()

    def reset(self) -> None:
        if self.transport is not None:
            sock = self.transport.get_extra_info("socket")
            with suppress(OSError):  # The other side may have reset it first.
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _NO_LINGER)
            self.transport.abort()

    def _throttle(self) -> None:
        if self.transport is None or self._read_eof:
            return
        if self._open and not self.peer._congested and self.queue.has_room(self._throttle):
            self.transport.resume_reading()
        else:
            self.transport.pause_reading()

    def _write(self, data: bytearray) -> None:
        if self.transport and not self.transport.is_closing() and self._connection.note_traffic():
            self.transport.write(data)

    def _write_eof(self) -> None:
        self._wrote_eof = True
        if self._read_eof:
            self.close()
        elif self.transport is not None:
            with suppress(OSError):  # A reset socket fails its next read as well.
                self.transport.write_eof()
