"""Serializes the messages that carry model pieces, with one copy to write and none to read.

Protobuf's own copies were a fifth of a large round. The bytes on the wire are the same, so a peer
with plain generated stubs sees no difference.
"""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import grpc

from fedflock_common.tensors.weights import Bytes
from fedflock_common.wire.v1 import fleet_pb2 as pb
from fedflock_common.wire.v1.fleet_pb2_grpc import FleetServiceStub

_DOWNLOAD, _UPLOAD = "/fedflock.v1.FleetService/Download", "/fedflock.v1.FleetService/Upload"


@dataclass(frozen=True)
class Piece:
    """One chunk of a model's bytes, used in place of a protobuf message with only that field."""

    piece: Bytes


class PieceSerializer:
    """Converts model pieces to and from protobuf's wire format without protobuf's extra copies."""

    def __init__(self, message: type[pb.DownloadResponse | pb.UploadRequest]) -> None:
        self._message = message
        self._tag = message(piece=b".").SerializeToString()[:1]

    def write(self, message: Piece | pb.UploadRequest) -> bytes:
        if isinstance(message, Piece):
            return self._prefix(len(message.piece)) + message.piece
        return message.SerializeToString()

    def read(self, data: bytes) -> Piece | pb.DownloadResponse | pb.UploadRequest:
        for start in range(2, min(len(data), 6)):
            if data[:start] == self._prefix(len(data) - start):
                return Piece(memoryview(data)[start:])
        return self._message.FromString(data)

    def _prefix(self, size: int) -> bytes:
        """Return the field's tag and then `size` as a varint: seven bits a byte, lowest first."""
        prefix = bytearray(self._tag)
        while size > 0x7F:
            prefix.append(size & 0x7F | 0x80)
            size >>= 7
        return bytes([*prefix, size])


_DOWN, _UP = PieceSerializer(pb.DownloadResponse), PieceSerializer(pb.UploadRequest)


def piece_stub(channel: grpc.aio.Channel) -> FleetServiceStub:
    """Return a client stub whose Download and Upload calls use PieceSerializer."""
    stub, stream = FleetServiceStub(channel), channel.stream_stream
    stub.Download = stream(_DOWNLOAD, pb.DownloadRequest.SerializeToString, _DOWN.read)
    stub.Upload = stream(_UPLOAD, _UP.write, pb.UploadResponse.FromString)
    return stub


class PieceInterceptor(grpc.aio.ServerInterceptor):
    """A gRPC server interceptor that makes Download and Upload use PieceSerializer."""

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        call: grpc.HandlerCallDetails,
    ) -> Any:
        handler, make_handler = await continuation(call), grpc.stream_stream_rpc_method_handler
        if call.method == _DOWNLOAD:
            return make_handler(handler.stream_stream, handler.request_deserializer, _DOWN.write)
        if call.method == _UPLOAD:
            return make_handler(handler.stream_stream, _UP.read, handler.response_serializer)
        return handler
