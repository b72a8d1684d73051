"""The shaper as a process, with real tc in namespaces. Only bounds that load cannot break."""

import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from fedflock.cli.shaper import shaper
from fedflock_common.errors import InputError
from tests import netns

pytestmark = pytest.mark.slow

TIMEOUT_S = 30
SHAPER = [sys.executable, "-m", "fedflock", "shaper"]


class Bench:
    def __init__(self, stack):
        self.keep = stack.enter_context
        self.stack = stack
        self.server, self.device = self.keep(netns.network())

    def launch(self, link, *options, wrapper=()):
        command = self.device.command(*wrapper, *SHAPER, "--link", link, *options)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = self.keep(subprocess.Popen(command, **pipes))
        self.stack.callback(process.kill)
        return process

    def start(self, link, *options):
        process = self.launch(link, *options)
        assert process.stdout.readline(), process.stderr.read()
        return process

    def refusal(self, *arguments, **options):
        process = self.launch(*arguments, **options)
        _, said = process.communicate(timeout=TIMEOUT_S)
        assert process.returncode
        return " ".join(said.split())

    def connect(self, through=None):
        target = (self.server.address, 7000)
        listener = self.keep(self.server.call(socket.create_server, target))
        near = self.keep(self.device.call(socket.create_connection, through or target, TIMEOUT_S))
        far = self.keep(listener.accept()[0])
        far.settimeout(TIMEOUT_S)
        return near, far

    def rules(self):
        return self.device.run("tc qdisc show") + self.device.run("ip -brief link")

    def wait_for_rule(self, text, kind="qdisc"):
        deadline = time.monotonic() + TIMEOUT_S
        while text not in self.device.run(f"tc {kind} show dev eth0"):
            assert time.monotonic() < deadline, f"{text} never appeared"
            time.sleep(0.02)


@pytest.fixture
def bench():
    netns.require_namespaces()
    with ExitStack() as stack:
        yield Bench(stack)


def transfer(sender, receiver, size):
    start = time.monotonic()
    with ThreadPoolExecutor(1) as pool, receiver.makefile("rb") as stream:
        pool.submit(sender.sendall, bytes(size))
        assert len(stream.read(size)) == size
    return time.monotonic() - start


def test_both_directions_are_shaped(bench):
    bench.start("{uplink: 1Mbit, downlink: 2Mbit}")
    device, server = bench.connect()
    assert transfer(device, server, 50_000) > 0.36
    assert transfer(server, device, 80_000) > 0.29
    assert "rate 1045Kbit" in bench.device.run("tc class show dev eth0")


def test_the_rate_follows_the_channel(bench):
    bench.start("{rate: 100Mbit, changes: {at: 200ms, rate: 500kbit}}")
    bench.wait_for_rule("rate 522", kind="class")
    assert transfer(*bench.connect(), 25_000) > 0.34


def test_nothing_passes_in_an_outage_and_traffic_resumes(bench):
    device, server = bench.connect()
    launched = time.monotonic()
    bench.start("{outages: {at: 0, duration: 1500ms}}")

    def arrival(sender, receiver):
        transfer(sender, receiver, 1)
        return time.monotonic()

    with ThreadPoolExecutor(2) as pool:
        assert min(pool.map(arrival, (device, server), (server, device))) > launched + 1.5


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_stopping_leaves_nothing_behind(bench, tmp_path, number):
    ready = tmp_path / "ready"
    process = bench.start("2Mbit", "--ready-file", ready)
    assert ready.exists() and "htb" in bench.rules()
    process.send_signal(number)
    assert process.wait(TIMEOUT_S) == 0
    assert not ready.exists()
    assert not any(word in bench.rules() for word in ("tbf", "htb", "ingress"))
    assert "ifb" not in bench.device.run("ip -details link")


def test_a_live_shaper_is_respected_and_a_killed_one_replaced(bench):
    first = bench.start("1Mbit")
    assert "another shaper is running" in bench.refusal("2Mbit")
    first.kill()
    first.wait()
    assert "rate 1045Kbit" in bench.device.run("tc class show dev eth0")
    bench.start("2Mbit")
    assert "rate 2091Kbit" in bench.device.run("tc class show dev eth0")
    assert transfer(*reversed(bench.connect()), 50_000) > 0.18


@pytest.mark.parametrize("rule", ["root tbf rate 1mbit burst 5000 limit 9000", "ingress"])
def test_someone_elses_rules_are_left_alone(bench, rule):
    bench.device.run(f"tc qdisc add dev eth0 {rule}")
    before = bench.device.run("tc qdisc show")
    assert "rules that are not fedflock's" in bench.refusal("lte")
    assert bench.device.run("tc qdisc show") == before


def test_delay_is_either_emulated_or_said_to_be_missing(bench):
    process = bench.start("satellite")
    emulated = "netem" in bench.rules()
    if emulated:
        assert transfer(*bench.connect(), 1) > 0.28
    process.terminate()
    assert ("delay (300ms) and jitter are NOT emulated" in process.communicate()[1]) != emulated


def test_missing_privileges_are_named(bench):
    assert "needs NET_ADMIN" in bench.refusal(
        "lte", wrapper=["setpriv", "--bounding-set=-net_admin"]
    )


def test_a_missing_interface_is_named(bench):
    assert "did you mean 'eth0'" in bench.refusal("lte", "--interface", "eth1")


def test_the_relay_back_end_needs_no_rules(bench):
    process = bench.start("{rate: 2M, delay: 50ms}", "--relay", f"7001={bench.server.address}:7000")
    assert transfer(*bench.connect(through=("127.0.0.1", 7001)), 50_000) >= 0.25
    assert "htb" not in bench.rules()
    process.terminate()
    assert process.wait(TIMEOUT_S) == 0


@pytest.mark.parametrize(
    ("link", "relay", "cause"),
    [
        ("{uplink: 2}", "0=127.0.0.1:1", r"--link\.uplink.*needs a unit"),
        ("{uplink: ", "0=127.0.0.1:1", "neither a preset nor YAML"),
        ("", "0=127.0.0.1:1", "is empty"),
        ("lte", "7000", "LISTEN=TARGET"),
    ],
)
def test_bad_options_are_named(link, relay, cause):
    with pytest.raises(InputError, match=cause):
        shaper(link, relay=relay)


def test_a_file_with_content_is_not_taken_for_the_ready_file(tmp_path):
    (notes := tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="not an empty file"):
        shaper("lte", ready_file=notes, relay="0=127.0.0.1:1")
    assert notes.read_text() == "mine"


def test_the_sidecar_imports_neither_numpy_nor_torch():
    program = (
        "import sys, fedflock.cli.shaper, fedflock.testbed.shaper, fedflock.testbed.relay;"
        "print(sorted({'numpy', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
