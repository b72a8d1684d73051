from dataclasses import replace

import pytest

from fedflock_common.models.training import Training
from fedflock_server.selection.adaptive import Adaptive
from tests.server.selection.driver import device, make_round, participation

FAR_TARGET = {"target_accuracy": 0.9, "max_rounds": 10_000}


def round_of(devices, seats=10, number=1, **fields):
    return make_round(devices, seats, number, seed=number, **FAR_TARGET | fields)


def board(id, speed, labels=(500, 500), **fields):
    return device(id, samples=sum(labels), seconds_per_sample=1 / speed, labels=labels, **fields)


def test_a_slow_device_gets_less_work_but_the_same_weight():
    devices = [board("a", 256), board("b", 256), board("c", 256, transfer_s=0.5), board("d", 64)]
    choice = Adaptive().choose(round_of(devices[:2] + devices[3:]))
    assert choice.notes["deadline_s"] == 1
    assert choice.samples == {"a": 256, "b": 256, "d": 64}
    assert choice.weights["a"] == choice.weights["d"]
    assert choice.learning_rates["d"] == pytest.approx(2 * choice.learning_rates["a"])
    assert Adaptive().choose(round_of(devices[:3])).samples["c"] == 128


@pytest.mark.parametrize(
    ("fields", "transfer_s", "samples"),
    [
        ({}, 0, 256),
        ({"target_accuracy": None, "target_error": 1.0}, 0, 256),
        ({}, 5, 640),  # as long as the transfers take
        ({"evaluation_s": 10}, 0, 1280),
        ({"number": 20, "max_rounds": 100}, 0, 1000),
        ({"number": 50, "max_rounds": 100}, 0, 4000),
        ({"target_accuracy": None}, 0, 4000),
        ({"target_accuracy": None, "max_rounds": 25}, 0, 8000),
    ],
)
def test_rounds_are_short_unless_overheads_are_long_or_rounds_are_few(fields, transfer_s, samples):
    large = board("a", 128, (4000, 4000), transfer_s=transfer_s)
    assert Adaptive().choose(round_of([large], **fields)).samples == {"a": samples}


def test_a_class_that_only_a_slow_device_holds_sets_the_deadline_and_gets_a_seat():
    devices = [*(board(f"fast{n}", 1000, (1000, 0)) for n in range(8)), board("slow", 8, (0, 1000))]
    deadlines_s = []
    for number in range(1, 41):
        choice = Adaptive().choose(round_of(devices, 3, number))
        devices = [replace(c, last_round=number) if c.id in choice.reasons else c for c in devices]
        deadlines_s += [choice.notes["deadline_s"]] * ("slow" in choice.reasons)
    assert set(deadlines_s) == {8} and len(deadlines_s) > 40 * 3 / len(devices) / 2


@pytest.mark.parametrize(("probe_loss", "heard"), [(0.2, False), (2.0, True)])
def test_a_slow_device_is_probed_and_is_heard_if_the_model_fails_on_it(probe_loss, heard):
    selector, devices = Adaptive(), [board("a", 1000), board("b", 1000), board("slow", 20)]
    probed_in = []
    for number in range(1, 5):
        round = round_of(devices, number=number)
        choice = selector.choose(round)
        assert choice.reasons.keys() == {"a", "b"}
        probed_in += [number] * len(choice.background_probes)
        selector.learn(round, [participation(id, loss_before=0.2) for id in "ab"])
    assert probed_in == [4]
    devices[2] = replace(devices[2], probe_loss=probe_loss)
    assert ("slow" in selector.choose(round_of(devices, number=5)).reasons) == heard


def test_a_stall_widens_the_deadline_until_everyone_is_heard():
    selector, heard = Adaptive(patience=2), []
    for number in range(1, 15):
        devices = [board("fast", 1000), board("fast too", 1000), board("slow", 1)]
        round = round_of(devices, number=number, accuracies=[0.5] * (number - 1))
        heard.append("slow" in selector.choose(round).reasons)
        selector.learn(round, [])
    assert heard == [False] * 10 + [True] * 4  # 0.1, 0.2 and 0.4 of each class, then 0.8


def test_the_last_rounds_of_a_budget_hear_slow_devices_and_take_small_steps():
    devices = [board("a", 1000), board("b", 1000), board("slow", 10)]
    first, last = (
        Adaptive().choose(round_of(devices, number=number, max_rounds=200)) for number in (1, 200)
    )
    assert ("slow" in first.reasons, "slow" in last.reasons) == (False, True)
    assert last.server_rate == pytest.approx(first.server_rate / 100)


@pytest.mark.parametrize("training", [{"learning_rate": 0.03}, {"optimizer": "adam"}])
def test_a_rate_from_the_workflow_is_left_alone(training):
    choice = Adaptive().choose(round_of([board("a", 100, training=Training(**training))]))
    assert (choice.learning_rates, choice.max_gradient_norm) == ({}, 0)


def test_trained_weights_get_a_lower_rate():
    rounds = (round_of([board("a", 100)], pretrained=flag) for flag in (False, True))
    assert [Adaptive().choose(round).learning_rates["a"] for round in rounds] == [0.08, 0.03]


def test_idle_devices_of_other_clusters_are_borrowed():
    round = round_of([board("own", 100)], outsiders=[board("other", 100)])
    assert Adaptive().choose(round).reasons.keys() == {"own", "other"}
    assert Adaptive(borrow=False).choose(round).reasons.keys() == {"own"}


def test_the_memory_of_release_1_loads():
    stored = {"overheads_s": {"a": 0.5}, "widenings": 4, "widened_in": 70}
    selector = Adaptive(memory=stored)
    assert selector.choose(round_of([board("a", 100)], number=80)).notes["coverage"] == 1
