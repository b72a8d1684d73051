"""One round: the report window, deadlines, the quorum, and what devices claim."""

import math
from dataclasses import replace

import pytest
from pytest import approx

from fedflock_common.wire.orders import Report
from fedflock_server.state import events
from fedflock_server.state.commands import Aggregate, Cancel, Send
from tests.server.coordinator.world import World, workflow

ROUND_S = 1.02
PROBING = {"selector": "powd", "devices_per_round": 2}


def fleet(devices=4, **task):
    return World(workflow({"a": task}, devices=devices))


def test_a_round_closes_with_its_last_update_and_weighs_by_samples():
    world = fleet(2, max_rounds=1)
    world.devices["d1"].samples = 300
    world.start().run()
    (aggregate,) = world.issued(Aggregate)
    assert [(c.device, c.weight) for c in aggregate.contributions] == [("d0", 100), ("d1", 300)]
    assert world.summary.completion_s == approx(3.02)


def test_probes_that_all_come_in_end_the_window_early():
    world = fleet(**PROBING, report_window_s=5).start().run()
    first = world.rounds()[0]
    assert first.probed == 4
    assert [device.started_s for device in first.devices] == approx([0.12, 0.12])


@pytest.mark.parametrize(("window_s", "closes_s"), [(5, 5), (None, 3)])
def test_a_device_that_misses_the_window_sits_the_round_out(window_s, closes_s):
    world = fleet(**PROBING, report_window_s=window_s)
    world.devices["d0"].loss, world.devices["d0"].link_s = 9.0, 4.0  # it would be chosen first
    first = world.start().run().rounds()[0]
    assert "d0" not in world.outcomes(1)
    assert first.devices[0].started_s == closes_s


def test_a_device_known_to_be_too_slow_for_the_window_is_not_waited_for():
    world = fleet(**PROBING, max_rounds=12)
    world.devices["d0"].link_s = 3.0
    world.start().run()
    asked_again_s = world.orders("d0", "probe")[1]
    (record,) = (r for r in world.rounds() if r.started_s == approx(asked_again_s))
    assert record.devices[0].started_s - record.started_s == approx(0.12)


def test_a_window_that_nobody_makes_is_stretched():
    world = fleet(**PROBING, report_window_s=0.01).start().run()
    assert world.summary.status == "completed"


def test_deadlines_follow_each_devices_measurements():
    world = fleet()
    world.devices["d1"].sample_s = 0.08  # it claims 0.01
    world.start().run(until=lambda: world.rounds())
    world.freeze("d0")
    world.freeze("d1")
    world.run(until=lambda: len(world.issued(Cancel)) == 2)
    waited = {
        c.device: at - world.rounds()[0].finished_s for at, c in world.log if type(c) is Cancel
    }
    assert waited == approx({"d0": 10, "d1": 3 * 8.02})


@pytest.mark.parametrize("death", ["kill", "freeze"])
def test_a_dead_device_costs_one_deadline(death):
    world = fleet(max_rounds=4, deadline_s=7).start()
    getattr(world, death)("d2")
    world.run()
    assert world.outcomes(1) == {"d0": "accepted", "d1": "accepted", "d2": "lost", "d3": "accepted"}
    assert world.summary.completion_s == approx(7 + 3 * ROUND_S)
    assert len(world.orders("d2")) == 1


def test_with_a_quorum_a_slow_device_is_late_and_then_gets_longer():
    world = fleet(max_rounds=3)
    world.devices["d0"].sample_s = 0.2
    world.start().run()
    assert world.outcomes(1)["d0"] == "late"
    assert world.rounds()[0].finished_s == 10
    assert world.outcomes(3)["d0"] == "accepted"


def test_short_of_a_quorum_a_slow_device_is_waited_for():
    world = fleet(quorum=1, max_rounds=1)
    world.devices["d0"].sample_s = 0.5
    world.start().run()
    assert set(world.outcomes(1).values()) == {"accepted"}
    assert world.summary.completion_s == approx(50.02)


def test_a_hopeless_deadline_is_named():
    world = fleet(1, deadline_s=3)
    world.devices["d0"].sample_s = 1
    world.start().run(until=31)
    assert (
        "a: round 1 starts again: only 0 of 1 updates came in; raise deadline_s" in world.notices()
    )


def test_a_round_without_a_quorum_starts_again_and_its_updates_are_dropped():
    world = fleet(max_rounds=1).start()
    dropped = world.devices["d0"].order.id
    for id in ("d1", "d2", "d3"):
        world.kill(id)
    world.run()
    assert "a: round 1 starts again: only 1 of 4 updates came in" in world.notices()
    assert Cancel("d0", dropped) in world.issued(Cancel)
    assert world.outcomes(1) == {"d0": "accepted"}


