"""`server`, `invite`, `client`, `devices` and `health`, as typed in separate terminals."""

import signal

import pytest

from tests.processes import wait_for
from tests.server.rpc.harness import outcomes, workflow

pytestmark = pytest.mark.slow


def test_a_server_and_three_clients_by_hand_finish_a_fedcsga_task(terminals):
    task = {"selector": "fedcsga", "devices_per_round": 2, "target_accuracy": 0.9}
    terminals.workflow(workflow(3, **task, max_rounds=100))
    server = terminals.start("server", "workflow.yaml", "--listen", terminals.address)
    invite = terminals.run("invite").strip()
    clients = [terminals.start("client", "--join", invite, "--threads", 1) for _ in range(3)]

    assert [each.wait() for each in (server, *clients)] == [0] * 4
    assert terminals.summary("runs/workflow")["tasks"]["task"]["test_accuracy"] > 0.85
    assert len({id for round in terminals.rounds("runs/workflow") for id in outcomes(round)}) == 3
    assert all("the run is over: completed" in client.output for client in clients)


def test_an_operator_lists_and_revokes_devices_and_a_restart_forgets_nothing(terminals):
    terminals.workflow(workflow(devices=3))
    server = terminals.server()
    stolen, kept = terminals.client("stolen"), terminals.client("kept")
    server.says("(2 devices connected)")
    assert "serving" in terminals.run("health", "--join-file", "invite")

    def states():
        return dict(line.split()[:2] for line in terminals.run("devices", "out").splitlines()[1:])

    assert states() == {"stolen": "connected", "kept": "connected"}
    assert "did you mean" in terminals.run("devices", "out", "--revoke", "stolne", status=2)
    terminals.run("devices", "out", "--revoke", "stolen")
    assert stolen.wait() == 1 and "error: the server refused this device" in stolen.output

    kept.signal(signal.SIGTERM)
    server.signal(signal.SIGTERM)
    assert (kept.wait(), server.wait()) == (0, 130)
    assert "nothing listens there" in terminals.run("health", "--join-file", "invite", status=1)

    server = terminals.server()
    server.says("listening on")
    assert states() == {"stolen": "revoked", "kept": "away"}
    terminals.start("client", "--state", "state-kept")  # it needs no invite any more
    wait_for(lambda: states()["kept"] == "connected")


def test_with_keys_a_device_that_enrolled_once_serves_the_next_run(terminals):
    terminals.workflow(workflow())
    server = terminals.server("--keys", "keys", out="first")
    assert (terminals.client("pi").wait(), server.wait()) == (0, 0)

    server = terminals.server("--keys", "keys", out="second")
    terminals.run("client", "--state", "state-pi")
    assert server.wait() == 0
    assert outcomes(terminals.rounds("second")[0]) == {"pi": "accepted"}


def test_a_server_without_tls_warns_and_a_client_must_agree(terminals):
    terminals.workflow(workflow())
    server = terminals.server("--insecure")
    server.says("warning: TLS is off")
    assert terminals.client("pi").wait() == 2
    assert (terminals.client("pi", "--insecure").wait(), server.wait()) == (0, 0)
