import random

import pytest
from google.protobuf.message import DecodeError

from fedflock_common.wire.framing import Framing, Piece
from fedflock_common.wire.v1.fleet_pb2 import DownloadResponse, UploadHeader, UploadRequest

AROUND_EACH_VARINT_LENGTH = [1, 2, *((1 << bits) + by for bits in (7, 14, 21) for by in (-1, 0, 1))]


@pytest.mark.parametrize("message", [DownloadResponse, UploadRequest])
@pytest.mark.parametrize("size", AROUND_EACH_VARINT_LENGTH)
def test_a_piece_travels_as_protobuf_writes_it(message, size):
    data = random.Random(size).randbytes(size)
    wire = message(piece=data).SerializeToString()
    assert Framing(message).write(Piece(memoryview(data))) == wire
    assert Framing(message).read(wire).piece == data
    assert Framing(message).read(wire).piece.obj is wire


def test_any_other_message_is_left_to_protobuf():
    framing, header = Framing(UploadRequest), UploadRequest(header=UploadHeader(resume=True))
    assert framing.read(framing.write(header)) == header
    wire = framing.write(Piece(b"weights"))
    assert framing.read(wire + b"\x78\x01").piece == b"weights"  # with a later release's field
    assert framing.read(b"").piece == b""
    with pytest.raises(DecodeError):
        framing.read(wire[:-1])
