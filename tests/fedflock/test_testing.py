"""The fixtures that users get, and the measurements on emulated links that they make easy."""

import socket
import subprocess
import sys
import time
from collections import Counter
from statistics import median

import psutil
import pytest

from fedflock import FedflockError, InputError
from tests.netns import upload_errors

pytestmark = pytest.mark.slow

pytest_plugins = ["fedflock.testing"]

WORKFLOW = """
fleet: {devices: 4, samples_per_second: [2000, 250, 250, 250]}
tasks:
  task: {dataset: iris, model: mlp, devices_per_round: 2, max_rounds: 10000}
"""


@pytest.fixture
def workflow(tmp_path):
    (path := tmp_path / "workflow.yaml").write_text(WORKFLOW)
    return path


def test_loading_the_plugin_imports_nothing_slow():
    program = "import sys, fedflock.testing; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "numpy", "grpc", "pydantic"} & set(loaded)


def test_the_relay_delays_any_tcp_service(fedflock_relay):
    with socket.create_server(("127.0.0.1", 0)) as service:
        relay = fedflock_relay(f"127.0.0.1:{service.getsockname()[1]}", {"delay": "100ms"})
        host, port = relay.address.split(":")
        with socket.create_connection((host, int(port))) as near, service.accept()[0] as far:
            started = time.monotonic()
            near.sendall(b"x")
            assert far.recv(1) == b"x" and time.monotonic() - started >= 0.1


def test_measured_upload_times_agree_with_the_shaped_rates(fedflock_fleet, workflow):
    rates = {"device-1": 200e3, "device-2": 400e3}
    links = [{"uplink": f"{rate:g}bit", "delay": "30ms"} for rate in rates.values()]
    changes = {"fleet.devices": 2, "fleet.links": links, "tasks.task.selector": "random"}
    before = set(psutil.Process().children(recursive=True))
    fleet = fedflock_fleet(workflow, {**changes, "tasks.task.max_rounds": 3})

    with pytest.raises(TimeoutError, match="0 rounds are done"):
        fleet.finish(timeout_s=0)
    with pytest.raises(InputError, match="did you mean"):
        fleet.set_link("device1", "lte")
    assert fleet.finish()["status"] == "completed"
    with pytest.raises(FedflockError, match="ended before round 4"):
        fleet.wait_for_round("task", 4)
    fleet.stop()

    assert set(psutil.Process().children(recursive=True)) <= before
    for device, rate in rates.items():
        errors = upload_errors(fleet.rounds(), device, rate)
        assert len(errors) == 3 and median(errors) < 0.15


@pytest.mark.parametrize(
    "selector", ["fedmix", {"name": "fedcsga", "link_aware": True}], ids=["fedmix", "fedcsga"]
)
def test_a_collapsed_link_is_chosen_less_and_returned_to(fedflock_fleet, workflow, selector):
    """One device is much the fastest, so a selector that is blind to links would keep it."""
    fleet = fedflock_fleet(workflow, {"tasks.task.selector": selector})

    def turns(rounds):
        """In that many rounds, from the next one that is planned."""
        first = len(fleet.rounds()) + 1
        fleet.wait_for_round("task", first + rounds)
        lines = fleet.rounds()[first : first + rounds]
        return Counter(device["id"] for line in lines for device in line["devices"])

    ((favourite, before),) = turns(20).most_common(1)
    fleet.set_link(favourite, "150kbit")
    during = turns(20)[favourite]
    fleet.set_link(favourite, "10Gbit")
    returned = any(turns(10)[favourite] >= 3 for _ in range(10))

    assert during <= before / 3
    assert returned
