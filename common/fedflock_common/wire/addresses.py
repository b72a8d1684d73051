"""Parses and formats HOST:PORT addresses."""

from fedflock_common.errors import InputError

DEFAULT_PORT = 7461
WILDCARDS = ("0.0.0.0", "::")


def split_address(address: str, lowest_port: int = 1) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not lowest_port <= int(port) <= 65535:
        raise InputError(
            f"{address!r} is not an address; write HOST:PORT, as in 127.0.0.1:{DEFAULT_PORT}"
        )
    return host.strip("[]"), int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def connect_address(address: str) -> str:
    host, port = split_address(address)
    if host in WILDCARDS:
        raise InputError(
            f"{host} is for a server to listen on, and cannot be dialled; "
            f"give the server's name or IP address, or 127.0.0.1:{port} if it is this machine"
        )
    return join_address(host, port)
