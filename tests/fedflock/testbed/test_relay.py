import random
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest

from fedflock.testbed.relay import Relay
from fedflock_common.errors import InputError
from fedflock_common.links import Link

TIMEOUT_S = 20


def channel(spec):
    return Link.model_validate(spec).channel(0, "device")


class Bench:
    """A listening target, and relays to it."""

    def __init__(self, stack):
        self.keep = stack.enter_context
        self.listener = self.keep(socket.create_server(("127.0.0.1", 0)))
        self.listener.settimeout(TIMEOUT_S)
        self.target = f"127.0.0.1:{self.listener.getsockname()[1]}"

    def relay(self, spec, **options):
        return self.keep(Relay(self.target, channel(spec), **options))

    def dial(self, relay):
        host, port = relay.address.split(":")
        return self.keep(socket.create_connection((host, int(port)), TIMEOUT_S))

    def accept(self):
        server = self.keep(self.listener.accept()[0])
        server.settimeout(TIMEOUT_S)
        return server

    def pair(self, relay):
        return self.dial(relay), self.accept()


@pytest.fixture
def bench():
    with ExitStack() as stack:
        yield Bench(stack)


def read(sock, size=-1):
    with sock.makefile("rb") as stream:
        return stream.read(size)


def transfer(sender, receiver, data):
    """The seconds it takes for `data` to arrive, which it must do intact."""
    start = time.monotonic()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(sender.sendall, data)
        assert read(receiver, len(data)) == data
    return time.monotonic() - start


def assert_silent(sock, seconds=0.2):
    sock.settimeout(seconds)
    with pytest.raises(TimeoutError):
        sock.recv(1)
    sock.settimeout(TIMEOUT_S)


def fill(sock, most):
    """How much `sock` takes before it blocks."""
    sock.settimeout(0.3)
    taken = 0
    with suppress(TimeoutError):
        while taken < most:
            taken += sock.send(bytes(65536))
    return taken


def test_each_direction_has_its_own_rate_and_is_counted(bench):
    relay = bench.relay({"uplink": "2Mbit", "downlink": "8Mbit"})
    client, server = bench.pair(relay)
    assert transfer(client, server, bytes(50_000)) >= 0.2
    assert transfer(server, client, bytes(300_000)) >= 0.3
    assert (relay.bytes_up, relay.bytes_down, relay.connections) == (50_000, 300_000, 1)


def test_connections_share_the_rate(bench):
    relay = bench.relay("4Mbit")
    pairs = [bench.pair(relay) for _ in range(4)]
    start = time.monotonic()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda pair: transfer(*pair, bytes(50_000)), pairs))
    assert time.monotonic() - start >= 0.4


def test_no_byte_arrives_ahead_of_the_rate_after_a_pause(bench):
    client, server = bench.pair(bench.relay("2Mbit"))
    time.sleep(0.2)
    start, received = time.monotonic(), 0
    client.sendall(bytes(50_000))
    while received < 50_000:
        received += len(server.recv(65536))
        assert received <= (time.monotonic() - start) * 250_000


def test_delay_applies_each_way(bench):
    client, server = bench.pair(bench.relay({"delay": "60ms"}))
    assert transfer(server, client, b"ping") >= 0.06
    assert transfer(client, server, b"pong") >= 0.06


def test_order_is_kept_under_jitter(bench):
    client, server = bench.pair(bench.relay({"rate": "20Mbit", "delay": "9ms", "jitter": "9ms"}))
    transfer(client, server, random.Random(0).randbytes(1_000_000))


def test_a_link_buffers_its_whole_bandwidth_delay_product(bench):
    # 100 Mbit/s for 300 ms is 3.75 MB; a smaller window would cap the rate. Here none of it
    # can have arrived yet, since the delay is far longer than the test.
    relay = bench.relay({})
    client, server = bench.pair(relay)
    transfer(client, server, b"open")
    relay.set_channel(channel({"rate": "100Mbit", "delay": "10s"}))
    client.sendall(bytes(10_000_000))
    assert relay.bytes_up == 4


def test_a_slow_link_pushes_back(bench):
    client, _ = bench.pair(bench.relay("10kbit"))
    assert fill(client, 50_000_000) < 1_000_000


