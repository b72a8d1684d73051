"""A real HTTP proxy and a real load balancer, for the length of a test."""

import os
import re
import shutil
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from tests.processes import free_port, wait_for

MANUAL = Path(__file__).parents[3] / "docs/networks.md"


@contextmanager
def _running(program, *arguments, log, host=None):
    if not shutil.which(program):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    command = host.command(program, *arguments) if host else [program, *arguments]
    with log.open("w") as file, subprocess.Popen(command, stdout=file, stderr=file) as process:
        try:
            yield
        finally:
            process.kill()


def _accepts(address, port):
    with suppress(ConnectionRefusedError), socket.create_connection((address, port)):
        return True


@contextmanager
def tinyproxy(folder, *settings, host=None):
    """Yield its address. It runs on loopback, or in the namespace `host`."""
    address, port = host.address if host else "127.0.0.1", free_port()
    file = folder / "tinyproxy.conf"
    file.write_text("\n".join([f"Listen {address}", f"Port {port}", "Timeout 600", *settings, ""]))
    with _running("tinyproxy", "-d", "-c", file, log=folder / "tinyproxy.log", host=host):
        wait_for(lambda: host.call(_accepts, address, port) if host else _accepts(address, port))
        yield f"{address}:{port}"


@contextmanager
def traefik(folder, port, server, passthrough):
    """Run it with the manual's configuration, in front of the address `server`."""
    routes = re.search(r"```yaml\n(tcp:.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    routes = routes.replace("127.0.0.1:7461", server)
    routes = routes.replace("passthrough: true", f"passthrough: {str(passthrough).lower()}")
    (file := folder / "traefik-routes.yml").write_text(routes)
    with _running(
        "traefik",
        "--global.checknewversion=false",
        "--global.sendanonymoususage=false",
        f"--entrypoints.fleet.address=127.0.0.1:{port}",
        f"--providers.file.filename={file}",
        log=folder / "traefik.log",
    ):
        wait_for(lambda: _accepts("127.0.0.1", port))
        yield
