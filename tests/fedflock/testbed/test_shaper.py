import pytest
from pytest import approx

from fedflock.testbed import tc
from fedflock.testbed.shaper import Shaper, next_step
from fedflock_common.errors import FedflockError
from fedflock_common.links import Link
from tests import netns


def test_steps_end_at_the_edges_of_an_outage():
    link = Link.model_validate({"rate": "2M", "outages": {"at": "1s", "duration": "30ms"}})
    channel = link.channel(0, "device")
    assert next_step(channel, "up", 0.5) == approx((2e6, 0.6))
    assert next_step(channel, "up", 0.95) == approx((2e6, 1.0))
    assert next_step(channel, "up", 1.0) == approx((0, 1.03))


def test_a_kernel_without_ifb_still_shapes_the_uplink_and_says_so(monkeypatch):
    netns.require_namespaces()
    run = tc.run
    monkeypatch.setattr(tc, "run", lambda line: run(line.replace("type ifb", "type absent")))

    def shape():
        with Shaper("eth0", Link.model_validate("2Mbit").channel(0, "device")) as shaper:
            return shaper.warnings, run("tc qdisc show dev eth0")

    with netns.network() as (_, device):
        [warning], rules = device.call(shape)
        assert "downlink is NOT shaped" in warning
        assert "htb" in rules and "ingress" not in rules
        assert "htb" not in device.run("tc qdisc show")


def test_missing_iproute2_is_named(monkeypatch):
    monkeypatch.setattr(tc.shutil, "which", lambda *_, **__: None)
    with pytest.raises(FedflockError, match="install iproute2"):
        tc.run("tc qdisc show")


def test_a_failed_batch_is_reported():
    netns.require_namespaces()
    with netns.namespace() as host:
        batch = host.call(tc.BatchProcess)
        with pytest.raises(FedflockError, match='Cannot find device "absent"'):
            batch.send(["tc qdisc del dev absent root"])
            while True:
                batch.send([])
        batch.close()
