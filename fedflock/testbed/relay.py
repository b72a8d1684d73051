"""An emulated link as a TCP relay: rate, delay and outages on any system, with no privileges."""

import asyncio
import os
import socket
import threading
from collections.abc import Callable, Coroutine
from functools import cache

from fedflock.testbed.connection import RelayedConnection, narrow
from fedflock.testbed.link_queue import LinkQueue
from fedflock_common.errors import FedflockError, InputError
from fedflock_common.links import DIRECTIONS, Channel, Direction
from fedflock_common.wire.addresses import join_address, split_address

_LOOP_LOCK = threading.Lock()


class Relay:
    """Passes connections made to `address` on to `target`, all sharing one `channel`.

    "Up" is towards the target. The channel's clock starts with the relay. With `idle_timeout_s`,
    a connection that is silent for longer passes nothing ever again and neither end is told, as
    behind a NAT. Every method may be called from any thread, and has taken effect on return.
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
        """How many it has accepted, in all."""
        self._target = split_address(target)
        self._listen = split_address(listen, lowest_port=0)
        self._channel = channel
        self._idle_timeout_s = idle_timeout_s
        self._lanes: dict[Direction, LinkQueue] = {}
        self._flows: set[RelayedConnection] = set()
        self._server: asyncio.Server | None = None
        self._port: int | None = None

    def __enter__(self) -> "Relay":
        return self.start()

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def address(self) -> str:
        """Where to connect, as "host:port"."""
        if self._port is None:
            raise FedflockError("the relay has no address until it is started")
        return join_address(self._listen[0], self._port)

    @property
    def bytes_up(self) -> int:
        """The bytes that have crossed the link towards the target."""
        return self._lanes["up"].delivered if self._lanes else 0

    @property
    def bytes_down(self) -> int:
        return self._lanes["down"].delivered if self._lanes else 0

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
        _run(self._each_lane(lambda lane: lane.set_channel(channel)))

    def black_hole(self, on: bool) -> None:
        """While on, nothing passes and nobody is told. Afterwards, what was sent arrives."""
        if self._port is None:
            raise FedflockError("start the relay before making it a black hole")
        _run(self._each_lane(lambda lane: lane.freeze(on)))

    async def _start(self) -> None:
        host, port = self._listen
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server(self._listen, family=family)
        except OSError as error:
            raise InputError(f"cannot listen on {host}:{port}: {error.strerror}") from error
        narrow(listener)
        self._lanes = {direction: LinkQueue(direction, self._channel) for direction in DIRECTIONS}
        self._server = await asyncio.get_running_loop().create_server(self._accept, sock=listener)
        self._port = listener.getsockname()[1]

    def _accept(self) -> asyncio.BaseProtocol:
        up, down = self._lanes["up"], self._lanes["down"]
        flow = RelayedConnection(
            self._target, up, down, self._idle_timeout_s, on_end=self._flows.discard
        )
        self._flows.add(flow)
        self.connections += 1
        return flow.near

    async def _close(self) -> None:
        if self._server is not None:
            self._server.close()
            await asyncio.sleep(0)  # Lets a connection accepted just now join those to be cut.
        await self._cut()

    async def _cut(self) -> None:
        for flow in list(self._flows):
            flow.reset()
        await self._each_lane(LinkQueue.clear)
        await asyncio.sleep(0)  # The loop closes aborted sockets on its next turn.

    async def _each_lane(self, action: Callable[[LinkQueue], None]) -> None:
        for lane in self._lanes.values():
            action(lane)


def _run(job: Coroutine[None, None, None]) -> None:
    with _LOOP_LOCK:
        loop = _shared_loop(os.getpid())
    asyncio.run_coroutine_threadsafe(job, loop).result()


@cache
def _shared_loop(_pid: int) -> asyncio.AbstractEventLoop:
    """One thread serves all relays of a process; a forked child needs its own."""
    # Windows's default loop would read ahead, past the sizes that pace a transfer.
    loop = asyncio.SelectorEventLoop()
    threading.Thread(target=loop.run_forever, name="fedflock-relays", daemon=True).start()
    return loop
