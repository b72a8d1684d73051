"""Setting a device aside, trying it again, and believing its sample count."""

import json
from dataclasses import replace

import pytest

from fedflock_common.models.score import Score
from fedflock_server.aggregation.screening import UpdateSize, Verdict
from fedflock_server.rounds.sample_counts import SampleClaims, bounded_by_work
from fedflock_server.state import commands, events
from tests.server.coordinator.world import World, workflow


class ScreeningWorld(World):
    """Its runtime finds the updates of d0 faulty in the given rounds."""

    def __init__(self, faulty_rounds=(), **task):
        self.faulty_rounds = faulty_rounds
        super().__init__(workflow({"a": task}))

    def tell(self, event, at_least=0.0):
        if isinstance(event, events.Aggregated):
            command = self.issued(commands.Aggregate)[-1]
            faults = {"d0": "it is odd"} if command.version in self.faulty_rounds else {}
            verdicts = {
                part.device: Verdict(UpdateSize(part.workload, 1), faults.get(part.device, ""))
                for part in command.contributions
                if command.guarded
            }
            event = replace(event, verdicts=verdicts)
        super().tell(event, at_least)

    def rounds_with(self, id):
        return [each.round for each in self.rounds() if id in [d.id for d in each.devices]]

    def warnings(self):
        return [(each.kind, each.device) for each in self.summary.warnings]


def test_a_device_that_keeps_failing_is_set_aside_named_and_tried_ever_more_rarely():
    world = ScreeningWorld(range(100), max_rounds=22).start().run()
    assert world.rounds_with("d0") == [1, 2, 3, 9, 20]
    assert world.warnings() == [("device_set_aside", "d0")]
    assert world.outcomes(1) == {"d0": "rejected"} | dict.fromkeys(["d1", "d2", "d3"], "accepted")


def test_a_repaired_device_returns_at_its_trial_even_after_a_restart():
    world = ScreeningWorld(range(4), max_rounds=11).start()
    world.run(lambda: len(world.rounds()) == 5).restart().start().run()
    assert world.rounds_with("d0") == [1, 2, 3, 9, 10, 11]
    assert world.warnings() == []


def test_failures_that_are_not_in_a_row_are_named_but_set_nobody_aside():
    world = ScreeningWorld({1, 2, 4, 5}, max_rounds=6).start().run()
    assert world.rounds_with("d0") == [1, 2, 3, 4, 5, 6]
    assert world.warnings() == [("update_dropped", "d0")]


def test_a_device_that_is_set_aside_trains_if_no_other_is_there():
    world = ScreeningWorld(range(4), max_rounds=5).start()
    world.run(lambda: len(world.rounds()) == 3)
    for id in ("d1", "d2", "d3"):
        world.kill(id)
    assert world.run().outcomes(5) == {"d0": "accepted"}


def test_switching_the_guards_off_brings_a_device_back():
    world = ScreeningWorld(range(100), max_rounds=7).start()
    world.run(lambda: len(world.rounds()) == 4)
    world.restart(workflow({"a": {"max_rounds": 7, "guards": False}})).start().run()
    assert world.rounds_with("d0")[-2:] == [6, 7]
    assert world.warnings() == []


@pytest.mark.parametrize(("keys", "guarded"), [({}, False), ({"guards": True}, True)])
def test_a_run_from_before_the_guards_resumes_without_them_unless_asked(keys, guarded):
    world = ScreeningWorld().start()
    world.run(lambda: len(world.rounds()) == 1)
    last, unset = world.commits[-1], (("tasks", "a", "guarded"), json.dumps(False).encode())
    world.commits[-1] = replace(last, changes=[*last.changes, unset])
    world.restart(workflow({"a": keys})).start().run()
    assert [each.guarded for each in world.issued(commands.Aggregate)] == [True, guarded, guarded]


def test_the_robust_rule_needs_no_guards_key():
    world = ScreeningWorld(guards=False, aggregation="robust").start().run()
    assert all(each.guarded for each in world.issued(commands.Aggregate))


def test_a_device_whose_epoch_is_far_shorter_than_its_claim_is_set_aside():
    world = ScreeningWorld(max_rounds=4)
    world.devices["d0"].samples = 100_000  # a scripted device trains on 1000 at most
    world.start().run()
    assert ("device_set_aside", "d0") in world.warnings()
    aggregates = world.issued(commands.Aggregate)
    assert {part.device for each in aggregates for part in each.contributions} == {"d1", "d2", "d3"}


@pytest.mark.parametrize(
    ("claims", "outliers", "implausible"),
    [
        ([1, 3, 9, 27, 81, 243, 729, 2187], set(), set()),
        ([100] * 7 + [10_000], {7}, set()),
        ([100] * 7 + [100_000], {7}, {7}),
        ([100] * 5 + [100_000] * 3, set(), set()),
    ],
)
def test_which_claims_stand_out(claims, outliers, implausible):
    found = SampleClaims(dict(enumerate(claims)), max_samples=10**6)
    assert (found.outliers, found.implausible) == (outliers, implausible)


@pytest.mark.parametrize(
    ("own_loss", "validation_loss", "weight"), [(0.2, 0.2, 500), (3, 0.2, 100), (0.6, 0.6, 100)]
)
def test_a_large_shard_outweighs_its_work_only_if_it_fits_a_good_model(
    own_loss, validation_loss, weight
):
    world = ScreeningWorld(max_rounds=2, work_plan={"name": "equal", "samples": 100})
    world.devices["d0"].samples, world.devices["d0"].loss = 2500, own_loss
    world.scores = {1: Score(10, 10 * validation_loss, (5, 5), (4, 4))}
    aggregates = world.start().run().issued(commands.Aggregate)
    assert [each.contributions[0].weight for each in aggregates] == [100, weight]


def test_an_outliers_weight_is_bounded_by_its_work():
    weights, outliers = {"a": 100, "b": 200, "large": 5000}, {"large": 1}
    assert bounded_by_work(weights, weights, outliers) == weights
    assert bounded_by_work(weights, dict.fromkeys(weights, 50), outliers)["large"] == 200
