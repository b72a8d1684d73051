"""Network namespaces for tests and benchmarks. Nothing outside those made here is touched."""

import ctypes
import os
import shutil
import subprocess
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import pytest

_CLONE_NEWNET = 0x40000000


@dataclass(frozen=True)
class Host:
    """A namespace with a loopback and, in a `network`, an `eth0` that has `address`."""

    name: str
    address: str

    def command(self, *arguments):
        """`arguments` as a command line that runs here, keeping its process id."""
        return ["ip", "netns", "exec", self.name, *map(str, arguments)]

    def run(self, line):
        result = subprocess.run(self.command(*line.split()), capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"`{line}` failed: {result.stderr}")
        return result.stdout

    def call(self, function, *arguments, **options):
        """Call `function` on a thread that is here. Sockets that it makes stay here."""

        def enter_and_call():
            with Path("/run/netns", self.name).open() as handle:
                if ctypes.CDLL(None, use_errno=True).setns(handle.fileno(), _CLONE_NEWNET):
                    raise OSError(ctypes.get_errno(), f"cannot enter {self.name}")
            return function(*arguments, **options)

        with ThreadPoolExecutor(1) as thread:
            return thread.submit(enter_and_call).result()


@contextmanager
def namespace(address="127.0.0.1"):
    host = Host(f"fedflock-{uuid.uuid4().hex[:8]}", address)
    subprocess.run(["ip", "netns", "add", host.name], check=True, capture_output=True)
    try:
        host.run("ip link set lo up")
        yield host
    finally:
        subprocess.run(["ip", "netns", "del", host.name], check=True)


@contextmanager
def network(devices=1):
    """Yield `[server, *devices]`. Each device's eth0 joins a bridge, which is the server's eth0."""
    with ExitStack() as stack:
        hosts = [stack.enter_context(namespace(f"10.77.0.{n + 1}")) for n in range(devices + 1)]
        server = hosts[0]
        server.run("ip link add eth0 type bridge")
        for n, device in enumerate(hosts[1:]):
            server.run(f"ip link add port{n} type veth peer name eth0 netns {device.name}")
            server.run(f"ip link set port{n} master eth0 up")
        for host in hosts:
            host.run(f"ip address add {host.address}/24 dev eth0")
            host.run("ip link set eth0 up")
        yield hosts


@cache
def obstacle():
    """Why namespaces cannot be made and shaped here, or None if they can."""
    if not sys.platform.startswith("linux"):
        return "network namespaces need Linux"
    if os.geteuid():
        return "network namespaces need root"
    if not (shutil.which("ip") and shutil.which("tc")):
        return "iproute2 (ip and tc) is not installed"
    try:
        with namespace():
            return None
    except subprocess.CalledProcessError as error:
        return f"cannot make a network namespace: {error.stderr.decode().strip()}"


def require_namespaces():
    """Skip the calling test where it cannot run. In CI, where it must, fail."""
    if reason := obstacle():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def upload_errors(rounds, device, rate):
    """How far each of a device's accepted uploads in `rounds.jsonl` is from bytes / rate."""
    uploads = (one for line in rounds for one in line["devices"] if one["id"] == device)
    accepted = (one for one in uploads if one["outcome"] == "accepted")
    return [abs(one["upload_s"] / (8 * one["bytes_up"] / rate) - 1) for one in accepted]