def test_a_device_that_reconnects_keeps_its_order_and_one_that_restarts_gets_it_again():
    world = fleet(max_rounds=1).start().run(until=0.5)
    world.cut("d0")
    world.kill("d1")
    world.join("d0")
    world.join("d1")
    world.run()
    assert (world.orders("d0"), world.orders("d1")) == ([0], [0, 0.5])
    assert set(world.outcomes(1).values()) == {"accepted"}


def test_an_update_counts_once_when_the_reply_to_it_is_lost():
    world = fleet(2, max_rounds=1)
    world.confirms = lambda id: False
    world.devices["d1"].sample_s = 0.05
    world.start().run(until=2)
    world.cut("d0")
    world.join("d0")  # it still names the order, and reports again
    world.run()
    assert world.issued(Cancel) == []
    assert world.outcomes(1) == {"d0": "accepted", "d1": "accepted"}


def test_a_report_of_another_devices_order_is_ignored():
    world = fleet(2).start()
    stolen = Report(order=world.devices["d1"].order.id, status="failed", reason="forged")
    world.tell(events.Reported("d0", stolen))
    assert world.run().outcomes(1) == {"d0": "accepted", "d1": "accepted"}


def test_an_update_that_crosses_its_cancellation_is_dropped():
    world = fleet(deadline_s=3).start()
    order = world.devices["d0"].order.id
    world.freeze("d0")
    world.run(until=3.5)
    world.tell(events.Reported("d0", Report(order=order, status="done")))
    assert world.issued(Cancel) == [Cancel("d0", order)] * 2


def test_a_sample_claim_is_bounded():
    world = fleet(2, max_samples=500, max_rounds=1)
    world.devices["d0"].samples = 10**12
    (aggregate,) = world.start().run().issued(Aggregate)
    assert [part.weight for part in aggregate.contributions] == [500, 100]


@pytest.mark.parametrize(
    ("claim", "kept"), [(1e30, 100), (math.inf, 100), (-3, 0), (math.nan, None), (2.5, 2.5)]
)
def test_a_loss_claim_is_bounded(claim, kept):
    world = fleet(1, selector="oort")
    world.devices["d0"].loss = claim
    assert world.start().run().rounds()[0].devices[0].loss == kept
    history = world.coordinator.state.tasks["a"].history["d0"]
    assert (history.loss, history.rms_loss, history.loss_before) == (kept,) * 3


def test_probes_without_a_loss_fail_rather_than_repeat_for_ever():
    world = fleet(**PROBING)
    for device in world.devices.values():
        device.loss = math.nan
    assert world.start().run().summary.status == "failed"
    assert world.notices()[-1] == "a: failed on every device: its loss is not a number"


def test_a_round_whose_model_overflows_is_not_committed():
    world = fleet(max_rounds=1)
    world.overflowing = True
    world.start().run(until=1.5)
    assert world.rounds() == []
    assert "set clip_norm" in world.notices()[-1]
    world.overflowing = False
    assert [record.round for record in world.run().rounds()] == [1]


@pytest.mark.parametrize("selector", ["fedcsga", "fedmix", "oort"])
def test_a_slowed_device_is_measured_as_slow_and_chosen_less(selector):
    def turns(sample_s):
        world = fleet(8, selector=selector, devices_per_round=3, max_rounds=24)
        world.devices["d3"].sample_s, world.devices["d3"].loss = sample_s, 1.05
        world.start().run()
        shard_summary = world.coordinator.state.devices["d3"].shards["a"]
        assert shard_summary.seconds_per_sample == approx((sample_s,))
        return len(world.orders("d3"))

    assert turns(0.09) < turns(0.01) * 0.6


def test_a_shunned_devices_link_is_checked_and_seen_to_recover():
    world = fleet(8, selector="fedcs", devices_per_round=8, max_rounds=30)
    slow = world.devices["d0"]
    world.start().run(until=lambda: world.rounds())
    slow.link_s = 2.0
    world.run(until=lambda: len(world.rounds()) == 4)
    slow.link_s = 0.001
    world.run()
    assert "d0" not in world.outcomes(5)
    assert len(world.orders("d0", "check link")) == 1
    assert "d0" in world.outcomes(30)


def test_orders_depend_on_the_seed_and_the_round_but_not_on_restarts():
    def orders(world):
        return {(s.device, replace(s.order, id=0)) for s in world.issued(Send)}

    settings = {"selector": "fedcsga", "devices_per_round": 2, "max_rounds": 6}
    whole, broken = fleet(6, **settings).start().run(), fleet(6, **settings).start().run(until=3.5)
    assert orders(broken.restart().start().run()) == orders(whole)
    assert [record.round for record in broken.rounds()] == [1, 2, 3, 4, 5, 6]