def test_a_slow_reader_pushes_back_and_loses_nothing(bench):
    client, server = bench.pair(bench.relay({}))
    taken = fill(client, 200_000_000)
    assert taken < 50_000_000
    client.shutdown(socket.SHUT_WR)
    assert len(read(server)) == taken


def test_half_close_lets_the_answer_through(bench):
    client, server = bench.pair(bench.relay({"rate": "8Mbit", "delay": "5ms"}))
    client.sendall(b"question")
    client.shutdown(socket.SHUT_WR)
    assert read(server) == b"question"
    server.sendall(bytes(30_000))
    server.close()
    assert read(client) == bytes(30_000)


def test_an_outage_holds_bytes_until_it_ends(bench):
    start = time.monotonic()
    client, server = bench.pair(bench.relay({"outages": {"at": 0, "duration": "400ms"}}))
    assert time.monotonic() - start >= 0.4
    transfer(client, server, b"after")


def test_a_new_channel_takes_over_what_is_queued(bench):
    relay = bench.relay({})
    client, server = bench.pair(relay)
    relay.set_channel(channel({"outages": {"at": 0, "duration": "1h"}}))
    client.sendall(b"waiting")
    assert_silent(server)
    relay.set_channel(channel("wifi"))
    assert read(server, 7) == b"waiting"


def test_a_black_hole_passes_no_bytes_closes_or_new_connections(bench):
    relay = bench.relay({})
    client, server = bench.pair(relay)
    relay.black_hole(True)
    client.sendall(b"held")
    client.close()
    late = bench.dial(relay)
    assert_silent(server)
    bench.listener.settimeout(0.05)
    with pytest.raises(TimeoutError):
        bench.accept()
    bench.listener.settimeout(TIMEOUT_S)
    relay.black_hole(False)
    assert read(server) == b"held"
    transfer(late, bench.accept(), b"late")


def test_cut_resets_both_ends_and_the_relay_lives_on(bench):
    relay = bench.relay({})
    client, server = bench.pair(relay)
    transfer(client, server, b"open")
    relay.cut()
    for sock in (client, server):
        with pytest.raises(ConnectionResetError):
            sock.recv(1)
    transfer(*bench.pair(relay), b"again")
    assert relay.connections == 2


def test_a_reset_crosses_the_link(bench):
    client, server = bench.pair(bench.relay({}))
    server.sendall(b"unread")
    client.recv(1)
    client.close()  # With bytes unread, this resets.
    with pytest.raises(ConnectionResetError):
        server.recv(1)


@pytest.mark.slow
def test_an_idle_connection_silently_stops_passing_data(bench):
    relay = bench.relay({}, idle_timeout_s=1)
    client, server = bench.pair(relay)
    transfer(client, server, b"fresh")
    time.sleep(1.1)
    client.sendall(b"lost")
    assert_silent(client)
    client.close()
    assert_silent(server)
    transfer(*bench.pair(relay), b"new")


def test_a_target_that_is_down_closes_the_connection(bench):
    bound = bench.keep(socket.socket())
    bound.bind(("127.0.0.1", 0))
    relay = bench.keep(Relay(f"127.0.0.1:{bound.getsockname()[1]}", channel({})))
    assert bench.dial(relay).recv(1) == b""


def test_close_ends_connections_and_may_be_repeated(bench):
    relay = bench.relay({})
    client, _ = bench.pair(relay)
    relay.close()
    relay.close()
    with pytest.raises(ConnectionResetError):
        client.recv(1)


def test_fifty_relays_share_a_thread(bench):
    before = threading.active_count()
    relays = [bench.relay("wifi") for _ in range(50)]
    assert threading.active_count() <= before + 1
    for relay in relays:
        transfer(*bench.pair(relay), b"hello")


@pytest.mark.parametrize("address", ["localhost", ":80", "localhost:http", "localhost:70000"])
def test_a_bad_address_is_refused(address):
    with pytest.raises(InputError, match="HOST:PORT"):
        Relay(address, channel({}))


def test_a_busy_port_is_named(bench):
    with pytest.raises(InputError, match=f"cannot listen on {bench.target}"):
        bench.relay({}, listen=bench.target)
