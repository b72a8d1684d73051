"""Measures shaped links between two namespaces, and prints the figures. The kernel needs netem."""

import json
import socket
import statistics
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from itertools import pairwise

from fedflock.testbed.shaper import Shaper
from fedflock_common.links import Link
from tests import netns


@contextmanager
def connection(link):
    """Yield the device, and its end and the server's end of a TCP connection over `link`."""
    with ExitStack() as stack:
        server, device = stack.enter_context(netns.network())
        shaper = device.call(Shaper, "eth0", Link.model_validate(link).channel(0, "device"))
        device.call(shaper.__enter__)
        stack.callback(device.call, shaper.__exit__)
        assert not shaper.warnings, shaper.warnings
        stop = threading.Event()
        follower = threading.Thread(target=device.call, args=(shaper.follow, stop.is_set))
        follower.start()
        stack.callback(follower.join)
        stack.callback(stop.set)
        target = (server.address, 7000)
        listener = stack.enter_context(server.call(socket.create_server, target))
        near = stack.enter_context(device.call(socket.create_connection, target, 30))
        far = stack.enter_context(listener.accept()[0])
        far.settimeout(30)
        yield device, near, far


def round_trip_ms(near, far):
    times = []
    for _ in range(9):
        start = time.monotonic()
        for sender, receiver in ((near, far), (far, near)):
            sender.sendall(b"x")
            receiver.recv(1)
        times.append(1000 * (time.monotonic() - start))
    return statistics.median(times)


def flood(sender, receiver, seconds):
    """Send as fast as possible. Return the time and the size of each read."""

    def send():
        with suppress(OSError):
            while True:
                sender.sendall(bytes(1 << 16))

    thread = threading.Thread(target=send)
    thread.start()
    start, reads = time.monotonic(), []
    while time.monotonic() < start + seconds:
        size = len(receiver.recv(1 << 22))
        reads.append((time.monotonic() - start, size))
    sender.shutdown(socket.SHUT_WR)
    thread.join()
    return reads


def mbit(reads, since_s):
    reads = [read for read in reads if read[0] >= since_s]
    return 8e-6 * sum(size for _, size in reads[1:]) / (reads[-1][0] - reads[0][0])


def figures():
    for preset in ("lte", "3g", "satellite"):
        with connection(preset) as (_, near, far):
            yield f"{preset} round trip", round_trip_ms(near, far)
    with connection("satellite") as (device, near, far):
        yield "satellite down", mbit(flood(far, near, 25), since_s=10)
        rules = json.loads(device.run("tc -s -json qdisc show dev eth0"))
        yield "satellite ACKs dropped", max(rule["drops"] for rule in rules)
    with connection("satellite") as (_, near, far):
        yield "satellite up", mbit(flood(near, far, 25), since_s=10)
    with connection({"preset": "satellite", "delay": "0ms"}) as (_, near, far):
        yield "undelayed down", mbit(flood(far, near, 8), since_s=2)
    with connection({"preset": "satellite", "delay": "0ms"}) as (_, near, far):
        yield "undelayed up", mbit(flood(near, far, 8), since_s=2)
    change, outage = {"at": "12s", "rate": "1Mbit"}, {"at": "8s", "duration": "1s"}
    link = {"rate": "4Mbit", "delay": "30ms", "changes": change, "outages": outage}
    with connection(link) as (_, near, far):
        reads = flood(near, far, 26)
        times = [0.0, *(time_s for time_s, _ in reads)]
        yield "outage", max(later - time_s for time_s, later in pairwise(times))
        yield "changed rate", mbit(reads, since_s=16)


if __name__ == "__main__":
    print("figures:", json.dumps(dict(figures())), flush=True)
