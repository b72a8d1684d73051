import random

import pytest
from google.protobuf.message import DecodeError

from fedflock_common.wire.framing import Piece, PieceSerializer
from fedflock_common.wire.v1.fleet_pb2 import DownloadResponse, UploadHeader, UploadRequest

AROUND_EACH_VARINT_LENGTH = [1, 2, *((1 << bits) + by for bits in (7, 14, 21) for by in (-1, 0, 1))]


@pytest.mark.parametrize("message", [DownloadResponse, UploadRequest])
@pytest.mark.parametrize("size", AROUND_EACH_VARINT_LENGTH)
def test_a_piece_travels_as_protobuf_writes_it(message, size):
    data = random.Random(size).randbytes(size)
    wire = message(piece=data).SerializeToString()
    assert PieceSerializer(message).write(Piece(memoryview(data))) == wire
    assert PieceSerializer(message).read(wire).piece == data
    assert PieceSerializer(message).read(wire).piece.obj is wire


def test_any_other_message_is_left_to_protobuf():
    serializer, header = (
        PieceSerializer(UploadRequest),
        UploadRequest(header=UploadHeader(resume=True)),
    )
    assert serializer.read(serializer.write(header)) == header
    wire = serializer.write(Piece(b"weights"))
    assert serializer.read(wire + b"\x78\x01").piece == b"weights"  # with a later release's field
    assert serializer.read(b"").piece == b""
    with pytest.raises(DecodeError):
        serializer.read(wire[:-1])
