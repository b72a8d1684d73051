"""How closely `fedflock shaper` follows its channel, with tc and as a relay, and at what cost.

    sudo .venv/bin/python benchmarks/shaper.py --traces DIR

Every case runs the real command in network namespaces of its own, and measures at the receiver.
DIR holds Mahimahi traces named *.up and *.down. The exit status is 1 if a figure misses its limit.
"""

import argparse
import csv
import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT))

from fedflock_common.links import Link  # noqa: E402
from tests import netns  # noqa: E402

BACK_ENDS = ("tc", "relay")
DIRECTIONS = ("up", "down")
RATES_MBIT = (0.25, 1, 5, 20, 100)
ROUND_TRIPS_MS = (20, 50, 150, 600)
WARM_UP_S = 2
GOODPUT_S = 10
MODEL_BYTES = 200_000
TRACE_S = 120
SHAPER = [sys.executable, "-m", "fedflock", "shaper"]


@dataclass
class Row:
    measure: str
    back_end: str
    direction: str
    link: str
    unit: str
    expected: float | None
    measured: float
    limit: float | None
    """On the error in percent or, with nothing expected, on the figure itself."""

    @property
    def error_percent(self):
        return None if self.expected is None else 100 * (self.measured / self.expected - 1)

    @property
    def ok(self):
        figure = self.measured if self.expected is None else abs(self.error_percent)
        return self.limit is None or figure <= self.limit

    def cells(self):
        cells = {**vars(self), "error_percent": self.error_percent, "ok": self.ok}
        return {key: round(v, 3) if isinstance(v, float) else v for key, v in cells.items()}


@dataclass
class Connection:
    device: socket.socket
    server: socket.socket
    started: float
    """When the link's clock read 0."""
    shaper: psutil.Process | None

    def ends(self, direction):
        return (self.device, self.server) if direction == "up" else (self.server, self.device)


@contextmanager
def connect(back_end, link):
    """A TCP connection through a fresh shaper or, if `back_end` is None, through none."""
    with ExitStack() as stack:
        server, device = stack.enter_context(netns.network())
        target = (server.address, 7000)
        listener = stack.enter_context(server.call(socket.create_server, target))
        listener.settimeout(30)
        command = [*SHAPER, "--link", json.dumps(link)]
        if back_end == "relay":
            command += ["--relay", f"7001={server.address}:7000"]
            target = ("127.0.0.1", 7001)
        shaper = None
        if back_end:
            process = subprocess.Popen(device.command(*command), stdout=subprocess.PIPE)
            stack.enter_context(process)
            stack.callback(process.terminate)
            if not process.stdout.readline():
                raise RuntimeError("the shaper did not start")
            shaper = psutil.Process(process.pid)
        started = time.monotonic()
        near = stack.enter_context(device.call(socket.create_connection, target, 30))
        far = stack.enter_context(listener.accept()[0])
        for sock in (near, far):
            sock.settimeout(30)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        yield Connection(near, far, started, shaper)


def flood(connection, direction, seconds):
    """Send flat out. Returns (link time, bytes so far) for each read within `seconds`."""
    sender, receiver = connection.ends(direction)

    def send():
        block = bytes(1 << 18)
        with suppress(OSError):  # Until the receiver has had enough.
            while True:
                sender.sendall(block)

    sender.settimeout(None)
    thread = threading.Thread(target=send, daemon=True)
    thread.start()
    buffer, total, reads = bytearray(1 << 20), 0, []
    end_s = time.monotonic() - connection.started + seconds
    while size := receiver.recv_into(buffer):
        if (now_s := time.monotonic() - connection.started) > end_s:
            break
        total += size
        reads.append((now_s, total))
    sender.shutdown(socket.SHUT_WR)
    thread.join()
    return reads


def cpu_seconds(shaper):
    return sum(sum(process.cpu_times()[:2]) for process in (shaper, *shaper.children()))


def flood_with_cost(connection, back_end, direction, name, seconds):
    """`flood`, and rows for the processor time and memory of the shaper with its tc child."""
    shaper = connection.shaper
    before = cpu_seconds(shaper)
    reads = flood(connection, direction, seconds)
    percent = 100 * (cpu_seconds(shaper) - before) / seconds
    memory = sum(process.memory_info().rss for process in (shaper, *shaper.children())) / 1e6
    row = partial(Row, back_end=back_end, direction=direction, link=name, expected=None)
    return reads, [
        row("cpu", unit="% of a core", measured=percent, limit=2),
        row("memory", unit="MB", measured=memory, limit=60),
    ]


def goodput(back_end, direction, name, link):
    # The warm-up holds TCP's slow start, which `model_transfer` covers. Its losses hold back
    # bytes that have crossed already, and counting those later would overstate the rate.
    with connect(back_end, link) as connection:
        reads, cost = flood_with_cost(connection, back_end, direction, name, WARM_UP_S + GOODPUT_S)
    reads = [read for read in reads if read[0] >= reads[0][0] + WARM_UP_S]
    (start_s, before), (end_s, after) = reads[0], reads[-1]
    measured = 8 * (after - before) / (end_s - start_s) / 1e6
    expected = Link.model_validate(link).channel(0, "device").rate(direction, start_s, end_s) / 1e6
    row = Row("goodput", back_end, direction, name, "Mbit/s", expected, measured, 10)
    return [row, *cost] if expected > 2 else [row]


