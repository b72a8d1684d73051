"""Parses and formats HOST:PORT addresses, in which an IPv6 host stands in brackets."""

import ipaddress
import socket

from fedflock_common.errors import InputError

DEFAULT_PORT = 7461
WILDCARDS = ("0.0.0.0", "::")


def split_address(address: str, lowest_port: int = 1) -> tuple[str, int]:
    host, _, port = address.strip().rpartition(":")
    host = host.strip("[]")
    is_host = host and "/" not in host and (":" not in host or parse_ip(host))
    if not is_host or not port.isdecimal() or not lowest_port <= int(port) <= 65535:
        example = "[2001:db8::7]" if address.count(":") > 1 and "/" not in address else "127.0.0.1"
        raise InputError(
            f"{address!r} is not an address; write HOST:PORT, as in {example}:{DEFAULT_PORT}"
        )
    return host, int(port)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def with_default_port(address: str, port: int) -> str:
    """Add `port` to a host that has none. An IPv6 address without brackets has none."""
    address = address.strip()
    if ":" not in address or address.endswith("]") or parse_ip(address):
        return join_address(address.strip("[]"), port)
    return address


def connect_address(address: str) -> str:
    host, port = split_address(address)
    if host in WILDCARDS:
        raise InputError(
            f"{host} is for a server to listen on, and cannot be dialled; "
            f"give the server's name or IP address, or 127.0.0.1:{port} if it is this machine"
        )
    return join_address(host, port)


def parse_ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Return None if `host` is a name."""
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    if ip := parse_ip(host):
        return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback
    return host.lower() == "localhost"


def listening_socket(host: str, port: int) -> socket.socket:
    """Listen on `host`: on its IPv4 address if it has one, and for `::` on IPv4 and IPv6."""
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
    both = host == "::" and socket.has_dualstack_ipv6()
    return socket.create_server(address, family=family, dualstack_ipv6=both)
