"""Faults that need real processes: kills, freezes, leaks, a second server and a full disk."""

import asyncio
import signal
import socket
import sys

import numpy as np
import psutil
import pytest

from fedflock_common.tensors.weights import decode
from fedflock_common.wire.channels import dial
from fedflock_common.wire.join_tokens import parse_join_token, read_join_token
from fedflock_common.wire.v1.fleet_pb2 import Holding
from tests.processes import free_port, wait_for
from tests.server.rpc import faults
from tests.server.rpc.harness import (
    MEDIUM,
    ScriptedWorker,
    outcomes,
    until,
    workflow,
    write_blood,
)
from tests.server.rpc.manual_device import Puppet

pytestmark = pytest.mark.slow

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it needs prlimit and /proc")


def test_a_second_server_on_the_same_port_or_folder_exits_and_names_the_cause(terminals):
    terminals.workflow(workflow())
    first = terminals.server()
    first.says("listening on")

    same_port = terminals.server(out="elsewhere")
    assert same_port.wait() == 2
    assert f"cannot listen on {terminals.address}: Address already in use" in same_port.output
    same_folder = terminals.server("--listen", "127.0.0.1:0")
    assert same_folder.wait() == 2
    assert "another fedflock is running in out" in same_folder.output

    assert (terminals.client("pi").wait(), first.wait()) == (0, 0)


def test_a_proxy_in_the_environment_is_not_used_for_loopback(terminals):
    terminals.workflow(workflow())
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        env = dict.fromkeys(["http_proxy", "https_proxy", "grpc_proxy"], url)
        env |= {"no_proxy": "", "no_grpc_proxy": ""}
        server, client = terminals.server(env=env), terminals.client("pi", env=env)
        assert (client.wait(), server.wait()) == (0, 0)
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def test_dialling_0_0_0_0_gets_a_plain_explanation(terminals):
    client = terminals.client("pi", "--server", f"0.0.0.0:{free_port()}")
    assert client.wait() == 2
    assert "0.0.0.0 is for a server to listen on, and cannot be dialled" in client.output


def test_a_client_that_starts_first_waits_and_joins(terminals):
    terminals.workflow(workflow(devices=2))
    before_the_invite = terminals.client("first")
    before_the_invite.says("waiting for the invite's file")
    server = terminals.server()
    server.says("first joined")
    server.kill()

    before_the_server = terminals.client("second")
    before_the_server.says(f"waiting for the server at {terminals.address}: nothing listens there")
    server = terminals.server()
    assert [each.wait() for each in (server, before_the_invite, before_the_server)] == [0, 0, 0]


def test_one_device_is_killed_one_frozen_then_all_die_and_return(terminals):
    terminals.workflow(workflow(devices=3, max_rounds=10_000, deadline_s=2, quorum=0.3))
    server = terminals.server()
    clients = {name: terminals.client(name, "--speed", 2000) for name in "abc"}

    def a_round_of(*names):
        known, wanted = len(terminals.rounds()), dict.fromkeys(names, "accepted")
        wait_for(lambda: wanted in map(outcomes, terminals.rounds()[known:]), server)

    a_round_of("a", "b", "c")
    clients["a"].kill()
    a_round_of("b", "c")
    clients["b"].signal(signal.SIGSTOP)
    a_round_of("c")
    frozen = [each for round in terminals.rounds() for each in round["devices"]]
    frozen = [each for each in frozen if each["id"] == "b"][-1]
    assert frozen["outcome"] in ("late", "lost")
    assert 2 <= frozen["finished_s"] - frozen["started_s"] + 1e-3 < 10  # its deadline, no longer

    for client in clients.values():
        client.kill()
    server.says("waiting for a device that has data for it")
    for name in clients:
        terminals.client(name)
    a_round_of("a", "b", "c")