def model_transfer(back_end, direction, mbit):
    """As the server times an upload: from a header's arrival to the last byte's."""
    times = []
    with connect(back_end, {"rate": f"{mbit}Mbit"}) as connection, ThreadPoolExecutor(1) as pool:
        sender, receiver = connection.ends(direction)
        for _ in range(1 if mbit < 1 else 3 if mbit < 20 else 9):
            time.sleep(0.1)  # Any bucket has time to fill.
            pool.submit(sender.sendall, bytes(64 + MODEL_BYTES))
            left = 64 + MODEL_BYTES - len(receiver.recv(64))
            start = time.monotonic()
            while left:
                left -= len(receiver.recv(left))
            times.append(1000 * (time.monotonic() - start))
    expected, measured = MODEL_BYTES * 8 / mbit / 1000, statistics.median(times)
    return [Row("200 kB model", back_end, direction, f"{mbit}Mbit", "ms", expected, measured, 15)]


def echo_ms(back_end, link):
    times = []
    with connect(back_end, link) as connection:
        for _ in range(9):
            start = time.monotonic()
            for direction in DIRECTIONS:
                sender, receiver = connection.ends(direction)
                sender.sendall(b"x")
                receiver.recv(1)
            times.append(1000 * (time.monotonic() - start))
    return statistics.median(times)


def round_trip(milliseconds):
    added = echo_ms("relay", {"delay": f"{milliseconds / 2}ms"}) - echo_ms(None, {})
    return [Row("round trip", "relay", "both", f"{milliseconds}ms", "ms", milliseconds, added, 10)]


def replay(back_end, path):
    """Counted against the file's own lines, not against our reading of it."""
    direction = path.suffix[1:]
    with connect(back_end, {f"{direction}link": {"trace": str(path)}}) as connection:
        reads, cost = flood_with_cost(connection, back_end, direction, path.name, TRACE_S)
    stamps = [int(line) for line in path.read_text().split()]
    loops, rest = divmod(TRACE_S * 1000, stamps[-1])
    expected = 1500 * (loops * len(stamps) + sum(stamp <= rest for stamp in stamps))
    measured = max(total for time_s, total in reads if time_s <= TRACE_S)
    row = Row("trace", back_end, direction, path.name, "MB", expected / 1e6, measured / 1e6, 10)
    return [row, *cost]


def plan(traces):
    """Groups of cases. Those in a group are light enough to run side by side."""
    ways = [(back_end, direction) for back_end in BACK_ENDS for direction in DIRECTIONS]
    if traces:
        yield [partial(replay, back_end, path) for back_end in BACK_ENDS for path in traces]
    for mbit in RATES_MBIT:
        floods = [partial(goodput, *way, f"{mbit}Mbit", {"rate": f"{mbit}Mbit"}) for way in ways]
        models = [partial(model_transfer, *way, mbit) for way in ways]
        if mbit < 20:
            yield floods + models
        else:
            yield from (floods[:2], floods[2:]) if mbit > 20 else (floods,)
            yield from ([model] for model in models)
    for back_end in BACK_ENDS:
        yield [partial(goodput, back_end, way, "shannon", "shannon") for way in DIRECTIONS]
    far = {"rate": "100Mbit", "delay": "300ms"}
    yield [partial(goodput, "relay", way, "100Mbit at 600ms", far) for way in DIRECTIONS]
    yield [partial(round_trip, ROUND_TRIPS_MS[0])]
    yield [partial(round_trip, milliseconds) for milliseconds in ROUND_TRIPS_MS[1:]]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--traces", type=Path, help="a folder of *.up and *.down Mahimahi traces")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/results/shaper.csv")
    options = parser.parse_args()
    if reason := netns.obstacle():
        parser.error(reason)
    traces = []
    if options.traces:
        traces = [path for way in DIRECTIONS for path in options.traces.resolve().glob(f"*.{way}")]
        if not 1 <= len(traces) <= 4:
            parser.error(f"{options.traces} must hold one to four *.up or *.down files")
    else:
        print("No --traces given, so trace replay is not measured.")
    rows = []
    for group in plan(traces):
        with ThreadPoolExecutor(len(group)) as pool:
            for found in pool.map(lambda case: case(), group):
                for row in found:
                    print(*row.cells().values(), sep="\t", flush=True)
                rows += found
    rows.sort(key=lambda row: (row.measure, row.back_end, row.direction))
    with options.out.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0].cells(), lineterminator="\n")
        writer.writeheader()
        writer.writerows(row.cells() for row in rows)
    misses = sum(not row.ok for row in rows)
    print(f"{misses} of {len(rows)} figures missed their limit; all are in {options.out}")
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
