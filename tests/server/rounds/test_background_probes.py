from tests.server.coordinator.world import World, workflow

TASK = {"selector": "adaptive", "target_accuracy": 1, "max_rounds": 1000}


def world_with_a_slow_device():
    world = World(workflow({"a": TASK}))
    world.devices["d3"].sample_s = 1
    world.start()
    world.run(until=12)  # it has missed the first round's deadline, and has been measured
    return world


def rounds_of(world, id):
    return [r.round for r in world.rounds() if world.outcomes(r.round).get(id) == "accepted"]


def test_no_round_waits_for_the_probe_of_a_slow_device():
    world = world_with_a_slow_device()
    world.run()
    assert len(world.orders("d3", "probe")) >= 1 and rounds_of(world, "d3") == []
    assert max(each.finished_s - each.started_s for each in world.rounds()[1:]) < 3


def test_a_device_that_was_slow_once_is_measured_again_and_returns():
    world = world_with_a_slow_device()
    world.devices["d3"].sample_s = 0.01
    world.run()
    assert rounds_of(world, "d3") == [5, 6, 7, 8, 9, 10]


def test_a_device_that_freezes_during_its_probe_holds_nothing_up():
    world = world_with_a_slow_device()
    world.freeze("d3")
    world.run()
    assert world.orders("d3", "probe") and world.statuses() == {"a": "completed"}
