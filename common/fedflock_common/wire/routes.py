"""Decides whether a server's address is dialled directly or through an HTTP CONNECT proxy."""

import base64
import ipaddress
import logging
import os
import urllib.request
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache
from urllib.parse import unquote, urlsplit

from fedflock_common.errors import InputError
from fedflock_common.wire.addresses import is_loopback, join_address, parse_ip, split_address

log = logging.getLogger("fedflock")

_SCHEMES = ("grpc", "https", "http", "all")
"""The variables SCHEME_proxy, in order of precedence."""


@dataclass(frozen=True)
class Proxy:
    """An HTTP proxy, which opens a tunnel to the server on a CONNECT request."""

    address: str
    authorization: str = field(default="", repr=False)
    """The value of the Proxy-Authorization header, if the proxy needs a password."""


@dataclass(frozen=True)
class Route:
    """One way to reach a server."""

    address: str
    proxy: Proxy | None = None

    def __str__(self) -> str:
        return self.address + (f" through the proxy {self.proxy.address}" if self.proxy else "")


def list_routes(addresses: Iterable[str], proxy: str | None = None) -> list[Route]:
    """List the routes to try in turn. `proxy` is the value of --proxy: a URL, or `off`.

    A proxy from the usual variables may be meant only for the web, so a direct route follows each
    route through it. Loopback addresses are always dialled directly.
    """
    named = proxy or os.environ.get("FEDFLOCK_PROXY")
    chosen = parse_proxy(named, "--proxy") if named and named.lower() != "off" else None
    routes = []
    for address in dict.fromkeys(addresses):
        if is_loopback(split_address(address)[0]):
            routes.append(Route(address))
        elif named:
            routes.append(Route(address, chosen))
        else:
            routes += dict.fromkeys([Route(address, _from_environment(address)), Route(address)])
    return routes


def parse_proxy(url: str, source: str) -> Proxy:
    """Parse a proxy's URL. The error names `source` and not the URL, which may hold a password."""
    with suppress(ValueError):
        parts = urlsplit(url.strip() if "://" in url else f"http://{url.strip()}")
        if parts.scheme == "http" and parts.hostname and parts.path + parts.fragment in ("", "/"):
            address = join_address(parts.hostname, parts.port or 80)
            if parts.username is None:
                return Proxy(address)
            login = unquote(f"{parts.username}:{parts.password or ''}")
            return Proxy(address, f"Basic {base64.b64encode(login.encode()).decode()}")
    raise InputError(
        f"{source} must be http://[USER:PASSWORD@]HOST:PORT, with a password's punctuation "
        "percent-encoded; SOCKS and https:// proxies are not supported"
    )


def _from_environment(address: str) -> Proxy | None:
    variables = urllib.request.getproxies_environment()
    scheme = next((each for each in _SCHEMES if each in variables), None)
    exempt = variables.get("no_grpc") or variables.get("no", "")
    if scheme is None or _is_exempt(address, exempt):
        return None
    return _parse_variable(variables[scheme], f"{scheme}_proxy")


@cache  # so that it warns once
def _parse_variable(url: str, name: str) -> Proxy | None:
    try:
        return parse_proxy(url, name)
    except InputError as error:
        log.warning("connecting without a proxy: %s", error)
        return None


def _is_exempt(address: str, no_proxy: str) -> bool:
    """Match names as urllib does, and also networks such as 10.0.0.0/8, which it does not."""
    if ip := parse_ip(split_address(address)[0]):
        for entry in no_proxy.split(","):
            with suppress(ValueError):
                if ip in ipaddress.ip_network(entry.strip(" []"), strict=False):
                    return True
    return bool(urllib.request.proxy_bypass_environment(address, {"no": no_proxy}))  # type: ignore[attr-defined]
