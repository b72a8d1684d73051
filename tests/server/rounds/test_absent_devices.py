import pytest

from tests.server.coordinator.world import World, workflow


@pytest.mark.parametrize(
    ("devices", "keys", "seconds"),
    [
        (6, {}, 1.5),
        (4, {}, 10),
        (6, {"deadline_s": 8}, 8),
        (6, {"selector": "random"}, 10),
    ],
)
def test_how_long_a_round_waits_for_a_device_that_has_gone(devices, keys, seconds):
    task = {"selector": {"name": "adaptive", "work": 100 / 512}, "max_rounds": 1} | keys
    world = World(workflow({"a": task}, devices=devices))
    world.start()
    world.after(0.5, world.kill, "d0")
    world.run()
    assert world.outcomes(1)["d0"] == "lost"
    assert world.rounds()[0].finished_s == pytest.approx(seconds, abs=0.01)


def test_a_round_without_a_quorum_waits_for_its_absent_devices():
    world = World(workflow({"a": {"selector": "adaptive", "max_rounds": 1}}, devices=6))
    world.start()
    for id in ("d0", "d1", "d2", "d3"):
        world.after(0.5, world.cut, id)
    world.after(8, world.join, "d0")
    world.run()
    assert world.outcomes(1)["d0"] == "accepted" and world.rounds()[0].finished_s < 9.5
