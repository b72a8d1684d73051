"""Encodes join tokens, which are invites or operator credentials, as one line of text."""

import base64
import zlib
from pathlib import Path

from google.protobuf.message import DecodeError

from fedflock_common.errors import InputError
from fedflock_common.wire.v1 import operator_pb2

JoinToken = operator_pb2.Ticket
"""A server's addresses, its certificate authority and a secret."""

OPERATOR_FILE = Path("state", "operator")
"""The path of the operator's credential, relative to a run's folder."""

_PREFIX = "ff1-"
_MAX_BYTES = 16 << 10


def format_join_token(join_token: JoinToken) -> str:
    body = join_token.SerializeToString()
    return _PREFIX + base64.urlsafe_b64encode(body + _checksum(body)).decode().rstrip("=")


def parse_join_token(text: str) -> JoinToken:
    """Decode a join token. Error messages never quote `text`, because it is a secret."""
    text = "".join(text.split()).strip("'\"")  # mail and terminals wrap long lines
    if not text.startswith(_PREFIX):
        raise InputError(
            f"that is not an invite: an invite starts with {_PREFIX}, and is printed by "
            "`fedflock invite` on the server"
        )
    try:
        raw = base64.urlsafe_b64decode(text.removeprefix(_PREFIX) + "==")
        if len(raw) > 4 and raw[-4:] == _checksum(raw[:-4]):
            return JoinToken.FromString(raw[:-4])
    except (ValueError, DecodeError):
        pass
    raise InputError("the invite is cut short or damaged; copy the whole of it again")


def read_join_token(path: Path) -> JoinToken:
    try:
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            return parse_join_token(file.read(_MAX_BYTES))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checksum(body: bytes) -> bytes:
    return zlib.crc32(body).to_bytes(4, "big")
