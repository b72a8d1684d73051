"""The next round trains while the server scores the last."""

import pytest

from fedflock_server.state.commands import Aggregate, Cancel, Send
from tests.server.coordinator.world import World, saved_state, workflow


def slow_scorer(scoring_s=0.5, overlap=True, **task):
    selector = {"name": "adaptive", "work": 1, "overlap": overlap}
    world = World(workflow({"a": {"selector": selector, **task}}, devices=2))
    world.scoring_s = scoring_s
    return world.start()


def test_only_the_last_scoring_takes_time():
    plain, overlapped = slow_scorer(overlap=False).run(), slow_scorer().run()
    assert plain.summary.completion_s == pytest.approx(3 * (1.02 + 0.5))
    assert overlapped.summary.completion_s == pytest.approx(3 * 1.02 + 0.5)
    rounds = overlapped.rounds()
    assert [r.validation_accuracy for r in rounds] == [0.1, 0.2, 0.3]
    assert [r.started_s for r in rounds[1:]] == [r.finished_s for r in rounds[:-1]]


def test_a_round_that_is_done_first_waits_for_the_scores():
    world = slow_scorer(scoring_s=5).run()
    averaged_s = [at for at, command in world.log if isinstance(command, Aggregate)]
    assert averaged_s == pytest.approx([1.02, 6.02, 11.02])


def test_reaching_the_target_calls_the_next_round_off():
    world = slow_scorer(target_accuracy=0.2, max_rounds=9).run()
    ahead = {send.order.id for send in world.issued(Send) if send.order.round == 3}
    assert len(ahead) == 2
    assert {cancel.order for cancel in world.issued(Cancel)} == ahead
    assert (
        world.summary.tasks["a"].rounds == world.coordinator.tasks["a"].last_selection.number == 2
    )


def test_work_on_a_model_that_overflows_is_dropped():
    world = slow_scorer(scoring_s=5)
    world.overflowing = True
    world.run(until=2)
    world.overflowing = False
    world.run()
    assert [command.version for command in world.issued(Aggregate)] == [1, 1, 2, 3]
    assert len(world.issued(Cancel)) == 2


def test_a_commit_holds_nothing_of_an_unscored_round():
    tasks = {name: {"selector": "adaptive", "max_rounds": 4} for name in "ab"}
    world = World(workflow(tasks, devices=4))
    world.scoring_s = 0.4
    commits = world.start().run().commits
    for count in range(1, len(commits) + 1):
        for task in saved_state(commits[:count]).tasks.values():
            assert (
                max((past.last_round for past in task.history.values()), default=0) == task.rounds
            )


def test_a_device_that_declines_the_next_round_rests_though_the_last_one_counts():
    world = slow_scorer(scoring_s=5, max_rounds=4).run(until=0.5)
    world.devices["d0"].objection = "too hot"
    world.run()
    assert world.outcomes(1)["d0"] == "accepted"
    assert world.orders("d0") == pytest.approx([0, 1.02])


@pytest.mark.parametrize(("frozen", "devices", "started_s"), [([], 4, 2.34), (["d3"], 3, 12.04)])
def test_the_next_task_waits_for_devices_that_are_called_off(frozen, devices, started_s):
    selector = {"name": "adaptive", "work": 1}
    parent = {"selector": selector, "target_accuracy": 0.2}
    world = World(workflow({"a": parent, "b": {"selector": selector, "after": ["a"]}}))
    world.scoring_s = 0.3
    world.start().run(until=2.1)
    for id in frozen:
        world.freeze(id)
    first = world.run().rounds("b")[0]
    assert (len(first.devices), first.started_s) == (devices, pytest.approx(started_s))
