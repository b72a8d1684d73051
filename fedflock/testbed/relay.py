"""An emulated link as a TCP relay: rate, delay and outages on any system, with no privileges."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable, Coroutine
from functools import cache

from fedflock.testbed.connection import RelayedConnection, limit_buffers
from fedflock.testbed.link_queue import LinkQueue
from fedflock_common.errors import FedflockError, InputError
from fedflock_common.links import DIRECTIONS, Channel, Direction
from fedflock_common.wire.addresses import join_address, split_address

_LOOP_LOCK = threading.Lock()


class Relay:
    """A TCP proxy from `address` to `target` that imposes a channel's rate, delay and outages.

    All connections share the channel, whose clock starts with the relay. "Up" is towards the
    target. A connection that is idle for longer than `idle_timeout_s` silently stops passing data,
    as behind a NAT. Methods may be called from any thread, and take effect before they return.
    """

    def __init__(
        self,
        target: str,
        channel: Channel,
        *,
        idle_timeout_s: float | None = None,
        listen: str = "127.0.0.1:0",
    ) -> None:
        self.connections = 0
        """The number of connections accepted so far."""
        self._target = split_address(target)
        self._listen = split_address(listen, lowest_port=0)
        self._channel = channel
        self._idle_timeout_s = idle_timeout_s
        self._queues: dict[Direction, LinkQueue] = {}
        self._live: set[RelayedConnection] = set()
        self._server: asyncio.Server | None = None
        self._port: int | None = None

    def __enter__(self) -> "Relay":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        """The "host:port" that clients connect to."""
        if self._port is None:
            raise FedflockError("the relay has no address until it is started")
        return join_address(self._listen[0], self._port)

    @property
    def bytes_up(self) -> int:
        """The bytes that have crossed the link towards the target."""
        return self._queues["up"].delivered if self._queues else 0

    @property
    def bytes_down(self) -> int:
        return self._queues["down"].delivered if self._queues else 0

    def start(self) -> "Relay":
        if self._port is not None:
            raise FedflockError("a relay can be started only once")
        _run(self._start())
        return self

    def close(self) -> None:
        """Stop listening, and reset every connection."""
        _run(self._close())

    def cut(self) -> None:
        """Reset every live connection at both ends. New ones are still accepted."""
        _run(self._cut())

    def set_channel(self, channel: Channel) -> None:
        """Follow another channel, whose clock starts now. Connections stay open."""
        self._channel = channel
        _run(self._each_queue(lambda queue: queue.set_channel(channel)))

    def black_hole(self, on: bool) -> None:
        """While on, silently hold all traffic. It is delivered when this is turned off."""
        if self._port is None:
            raise FedflockError("start the relay before making it a black hole")
        _run(self._each_queue(lambda queue: queue.freeze(on)))

    async def _start(self) -> None:
        host, port = self._listen
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server(self._listen, family=family)
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        limit_buffers(listener)
        self._queues = {direction: LinkQueue(direction, self._channel) for direction in DIRECTIONS}
        self._server = await asyncio.get_running_loop().create_server(self._accept, sock=listener)
        self._port = listener.getsockname()[1]

    def _accept(self) -> asyncio.BaseProtocol:
        up, down, on_end = self._queues["up"], self._queues["down"], self._live.discard
        connection = RelayedConnection(self._target, up, down, self._idle_timeout_s, on_end)
        self._live.add(connection)
        self.connections += 1
        return connection.near

    async def _close(self) -> None:
        if self._server is not None:
            self._server.close()
            await asyncio.sleep(0)  # Lets a connection that was just accepted be reset too.
        await self._cut()

    async def _cut(self) -> None:
        for connection in list(self._live):
            connection.reset()
        await self._each_queue(LinkQueue.clear)
        await asyncio.sleep(0)  # The loop closes aborted sockets on its next turn.

    async def _each_queue(self, action: Callable[[LinkQueue], None]) -> None:
        for queue in self._queues.values():
            action(queue)


def _run(job: Coroutine[None, None, None]) -> None:
    with _LOOP_LOCK:
        loop = _shared_loop(os.getpid())
    asyncio.run_coroutine_threadsafe(job, loop).result()


@cache
def _shared_loop(_pid: int) -> asyncio.AbstractEventLoop:
    """Return the event loop that all relays of a process share. A forked child gets its own."""
    # Windows's default loop would read ahead, past the sizes that pace a transfer.
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="fedflock-relays", daemon=True).start()
    return loop
