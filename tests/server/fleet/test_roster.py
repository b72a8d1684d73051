"""Devices that gather, come, go and fail."""

import pytest
from pytest import approx

from fedflock_server.state.commands import Send
from tests.server.coordinator.world import World, workflow

WAITING = "a: waiting for a device that has data for it"


def test_training_starts_as_soon_as_the_whole_fleet_is_there():
    world = World(workflow(devices=2))
    world.join("d0")
    world.after(5, world.join, "d1")
    assert world.run().orders("d0")[0] == 5
    assert world.rounds()[0].started_s == 0


def test_a_part_of_the_fleet_starts_once_nobody_new_has_joined_for_a_while():
    world = World(workflow(join_wait_s=20))
    world.join("d0")
    world.after(5, world.join, "d1")
    for seconds in (15, 24):
        world.after(seconds, world.join, "d0")  # reconnecting is not joining
    assert world.run().orders("d0")[0] == 25


def test_fewer_than_min_devices_never_start():
    world = World(workflow(min_devices=2, join_wait_s=1))
    world.join("d0")
    assert world.run(until=1000).issued(Send) == []
    world.join("d1")
    assert world.run().orders("d0")[0] == 1001


def test_a_resumed_run_waits_for_the_devices_that_it_had():
    world = World(workflow({"a": {"max_rounds": 30}}, devices=3)).start()
    world.kill("d2")
    world.run(until=15).restart()
    world.join("d0")
    world.after(3, world.join, "d1")
    assert min(at for at in world.run().orders("d0") if at >= 15) == 18


def test_devices_join_and_leave_in_mid_run():
    world = World(workflow({"a": {"max_rounds": 4}}, devices=3, join_wait_s=0))
    world.join("d0")
    world.after(0.5, world.join, "d1")
    world.after(1.5, world.join, "d2")
    world.after(2.5, world.kill, "d0")
    world.run()
    chosen = [list(world.outcomes(number)) for number in (1, 2, 3, 4)]
    assert chosen == [["d0"], ["d0", "d1"], ["d0", "d1", "d2"], ["d1", "d2"]]
    assert "d0 left" in world.notices()


@pytest.mark.parametrize("death", ["kill", "freeze"])
@pytest.mark.parametrize(
    "task", [{}, {"deadline_s": 2}, {"selector": "powd", "devices_per_round": 1}], ids=str
)
def test_a_task_whose_cluster_dies_moves_to_another(death, task):
    world = World(workflow({"a": task}, clusters=2)).start()
    state = world.coordinator.state
    doomed = {id for id, cluster in state.clusters.items() if cluster == state.tasks["a"].cluster}
    for id in doomed:
        getattr(world, death)(id)
    assert world.run().summary.status == "completed"
    assert "a: its cluster has no device left" in world.notices()
    assert not doomed & world.outcomes(1).keys()
    assert world.rounds()[0].started_s <= 10.2


@pytest.mark.parametrize(("death", "cure"), [("kill", "join"), ("freeze", "thaw")])
def test_with_all_devices_dead_it_waits_and_says_so_once(death, cure):
    world = World(workflow()).start().run(until=1.5)
    for id in world.devices:
        getattr(world, death)(id)
    world.run(until=10_000)
    assert world.notices()[-1] == WAITING
    assert world.notices().count(WAITING) == 1
    assert world.coordinator.wake_s is None
    getattr(world, cure)("d2")
    assert [record.round for record in world.run().rounds()] == [1, 2, 3]


def test_a_task_that_no_device_has_data_for_says_so_and_holds_up_no_other():
    world = World(workflow({"a": {}, "b": {}}))
    for device in world.devices.values():
        device.tasks = ["b"]
    world.start().run(until=100)
    assert world.statuses() == {"a": "waiting", "b": "completed"}
    assert WAITING in world.notices()


def test_a_device_that_keeps_failing_is_backed_off_visibly_and_ever_longer():
    world = World(workflow({"a": {"max_rounds": 150}}))
    world.devices["d1"].error = "out of\nmemory"
    world.start().run(until=50)
    rests = [text for text in world.notices() if "no work" in text]
    assert rests == [
        "a: d1 failed: out of\\nmemory; after 3 failures in a row it gets no work for 30 s",
        "a: d1 failed: out of\\nmemory; after 4 failures in a row it gets no work for 60 s",
    ]
    assert world.orders("d1") == approx([0, 1.02, 2.04, 33.66])
    assert world.rounds()[0].devices[1].problem == "out of\\nmemory"
    world.devices["d1"].error = None
    assert world.run().outcomes(150)["d1"] == "accepted"


def test_failures_that_are_not_in_a_row_earn_no_rest():
    world = World(workflow({"a": {"max_rounds": 12}})).start()
    for number in range(1, 12):
        world.devices["d1"].error = "hiccup" if number % 3 else None
        world.run(until=number * 1.02 + 0.1)
    assert len(world.run().orders("d1")) == 12


def test_a_task_that_fails_on_every_device_ends_with_the_reason():
    world = World(workflow({"a": {}, "b": {"after": "a"}}))
    for device in world.devices.values():
        device.error = "no such column"
    assert world.start().run().summary.status == "failed"
    assert world.statuses() == {"a": "failed", "b": "blocked"}
    assert world.notices()[-1] == "a: failed on every device: no such column"

    for device in world.devices.values():
        device.error = None
    assert world.restart().start().run().summary.status == "completed"


@pytest.mark.parametrize(
    ("needs", "task"),
    [
        ("train", {}),
        ("probe", {"selector": "powd"}),
        ("8bit", {"codec": "auto"}),
        ("evaluate", {"dataset": {"path": "rows.csv"}}),
    ],
)
def test_a_device_gets_only_the_tasks_whose_features_it_has(needs, task):
    world = World(workflow({"a": task, "b": {"after": ["a"]}}, devices=2))
    world.devices["d1"].features -= {needs}
    world.start().run()
    served = {send.order.task for send in world.issued(Send) if send.device == "d1"}
    assert served == (set() if needs == "train" else {"b"})
    assert any(
        f"d1 gets no work, because it does not support {needs}" in n for n in world.notices()
    )
