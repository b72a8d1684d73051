"""Evaluation by the devices, and devices that decline."""

import pytest

from fedflock_common.models.score import Score
from tests.server.coordinator.world import World, workflow


def polled(tasks=None, **keys):
    world = World(workflow(tasks or {"a": {"max_rounds": 1}}, **keys))
    world.polling = True
    return world


def test_scores_are_pooled_by_sample_and_by_class():
    world = polled(devices=2)
    world.devices["d0"].score = Score(10, 5.0, (10, 0), (9, 0))
    world.devices["d1"].score = Score(30, 35.0, (20, 10), (18, 1))
    (round,) = world.start().run().rounds()
    assert (round.validation_accuracy, round.validation_samples) == (0.7, 40)
    assert round.validation_balanced_accuracy == pytest.approx((0.9 + 0.1) / 2)
    assert (round.validation_loss, round.test_accuracy) == (1.0, 0.7)


@pytest.mark.parametrize(
    ("metric", "end"), [("accuracy", "completed"), ("balanced_accuracy", "target_missed")]
)
def test_the_target_refers_to_the_metric(metric, end):
    world = polled({"a": {"metric": metric, "target_accuracy": 0.8}}, devices=1)
    world.devices["d0"].score = Score(10, 1.0, (9, 1), (9, 0))
    assert world.start().run().statuses() == {"a": end}


def test_every_cluster_scores_a_task_even_while_it_trains_another():
    world = polled({"a": {}, "b": {}}, clusters=2).start().run()
    assert {round.cluster for round in world.rounds()} == {0, 1}
    assert {round.validation_samples for round in world.rounds()} == {40}


def test_a_frozen_device_costs_one_window_and_only_once():
    world = polled({"a": {"devices_per_round": 1, "selector": "fedcs"}}, devices=3).start()
    world.run(lambda: world.orders("d2", "evaluate"))
    world.freeze("d2")
    first, *later = world.run().rounds()
    assert 10 <= first.finished_s - first.started_s < 12
    assert all(round.finished_s - round.started_s < 2 for round in later)
    assert {round.validation_samples for round in world.rounds()} == {20}


def test_the_round_waits_for_someone_to_score_it():
    world = polled(devices=1).start()
    world.run(lambda: world.orders("d0", "evaluate"))
    world.kill("d0")
    assert not world.run(until=100).rounds()
    world.join("d0")
    assert len(world.run().rounds()) == len(world.orders("d0")) == 1


def test_devices_with_nothing_held_back_fail_the_task_and_say_why():
    world = polled(devices=1)
    world.devices["d0"].score = Score()
    assert world.start().run().statuses() == {"a": "failed"}
    assert "too few samples to hold any back" in world.notices()[-1]


def test_a_device_that_declines_rests_and_is_no_failure():
    world = World(workflow({"a": {"quorum": 1, "max_rounds": 100}}, devices=2))
    world.devices["d1"].objection = "it is at 85 C"
    world.start().run(until=30)
    assert world.outcomes(1) == {"d0": "accepted", "d1": "declined"}
    assert "d1 declines work, and is asked again in 60 s: it is at 85 C" in world.notices()
    world.devices["d1"].objection = None
    world.run()
    assert 60 <= world.orders("d1")[1] < 63
    assert world.outcomes(100) == {"d0": "accepted", "d1": "accepted"}


def test_a_fleet_that_keeps_declining_is_waited_for():
    world = World(workflow(devices=1))
    world.devices["d0"].objection = "its battery is at 5%"
    assert world.start().run(until=1000).summary is None
    world.devices["d0"].objection = None
    assert world.run().statuses() == {"a": "completed"}
