"""The one port: binding it, its certificate, and the addresses by which others can reach it."""

import os
import socket
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import grpc
import psutil

from fedflock_common.errors import InputError
from fedflock_common.wire.addresses import WILDCARDS, dialable, join_address, split_address
from fedflock_common.wire.channels import KEEPALIVE_S
from fedflock_server.fleet.access.authority import Authority
from fedflock_server.web.site import Page


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    listen: str = "127.0.0.1:0"
    advertise: tuple[str, ...] = ()
    """What invites name. By default, what `listen` stands for."""
    keys: Path | None = None
    """By default they are the run's own."""
    plaintext: bool = False
    keepalive_s: float = KEEPALIVE_S
    page: Page | None = None

    def __post_init__(self) -> None:
        split_address(self.listen, lowest_port=0)
        self.addresses(port=1)

    def addresses(self, port: int) -> list[str]:
        if self.advertise:
            return [dialable(each if ":" in each else f"{each}:{port}") for each in self.advertise]
        host, _ = split_address(self.listen, lowest_port=0)
        return [
            join_address(each, port) for each in (_own_hosts() if host in WILDCARDS else [host])
        ]

    def local_address(self, port: int) -> str:
        host, _ = split_address(self.listen, lowest_port=0)
        return join_address("127.0.0.1" if host in WILDCARDS else host, port)


def bind(server: grpc.aio.Server, endpoint: Endpoint, authority: Authority) -> int:
    """Returns the port."""
    _allow_many_connections()
    host, port = split_address(endpoint.listen, lowest_port=0)
    try:
        # gRPC would not say what is wrong, and takes one of a name's addresses for success.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
        if endpoint.plaintext:
            return server.add_insecure_port(join_address(host, port))
        return server.add_secure_port(join_address(host, port), _renewing(authority))
    except (OSError, RuntimeError) as error:
        number = getattr(error, "errno", None) or 0
        cause = os.strerror(number) if number > 0 else error
        raise InputError(f"cannot listen on {endpoint.listen}: {cause}; see --listen") from error


def _renewing(authority: Authority) -> grpc.ServerCredentials:
    def issue() -> grpc.ServerCertificateConfiguration:
        return grpc.ssl_server_certificate_configuration([authority.issue()])

    # gRPC asks before each handshake.
    return grpc.dynamic_ssl_server_credentials(
        issue(),
        lambda: issue() if authority.renewal_due() else None,  # type: ignore[arg-type,return-value]
    )


def _own_hosts() -> list[str]:
    """Addresses first, which need no name service; then the name, which outlives a DHCP lease."""
    states = psutil.net_if_stats()
    found = [
        entry.address
        for name, entries in psutil.net_if_addrs().items()
        if name in states and states[name].isup and not name.startswith(("docker", "br-"))
        for entry in entries
        if entry.family == socket.AF_INET and not entry.address.startswith(("127.", "169.254."))
    ]
    return [*found[:4], socket.gethostname()] if found else ["127.0.0.1"]


def _allow_many_connections() -> None:
    """The usual soft limit of 1,024 files is less than a large fleet needs."""
    with suppress(ImportError, ValueError, OSError):
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 < soft < 65_536:
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(65_536, hard % 2**63), hard))
