"""All that a program could use in a release is still there."""

import shutil
import socket
from contextlib import closing

import numpy as np
import pytest
import torch
import yaml

import fedflock
from tests.compatibility import fleets, served, surface
from tests.compatibility.releases import HERE
from tests.processes import Terminals

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def served_today(tmp_path_factory):
    with closing(Terminals(tmp_path_factory.mktemp("served"))) as terminals:
        return served.describe(terminals)


@pytest.fixture
def write_workflow(tmp_path):
    def write(devices, **keys):
        shutil.copy(HERE / "users_code.py", tmp_path)
        fleets.write_table(tmp_path / "fleet.csv", 90, seed=1)
        fleets.write_table(tmp_path / "validation.csv", 30, seed=2)
        dataset = fleets.classes(path="fleet.csv", validation="validation.csv")
        task = {"dataset": dataset, "model": "mlp", "max_rounds": 2, **fleets.PATIENT, **keys}
        path = tmp_path / "workflow.yaml"
        path.write_text(yaml.safe_dump({"fleet": {"devices": devices}, "tasks": {"faults": task}}))
        return path

    threads = torch.get_num_threads()
    fleets.one_thread()
    yield write
    torch.set_num_threads(threads)


@pytest.mark.parametrize("area", surface.AREAS)
def test_the_code_keeps_the_releases_surface(release, area):
    released = release.read("surface.json")[area]

    assert released
    assert surface.broken_promises(released, surface.AREAS[area]()) == []


@pytest.mark.parametrize("area", served.AREAS)
def test_a_server_shows_all_that_the_releases_did(release, served_today, area):
    released = release.read("surface.json")[area]

    assert released
    assert surface.broken_promises(released, served_today[area]) == []


def test_a_loss_or_a_new_demand_breaks_a_promise_and_an_addition_does_not():
    released = {"run": ["takes seed=", "needs out"], "join": []}

    assert surface.broken_promises(released, {"run": ["needs out", "needs data"]}) == [
        "join is gone",
        "run lost: takes seed=",
        "run now needs data",
    ]
    wider = {"run": ["takes seed=", "takes data="], "join": [], "serve": ["needs out"]}
    assert surface.broken_promises(released, wider) == []


@pytest.mark.parametrize("overlap", [False, True])
def test_a_users_selector_runs_and_remembers_across_a_restart(write_workflow, tmp_path, overlap):
    selector = {"name": "users_code.py:Watchful", "work": 20, "overlap": overlap}
    workflow = write_workflow(3, selector=selector, devices_per_round=2, training={"batch_size": 8})

    fedflock.simulate(workflow, tmp_path / "out")
    result = fedflock.simulate(workflow, tmp_path / "out", set={"tasks.faults.max_rounds": 4})

    assert (result.folder, result.summary.status) == (tmp_path / "out", "completed")
    assert result.summary.tasks["faults"].rounds == 4
    rounds = result.rounds()
    assert [each.notes["remembered"] for each in rounds] == [0, 1, 2, 3]
    last, notes = rounds[-1], rounds[-1].notes
    assert (last.probed, notes["seats"], notes["classes of device-1"]) == (3, 2, 3)
    reasons = {each.id: each.reason for each in last.devices}
    assert reasons == {"device-1": "seat 0", "device-2": "seat 1"}
    assert (notes["samples of device-1"], notes["samples of device-2"]) == (20, 21)
    assert notes["probe loss of device-1"] > 0
    assert min(notes["move of device-1"], notes["loss of device-1"]) > 0
    # Where rounds overlap, `learn` comes before `appraise` has answered.
    assert ("move of device-1" in rounds[1].notes) != overlap


def test_a_users_own_test_can_build_a_round():
    measured = {"samples": 100, "seconds_per_sample": 0.01, "epochs": 2, "transfer_s": 0.5}
    history = {"measurements": 1, "times_chosen": 2, "last_round": 3}
    losses = {"loss": 0.4, "rms_loss": 0.5, "loss_before": 0.6, "probe_loss": 0.7}
    keys = {"id": "a", "cluster": 1, "labels": (60, 40), **measured, **history, **losses}
    candidate = fedflock.Candidate(**keys)
    plan = {
        "number": 4,
        "seats": 2,
        "members": [candidate],
        "outsiders": [fedflock.Candidate(id="b", samples=1, seconds_per_sample=1)],
        "accuracies": [0.5],
        "durations_s": [1.5],
        "target_accuracy": 0.9,
        "rng": np.random.default_rng(0),
    }
    round = fedflock.Round(**plan)

    assert {key: getattr(candidate, key) for key in keys} == keys
    assert {key: getattr(round, key) for key in plan} == plan
    assert candidate.latency_s == pytest.approx(2.5)


def test_the_fleet_fixture_has_its_documented_members(write_workflow, fedflock_fleet, tmp_path):
    workflow = write_workflow(3, selector="random")

    fleet = fedflock_fleet(workflow, overrides={"fleet.devices": 1}, data=tmp_path)
    fleet.set_link(device="device-1", link="wifi")

    assert list(fleet.devices) == ["device-1"]
    assert fleet.wait_for_round(task="faults", number=1, timeout_s=90)["round"] == 1
    assert fleet.finish(timeout_s=90)["status"] == fleet.summary()["status"] == "completed"
    assert len(fleet.rounds()) == len(fleet.rounds(task="faults")) == 2
    assert fleet.relay(device="device-1").bytes_up > 0
    assert fedflock.load_model(fleet.out, "faults").classes == ("broken", "ok", "worn")
    fleet.stop()


def test_the_relay_fixture_has_its_documented_members(fedflock_relay):
    with socket.create_server(("127.0.0.1", 0)) as service:
        target = f"127.0.0.1:{service.getsockname()[1]}"
        relay = fedflock_relay(target=target, link="10Mbit", idle_timeout_s=None)
        host, port = relay.address.split(":")
        with socket.create_connection((host, port)) as near, service.accept()[0] as far:
            near.sendall(b"?")
            assert far.recv(1) == b"?"
            far.sendall(b"!")
            assert near.recv(1) == b"!"
            relay.black_hole(True)
            relay.black_hole(False)
            assert (relay.connections, relay.bytes_up, relay.bytes_down) == (1, 1, 1)
            relay.cut()
            with pytest.raises(ConnectionResetError):
                near.recv(1)
