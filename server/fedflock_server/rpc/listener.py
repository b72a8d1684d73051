"""Binds the server's gRPC port, supplies its certificate, and lists the addresses that reach it."""

import ipaddress
import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil

from fedflock_common.errors import InputError
from fedflock_common.wire.addresses import (
    WILDCARDS,
    connect_address,
    join_address,
    listening_socket,
    split_address,
    with_default_port,
)
from fedflock_common.wire.channels import KEEPALIVE_S
from fedflock_server.fleet.access.authority import CertificateAuthority, ServerCertificate
from fedflock_server.web.site import PageOptions


@dataclass(frozen=True, kw_only=True)
class ListenOptions:
    """The server's network options: where it listens, what it advertises, its TLS and its page."""

    listen: str = "127.0.0.1:0"
    advertise: tuple[str, ...] = ()
    """The addresses written into invites. By default they are derived from `listen`."""
    keys: Path | None = None
    """The folder of the fleet's keys. By default it is inside the run's folder."""
    plaintext: bool = False
    keepalive_s: float = KEEPALIVE_S
    page: PageOptions | None = None

    def __post_init__(self) -> None:
        split_address(self.listen, lowest_port=0)
        self.addresses(port=1)

    def addresses(self, port: int) -> list[str]:
        if self.advertise:
            return [connect_address(with_default_port(each, port)) for each in self.advertise]
        host, _ = split_address(self.listen, lowest_port=0)
        hosts = _own_hosts() if host in WILDCARDS else [host]
        return [join_address(each, port) for each in hosts]

    def bound_address(self, port: int) -> str:
        return join_address(split_address(self.listen, lowest_port=0)[0], port)

    def local_address(self, port: int) -> str:
        host, _ = split_address(self.listen, lowest_port=0)
        return join_address("127.0.0.1" if host in WILDCARDS else host, port)


def bind(server: grpc.aio.Server, endpoint: ListenOptions, authority: CertificateAuthority) -> int:
    """Add the endpoint's address to the server, and return the port that was bound."""
    _raise_open_file_limit()
    host, port = split_address(endpoint.listen, lowest_port=0)
    try:
        # Try a socket first: gRPC hides the cause, and succeeds if any address of a name binds.
        listening_socket(host, port).close()
        if endpoint.plaintext:
            return server.add_insecure_port(join_address(host, port))
        return server.add_secure_port(join_address(host, port), _renewing_credentials(authority))
    except (OSError, RuntimeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise InputError(f"cannot listen on {endpoint.listen}: {cause}; see --listen") from error


def _renewing_credentials(authority: CertificateAuthority) -> grpc.ServerCredentials:
    certificate = ServerCertificate(authority)

    def issue() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([certificate.renew()])

    # gRPC calls the second argument before each handshake.
    return grpc.dynamic_ssl_server_credentials(
        issue(),
        lambda: issue() if certificate.renewal_due() else None,  # type: ignore[arg-type,return-value]
    )


def _own_hosts() -> list[str]:
    """List IP addresses first, as they need no DNS, then the host name, which outlives a lease."""
    states = psutil.net_if_stats()
    found = [
        ipaddress.ip_address(entry.address)
        for name, entries in psutil.net_if_addrs().items()
        if name in states and states[name].isup and not name.startswith(("docker", "br-"))
        for entry in entries
        if entry.family in (socket.AF_INET, socket.AF_INET6)
    ]
    usable = [ip for ip in found if not (ip.is_loopback or ip.is_link_local)]
    ipv4, ipv6 = ([str(ip) for ip in usable if ip.version == version] for version in (4, 6))
    return [*ipv4[:4], *ipv6[:2], socket.gethostname()] if usable else ["127.0.0.1"]


def _raise_open_file_limit() -> None:
    """The usual soft limit of 1,024 files is less than a large fleet needs."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 65_536:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(65_536, hard % 2**63), hard))
