"""Models out and updates in. A device has one transfer at a time, and a new one ends the old."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn

import grpc

from fedflock_common.errors import FedflockError, PeerError
from fedflock_common.tensors.weights import Bytes
from fedflock_common.wire.framing import Piece
from fedflock_common.wire.transfer import LARGEST_WINDOW, off_loop, send_pieces
from fedflock_common.wire.v1.fleet_pb2 import UploadHeader, UploadResponse
from fedflock_server.rpc.authentication import Context
from fedflock_server.rpc.transport import Errand
from fedflock_server.runtime.runtime import Driver

MAX_TRANSFERS = 256
"""At once. More wait their turn."""
_ALL_WINDOWS = 26 << 20
"""Shared by the transfers under way, so that buffers grow little with the cohort. With less, 50
transfers would fall to pieces of 128 KiB, and take half as long again."""


class Transfers:
    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._turns = asyncio.Semaphore(MAX_TRANSFERS)
        self._moving = 0
        self._checks = asyncio.Semaphore(1)  # each holds a whole update in memory

    async def download(self, device: str, context: Context) -> None:
        if (first := await _first_request(context)) is not grpc.aio.EOF:
            errand = await self._errand(device, first.order, context)
            send = partial(self._send, device, errand.model, first.received, context)
            await self._alone(errand, send, context)

    async def upload(self, device: str, context: Context) -> None:
        if (first := await _first_request(context)) is grpc.aio.EOF:
            return
        if isinstance(first, Piece):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "an upload begins with a header")
        errand = await self._errand(device, first.header.report.order, context)
        refusal = None
        try:
            receive = partial(self._receive, device, errand, first.header, context)
            await self._alone(errand, receive, context)
        except PeerError as error:
            refusal = error
        except FedflockError as error:  # our own disk
            self._driver.fail(error)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")
        await self._errand(device, errand.order.id, context)  # it may have ended meanwhile
        self._driver.peers[device].take_errand()
        report = errand.judge(first.header.report, refusal)
        self._driver.conclude(device, errand, report)
        if report.status == "rejected":
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, report.reason)

    async def _errand(self, device: str, order: int, context: Context) -> Errand:
        peer = self._driver.peers.get(device)
        errand = peer.errand if peer else None
        if not (errand and errand.order.id == order and errand.wanted):
            await context.abort(grpc.StatusCode.NOT_FOUND, "this order has ended")
        return errand

    async def _alone(
        self, errand: Errand, move: Callable[[], Awaitable[None]], context: Context
    ) -> None:
        """An earlier transfer may linger on a connection that has died unnoticed."""

        async def in_turn() -> None:
            async with self._turns:
                self._moving += 1
                try:
                    await move()
                finally:
                    self._moving -= 1

        errand.stop_transfer()
        errand.transfer = transfer = asyncio.create_task(in_turn())
        try:
            await asyncio.wait([transfer])
        finally:
            transfer.cancel()
        current = errand.transfer is transfer
        if current:
            errand.transfer = None
        if transfer.cancelled() or isinstance(transfer.exception(), _BROKEN) or not current:
            await context.abort(grpc.StatusCode.ABORTED, "this transfer was broken off")
        transfer.result()

    async def _send(self, device: str, model: bytes, offset: int, context: Context) -> None:
        async def write(piece: Bytes) -> None:
            await context.write(Piece(piece))
            self._driver.hear(device, bytes_down=len(piece))

        async def read_received() -> int:
            request = await context.read()
            received: int = _hung_up() if request is grpc.aio.EOF else request.received
            self._driver.hear(device)
            return received

        await send_pieces(model, offset, write, read_received, self._window)

    def _window(self) -> int:
        return min(_ALL_WINDOWS // max(self._moving, 1), LARGEST_WINDOW)

    async def _receive(
        self, device: str, errand: Errand, header: UploadHeader, context: Context
    ) -> None:
        spool = errand.expect(header)
        size, offset = header.update.size, spool.received
        if header.resume:
            await context.write(UploadResponse(received=offset, window=self._window()))
        with spool.timed():
            while offset < size:
                request = await context.read()
                piece: Bytes = _hung_up() if request is grpc.aio.EOF else request.piece
                self._driver.hear(device, bytes_up=len(piece))
                await off_loop(size, partial(spool.add, offset, piece))
                offset += len(piece)
                await context.write(UploadResponse(received=offset, window=self._window()))
        async with self._checks:
            await off_loop(len(errand.version.part.data), spool.check)


_BROKEN = (ConnectionError, grpc.aio.BaseError)


async def _first_request(context: Context) -> Any:
    # Otherwise the first write sends the metadata. If we cancel that write, gRPC takes it for
    # unsent, fails to send it again with the status, and leaves the caller waiting for ever.
    await context.send_initial_metadata(())
    return await context.read()


def _hung_up() -> NoReturn:
    raise ConnectionError