def test_a_server_killed_in_mid_round_and_mid_commit_ends_with_the_same_model(terminals):
    terminals.workflow(workflow(devices=3, devices_per_round=2, max_rounds=6, deadline_s=60))

    def start_clients():
        return [terminals.client(f"pi-{n}", "--shard", n, "--speed", 2000 * n) for n in (1, 2, 3)]

    def model(out):
        return decode((terminals.folder / out / "models" / "task.safetensors").read_bytes())

    server, clients = terminals.server(out="calm"), start_clients()
    assert [each.wait() for each in (server, *clients)] == [0] * 4
    (terminals.folder / "invite").unlink()

    server, clients = terminals.server(before=faults.die_in_mid_round), start_clients()
    assert server.wait() == -signal.SIGKILL
    for fault in (faults.die_between_checkpoint_and_row, faults.die_between_row_and_summary):
        committed = terminals.rounds()
        assert terminals.server(before=fault).wait() == -signal.SIGKILL
        assert terminals.rounds()[: len(committed)] == committed
    server = terminals.server()
    server.says(f"which holds {faults.ROUND + 1} rounds")

    assert [each.wait() for each in (server, *clients)] == [0] * 4
    assert [round["round"] for round in terminals.rounds()] == [1, 2, 3, 4, 5, 6]
    assert list(map(outcomes, terminals.rounds())) == list(map(outcomes, terminals.rounds("calm")))
    np.testing.assert_equal(model("out"), model("calm"))


@linux_only
async def test_memory_descriptors_threads_and_disk_stay_flat(field, terminals):
    terminals.workflow(workflow(devices=2, max_rounds=1000, deadline_s=600))
    server = terminals.server()
    server.says("listening on")
    process, field.invite = psutil.Process(server.pid), read_join_token(field.folder / "invite")
    workers = [field.device(name, ScriptedWorker(free_rounds=0)).worker for name in "ab"]
    await until(lambda: all(worker.received for worker in workers))
    field.address = terminals.address
    secret = parse_join_token(terminals.run("invite", "out")).secret
    visitor = await Puppet.dial(field)
    await visitor.enrol(secret, "visitor")

    async def usage_after(rounds, visits):
        for worker in workers:
            worker.free_rounds += rounds
        await until(lambda: all(len(each.received) > each.free_rounds for each in workers))
        left = server.output.count("visitor left")
        for _ in range(visits):
            async with dial(field.invite, field.address) as channel:
                again = Puppet(channel)
                again.metadata = visitor.metadata
                await again.join(Holding())
        await until(lambda: server.output.count("visitor left") > left)
        await asyncio.sleep(0.5)
        files = [path for path in field.out.rglob("*") if path.is_file()]
        disk = sum(path.stat().st_size for path in files)
        held = (process.memory_info().rss, process.num_fds(), process.num_threads())
        return np.array([*held, len(files), disk])

    warm = await usage_after(rounds=30, visits=50)
    memory, descriptors, threads, files, disk = await usage_after(rounds=200, visits=500) - warm
    assert memory < 10e6  # one model kept in each round would be 14 MB
    assert descriptors <= 2 and threads <= 8 and files == 0  # pools grow a little, up to a limit
    assert disk < 5e6  # the rounds' records, and SQLite's log of at most 4 MB


@linux_only
@pytest.mark.parametrize("size", [{}, MEDIUM], ids=["checkpoint", "spool"])
async def test_a_full_disk_stops_the_server_with_a_clear_message(field, terminals, size):
    """A limit on the size of files stands in for the disk: it needs no root."""
    terminals.workflow(workflow(max_rounds=3, deadline_s=60, **size))
    data = ("--data", write_blood(field.folder / "data"))
    server = terminals.server(*data)
    device = field.device("pi", ScriptedWorker(free_rounds=1), join_file=field.folder / "invite")
    await until(terminals.rounds)
    psutil.Process(server.pid).rlimit(psutil.RLIMIT_FSIZE, (50_000, 50_000))
    device.worker.release()

    assert await asyncio.to_thread(server.wait) == 1
    assert "error: cannot write to out" in server.output
    assert "File too large. Every committed round is safe" in server.output
    (kept,) = terminals.rounds()

    assert await asyncio.to_thread(terminals.server(*data).wait) == 0
    assert terminals.rounds()[0] == kept
    assert [outcomes(round) for round in terminals.rounds()] == [{"pi": "accepted"}] * 3


@linux_only
def test_a_full_disk_refuses_an_invite_and_stops_an_enrolment_with_a_clear_message(terminals):
    terminals.workflow(workflow())
    server = terminals.server()
    server.says("listening on")
    psutil.Process(server.pid).rlimit(psutil.RLIMIT_FSIZE, (2000, 2000))

    assert "refused: cannot write the fleet's keys" in terminals.run("invite", "out", status=1)
    client = terminals.client("pi")
    assert server.wait() == 1 and "error: cannot write the fleet's keys" in server.output
    assert (terminals.server().wait(), client.wait()) == (0, 0)
