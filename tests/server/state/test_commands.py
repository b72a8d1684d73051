import sys

import pytest
from pydantic_core import to_jsonable_python

from fedflock_server.state.commands import Aggregate, Cancel, Commit, Finish, Notice, Send
from tests.server.coordinator.world import World, saved_state, workflow


def test_commands_are_plain_data():
    tasks = {"a": {"selector": "greedyfed"}, "b": {"selector": "adaptive", "target_accuracy": 0.2}}
    world = World(workflow(tasks))
    world.scoring_s = 0.3
    issued = world.start().run().issued(object)
    assert set(map(type, issued)) == {Send, Cancel, Aggregate, Commit, Notice, Finish}
    assert len(to_jsonable_python(issued)) == len(issued)  # it refuses a function or a model


@pytest.mark.parametrize("selector", ["random", "adaptive", "fedcsga", "oort"])
def test_a_commit_holds_nothing_of_the_devices_that_sat_the_round_out(selector):
    task = {"selector": selector, "devices_per_round": 3, "max_rounds": 6}
    world = World(workflow({"a": task}, devices=200)).start().run()
    assert saved_state(world.commits) == world.coordinator.state
    for commit in world.commits[1:-1]:
        chosen = {device.id for device in commit.round.devices}
        assert {key for path, _ in commit.changes for key in path} & world.devices.keys() == chosen
        assert sum(len(value) for _, value in commit.changes) < 4000


def lines_run_for_a_round(cohort_size, **task):
    """Counts lines of Python in the server, which unlike seconds is the same on every machine."""
    task |= {"devices_per_round": cohort_size, "max_rounds": 2}
    world, lines = World(workflow({"a": task}, devices=cohort_size)), 0
    for number, device in enumerate(world.devices.values()):
        device.sample_s = 0.01 + 0.01 * number / cohort_size
    world.start().run(until=0)

    def trace(frame, event, argument):
        nonlocal lines
        lines += 1
        return trace if "fedflock_server" in frame.f_code.co_filename else None

    earlier = sys.gettrace()
    sys.settrace(trace)
    try:
        world.run()
    finally:
        sys.settrace(earlier)
    return lines


@pytest.mark.parametrize(
    "task", [{}, {"deadline_s": 1.7}, {"selector": "adaptive", "target_accuracy": 0.1}], ids=str
)
def test_the_work_of_closing_a_round_is_in_proportion_to_its_cohort(task):
    assert lines_run_for_a_round(200, **task) < 11 * lines_run_for_a_round(20, **task)
