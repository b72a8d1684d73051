"""Serves the live page and the metrics over HTTP. No route can change a run."""

import asyncio
import base64
import hmac
import logging
import os
import socket
import ssl
import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from aiohttp import web
from aiohttp.typedefs import Handler
from pydantic import TypeAdapter

from fedflock_common.errors import InputError
from fedflock_common.wire.addresses import (
    WILDCARDS,
    is_loopback,
    join_address,
    listening_socket,
    split_address,
)
from fedflock_common.wire.join_tokens import parse_join_token
from fedflock_server.fleet.access.authority import ServerCertificate
from fedflock_server.fleet.access.keys import FleetKeys
from fedflock_server.web import metrics
from fedflock_server.web.document import render
from fedflock_server.web.history import RoundTimeline
from fedflock_server.web.monitor import Monitor
from fedflock_server.web.view import PageView

log = logging.getLogger("fedflock")

PAGE_PORT = 7462
_MAX_LAST_POLL_S = 3.0
_HEADERS = {
    "Cache-Control": "no-store",
    "X-Content-Type-Options": "nosniff",
    "X-Frame-Options": "DENY",
}
_TIMELINES = TypeAdapter(list[RoundTimeline])


@dataclass(frozen=True)
class PageOptions:
    """The live page's options: the address to serve it on, and whether it skips the password."""

    listen: str | None = None
    """By default the page is on loopback, at `PAGE_PORT` or, if that is taken, at any free port."""
    open: bool = False
    """Skip the password and TLS, for a container's port that is published only on loopback."""

    def __post_init__(self) -> None:
        if self.listen is not None:
            split_address(self.listen, lowest_port=0)


class WebApp:
    """The aiohttp application for the page and the metrics. A `secret` becomes its password."""

    def __init__(self, monitor: Monitor, secret: bytes | None) -> None:
        self._monitor, self._secret = monitor, secret
        self._next_poll_s = 0.0
        self.app = web.Application(middlewares=[self._middleware])
        self.app.router.add_get("/", self._page)
        self.app.router.add_get("/view", self._view)
        self.app.router.add_get(r"/rounds/{end:[0-9]{1,9}}", self._rounds)
        self.app.router.add_get("/metrics", self._metrics)

    async def wait_for_last_poll(self) -> None:
        """Wait until an open page has polled once more, so that it shows how the run ended."""
        self._monitor.forget()
        await asyncio.sleep(min(self._next_poll_s - time.monotonic(), _MAX_LAST_POLL_S))

    @web.middleware
    async def _middleware(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if self._secret is None and not _is_loopback_host(request.headers.get("Host", "")):
            # This stops DNS rebinding, where a web site points its own name at 127.0.0.1.
            raise web.HTTPForbidden(text="open this page as 127.0.0.1 or localhost\n")
        offered = _secret_from_header(request.headers.get("Authorization", ""))
        if self._secret and not hmac.compare_digest(offered, self._secret):
            raise web.HTTPUnauthorized(
                headers={"WWW-Authenticate": 'Basic realm="fedflock"'},
                text="the password is the text of state/operator in the run's folder\n",
            )
        try:
            return await handler(request)
        except web.HTTPException:
            raise
        except Exception as error:  # aiohttp's own message names neither the route nor the cause
            log.exception("serving %s failed: %r", request.path, error)
            raise web.HTTPInternalServerError(text="see the server's log\n") from error

    async def _page(self, _: web.Request) -> web.Response:
        self._expect_next_poll()
        return _reply(await self._monitor.read(render, keep=False), "text/html; charset=utf-8")

    async def _view(self, _: web.Request) -> web.Response:
        body = await self._monitor.read(_as_json)
        self._expect_next_poll()
        return _reply(body, "application/json")

    async def _rounds(self, request: web.Request) -> web.Response:
        timelines = await self._monitor.timelines(int(request.match_info["end"]))
        return _reply(_TIMELINES.dump_json(timelines), "application/json")

    async def _metrics(self, _: web.Request) -> web.Response:
        return _reply(await self._monitor.read(metrics.exposition), metrics.CONTENT_TYPE)

    def _expect_next_poll(self) -> None:
        self._next_poll_s = time.monotonic() + self._monitor.refresh_s + 1.5


@asynccontextmanager
async def open_site(
    page: PageOptions, monitor: Monitor, keys: FleetKeys, plaintext: bool
) -> AsyncIterator[WebApp]:
    with _bind(page.listen) as listener:
        host, port = listener.getsockname()[:2]
        needs_secret = not (page.open or is_loopback(host))
        tls = _tls(keys) if needs_secret and not plaintext else None
        if host in WILDCARDS:
            host = socket.gethostname() if needs_secret else "127.0.0.1"
        monitor.page = f"{'https' if tls else 'http'}://{join_address(host, port)}"
        site = WebApp(monitor, keys.operator_secret if needs_secret else None)
        runner = web.AppRunner(site.app, access_log=None, logger=log, shutdown_timeout=0.5)
        await runner.setup()
        try:
            await web.SockSite(runner, listener, ssl_context=tls).start()
            yield site
        finally:
            await runner.cleanup()


def _bind(listen: str | None) -> socket.socket:
    if listen is None:
        try:
            return socket.create_server(("127.0.0.1", PAGE_PORT))
        except OSError:
            listen = "127.0.0.1:0"
    host, port = split_address(listen, lowest_port=0)
    try:
        return listening_socket(host, port)
    except OSError as error:
        cause = os.strerror(error.errno) if (error.errno or 0) > 0 else error  # type: ignore[arg-type]
        raise InputError(f"cannot serve the page on {listen}: {cause}; see --page") from None


def _tls(keys: FleetKeys) -> ssl.SSLContext:
    certificate = ServerCertificate(keys.authority)

    def renewed() -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        with tempfile.TemporaryDirectory() as private:  # `ssl` reads a key only from a file
            (path := Path(private, "page.pem")).write_bytes(b"".join(certificate.renew()))
            context.load_cert_chain(path)
        return context

    current = renewed()

    def before_handshake(connection: ssl.SSLSocket | ssl.SSLObject, *_: object) -> None:
        nonlocal current
        if certificate.renewal_due():
            current = renewed()
        connection.context = current

    current.sni_callback = before_handshake  # it is also called if the client names no server
    return current


def _is_loopback_host(authority: str) -> bool:
    name = authority[1:].partition("]")[0] if authority[:1] == "[" else authority.partition(":")[0]
    return is_loopback(name)


def _secret_from_header(authorization: str) -> bytes:
    """Return the secret in a bearer token, or in a Basic password with any user name."""
    scheme, _, text = authorization.partition(" ")
    try:
        if scheme.lower() == "basic":
            text = base64.b64decode(text).decode().partition(":")[2]
        return parse_join_token(text).secret
    except (ValueError, InputError):
        return b""


def _reply(body: bytes, content_type: str) -> web.Response:
    return web.Response(body=body, headers={**_HEADERS, "Content-Type": content_type})


def _as_json(view: PageView) -> bytes:
    return view.model_dump_json().encode()
