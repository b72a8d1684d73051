"""Whole simulated runs on digits in which some devices are faulty or hostile."""

import pytest

from benchmarks.robustness_fleets import MODEL_WITH_BATCH_NORM, simulate_with_faults

pytestmark = pytest.mark.slow


@pytest.fixture
def simulate(tmp_path_factory):
    def run(faults=(), faulty=0, **task):
        task = {"dataset": "digits", "model": "mlp", "selector": "random", "max_rounds": 12, **task}
        keys = {"fleet": {"devices": 10, "partition": {"dirichlet": 1}}, "tasks": {"task": task}}
        trial = simulate_with_faults(keys, tmp_path_factory.mktemp("run"), faults, faulty)
        return trial.rounds[-1], trial.named, trial.faulty

    return run


def test_the_guards_change_nothing_on_a_healthy_fleet(simulate):
    (guarded, named, _), (plain, _, _) = simulate(), simulate(guards=False)
    assert (guarded.validation_loss, named) == (plain.validation_loss, set())


def test_a_device_with_wrong_labels_is_set_aside(simulate):
    last, named, faulty = simulate(["label flip"], 1, max_rounds=30, training={"epochs": 5})
    assert named == faulty
    assert last.test_accuracy > 0.92


def test_a_false_sample_count_does_not_take_over_the_model(simulate):
    faults = ["claims 1000x", "reports 1000x", "label flip"]
    keys = {"work_plan": {"name": "equal", "samples": 200}}
    last, named, faulty = simulate(faults, 1, **keys)
    assert named == faulty
    assert (
        simulate(faults, 1, guards=False, **keys)[0].test_accuracy < 0.3 < 0.85 < last.test_accuracy
    )


def test_wrong_batch_norm_statistics_are_blamed_on_their_device_alone(simulate):
    last, named, faulty = simulate(["statistics"], 1, model=MODEL_WITH_BATCH_NORM)
    assert named == faulty
    assert last.test_accuracy > 0.85


def test_the_robust_rule_withstands_two_attackers_in_ten(simulate):
    attack, keys = (["scaled sign flip"], 2), {"training": {"epochs": 2}}
    last, named, attackers = simulate(*attack, aggregation="robust", **keys)
    assert named == attackers
    assert simulate(*attack, **keys)[0].test_accuracy < 0.6 < 0.85 < last.test_accuracy
