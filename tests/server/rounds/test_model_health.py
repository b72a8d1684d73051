"""When warnings about a model come and go during a run, and which round is kept as the best."""

from dataclasses import replace

from fedflock_common.models.score import Score
from fedflock_server.rounds.model_health import MAX_BADLY_SERVED
from tests.server.coordinator.world import World, workflow


def score(accuracy, samples=200):
    half = samples // 2
    return Score(samples, samples * (1 - accuracy), (half, half), (round(accuracy * half),) * 2)


def following(accuracies, **task):
    world = World(workflow({"a": {"max_rounds": len(accuracies), **task}}, devices=1))
    world.scores = dict(enumerate(map(score, accuracies), 1))
    return world.start()


def rounds_warned(world, kind):
    warned = (c for c in world.commits if any(w.kind == kind for w in c.summary.warnings))
    return [commit.round.round for commit in warned if commit.round]


def with_devices(accuracies, max_rounds):
    task = {"dataset": {"label": "y"}, "max_rounds": max_rounds}
    world = World(workflow({"a": task}, devices=len(accuracies)))
    world.polling = True
    for device, accuracy in zip(world.devices.values(), accuracies, strict=True):
        device.score = score(accuracy)
    return world.start()


def test_a_slow_start_and_a_short_dip_raise_no_warning():
    world = following([0.5] * 19 + [0.9, 0.4, 0.4, 0.4, 0.4, 0.9]).run()
    assert not any(commit.summary.warnings for commit in world.commits)


def test_a_lasting_fault_is_reported_during_the_run_and_cleared_when_it_ends():
    world = following([0.5] * 22 + [0.9] + [0.55] * 6 + [0.9]).run()
    assert rounds_warned(world, "no_better_than_baseline") == [20, 21, 22]
    assert rounds_warned(world, "diverged") == [28, 29]
    assert world.summary.warnings == []


def test_a_fault_of_the_last_model_is_reported_at_once_and_changes_no_status():
    summary = following([0.48]).run().summary
    assert [each.kind for each in summary.warnings] == ["no_better_than_baseline"]
    assert summary.status == "completed"


def test_a_run_that_goes_on_keeps_a_warning_for_as_long_as_it_holds():
    world = following([0.5]).run()
    world.scores |= {2: score(0.5), 3: score(0.9), 4: score(0.9)}
    world.restart(workflow({"a": {"max_rounds": 4}}, devices=1)).start().run()
    assert rounds_warned(world, "no_better_than_baseline") == [1, 2]


def test_a_task_whose_loss_overflows_is_said_to_have_diverged():
    world = World(workflow(devices=1))
    world.overflowing = True
    summary = world.start().run().summary
    assert (summary.status, [each.kind for each in summary.warnings]) == ("failed", ["diverged"])


def test_a_task_that_fails_for_another_reason_is_not():
    world = World(workflow(devices=1))
    world.devices["d0"].error = "out of memory"
    summary = world.start().run().summary
    assert (summary.status, summary.warnings) == ("failed", [])


def test_a_device_keeps_its_warning_while_it_is_away_and_loses_it_once_it_is_served():
    world = with_devices([0.92, 0.92, 0.26], max_rounds=30)
    world.run(lambda: len(world.rounds()) == 21)
    world.kill("d2")
    world.run(lambda: len(world.rounds()) == 25)
    world.devices["d2"].score = score(0.9)
    world.join("d2")
    assert rounds_warned(world.run(), "badly_served") == list(range(20, 26))


def test_a_huge_loss_on_one_device_is_not_divergence():
    world = with_devices([0.92, 0.92, 0.3], max_rounds=1)
    world.devices["d2"].score = replace(score(0.3), loss_sum=1e6)
    warnings = world.run().summary.warnings
    assert [(each.kind, each.device) for each in warnings] == [("badly_served", "d2")]


def test_a_model_that_predicts_one_class_is_blamed_on_no_device():
    world = with_devices([0.5] * 3, max_rounds=1)
    for device, seen in zip(world.devices.values(), [(95, 5), (95, 5), (5, 95)], strict=True):
        device.score = Score(100, 70, seen, (seen[0], 0))
    assert [each.kind for each in world.run().summary.warnings] == ["no_better_than_baseline"]


def test_only_the_worst_served_devices_get_a_warning():
    summary = with_devices([0.95] * 36 + [0.1] * MAX_BADLY_SERVED + [0.2] * 2, 1).run().summary
    scores = summary.tasks["a"].device_scores
    assert [scores[each.device].accuracy for each in summary.warnings] == [0.1] * MAX_BADLY_SERVED


def test_the_best_round_is_remembered_across_a_restart():
    world = following([0.6, 0.9, 0.8, 0.85])
    world.run(lambda: len(world.rounds()) == 3)
    task = world.restart().start().run().summary.tasks["a"]
    assert (task.best_round, task.best_validation, task.validation_accuracy) == (2, 0.9, 0.85)


def test_a_lucky_score_on_a_few_samples_does_not_make_a_round_the_best():
    world = following([0.7, 1, 0.8])
    world.scores[2] = score(1, samples=20)
    assert [c.summary.tasks["a"].best_round for c in world.run().commits if c.round] == [1, 1, 3]
    world = following([1, 0.8])
    world.scores[1] = score(1, samples=20)
    assert world.run().summary.tasks["a"].best_round == 2
