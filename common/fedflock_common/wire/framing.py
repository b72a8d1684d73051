"""The messages that carry a model's pieces, written with one copy and read with none.

Protobuf's own copies were a fifth of a large round. The bytes on the wire are the same, so a peer
with plain generated stubs sees no difference.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from fedflock_common.tensors.weights import Bytes
from fedflock_common.wire.v1.fleet_pb2 import (
    DownloadRequest,
    DownloadResponse,
    UploadRequest,
    UploadResponse,
)
from fedflock_common.wire.v1.fleet_pb2_grpc import FleetServiceStub

_DOWNLOAD, _UPLOAD = "/fedflock.v1.FleetService/Download", "/fedflock.v1.FleetService/Upload"


@dataclass(frozen=True)
class Piece:
    """Stands in for a message that holds nothing else."""

    piece: Bytes


class Framing:
    def __init__(self, message: type[DownloadResponse | UploadRequest]) -> None:
        self._message = message
        self._tag = message(piece=b".").SerializeToString()[:1]

    def write(self, message: Piece | UploadRequest) -> bytes:
        if isinstance(message, Piece):
            return self._prefix(len(message.piece)) + message.piece
        return message.SerializeToString()

    def read(self, wire: bytes) -> Piece | DownloadResponse | UploadRequest:
        for start in range(2, min(len(wire), 6)):
            if wire[:start] == self._prefix(len(wire) - start):
                return Piece(memoryview(wire)[start:])
        return self._message.FromString(wire)

    def _prefix(self, size: int) -> bytes:
        """The field's tag, then `size` as a varint: seven bits a byte, the lowest first."""
        prefix = bytearray(self._tag)
        while size > 0x7F:
            prefix.append(size & 0x7F | 0x80)
            size >>= 7
        return bytes([*prefix, size])


_DOWN, _UP = Framing(DownloadResponse), Framing(UploadRequest)


def piece_stub(channel: grpc.aio.Channel) -> FleetServiceStub:
    """A device's end."""
    stub = FleetServiceStub(channel)
    stub.Download = channel.stream_stream(_DOWNLOAD, DownloadRequest.SerializeToString, _DOWN.read)
    stub.Upload = channel.stream_stream(_UPLOAD, _UP.write, UploadResponse.FromString)
    return stub


class PieceInterceptor(grpc.aio.ServerInterceptor):
    """The server's end."""

    async def intercept_service(
        self,
        find: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        call: grpc.HandlerCallDetails,
    ) -> Any:
        plain, framed = await find(call), grpc.stream_stream_rpc_method_handler
        if call.method == _DOWNLOAD:
            return framed(plain.stream_stream, plain.request_deserializer, _DOWN.write)
        if call.method == _UPLOAD:
            return framed(plain.stream_stream, _UP.read, plain.response_serializer)
        return plain
