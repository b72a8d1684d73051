import numpy as np
import pytest

from fedflock_server.selection.adaptive import Adaptive
from fedflock_server.selection.base import Round
from tests.server.selection.driver import device


def round_of(devices, seats=10, number=1, accuracies=(), outsiders=(), target=None):
    rng = np.random.default_rng(number)
    return Round(
        number=number,
        seats=seats,
        members=devices,
        outsiders=outsiders,
        accuracies=accuracies,
        target_accuracy=target,
        rng=rng,
    )


def board(id, speed, labels=(50, 50), transfer_s=0.0):
    return device(
        id, samples=100, seconds_per_sample=1 / speed, labels=labels, transfer_s=transfer_s
    )


def test_work_is_sized_to_the_deadline_and_the_hopeless_sit_out():
    devices = [board("a", 128), board("b", 64), board("c", 128, transfer_s=25 / 64), board("d", 8)]
    choice = Adaptive(work=1).choose(round_of(devices))
    assert choice.notes["deadline_s"] == 100 / 128
    assert choice.samples == {"a": 100, "b": 50, "c": 50}
    assert choice.weights["a"] / choice.weights["b"] == pytest.approx(2**0.5)


@pytest.mark.parametrize(
    ("target", "number", "transfer_s", "samples"),
    [
        (0.8, 1, 0, 500),
        (0.8, 31, 0, 1000),
        (0.8, 100_000, 0, 4000),
        (0.8, 1, 2, 2560),  # ten times what the transfers take
        (None, 1, 0, 4000),  # its rounds are counted, so short ones would cost accuracy
    ],
)
def test_large_shards_head_for_a_target_in_short_rounds(target, number, transfer_s, samples):
    large = device("a", samples=8000, seconds_per_sample=1 / 128, transfer_s=transfer_s)
    choice = Adaptive().choose(round_of([large], number=number, target=target))
    assert choice.samples == {"a": samples}


def test_a_class_that_only_a_slow_device_holds_sets_the_deadline_and_gets_a_seat():
    fast = [board(f"fast{n}", 1000, (100, 0)) for n in range(8)]
    devices = [*fast, board("slow", 50, (0, 100))]
    rounds = [round_of(devices, seats=3, number=n) for n in range(1, 41)]
    choices = [Adaptive(work=1).choose(round) for round in rounds]
    assert {choice.notes["deadline_s"] for choice in choices} == {2}
    assert sum("slow" in choice.reasons for choice in choices) >= 30
    assert max(max(choice.samples.values()) for choice in choices) == 200


def test_a_stall_widens_the_deadline_until_everyone_is_heard():
    selector, devices, heard = Adaptive(patience=2), [board("fast", 1000), board("slow", 10)], []
    for number in range(1, 15):
        round = round_of(devices, number=number, accuracies=[0.5] * (number - 1))
        heard.append("slow" in selector.choose(round).reasons)
        selector.learn(round, [])
    assert heard == [False] * 10 + [True] * 4  # 0.1, 0.2 and 0.4 of each class, then 0.8


def test_idle_devices_of_other_clusters_are_borrowed():
    round = round_of([board("own", 100)], outsiders=[board("other", 100)])
    assert Adaptive().choose(round).reasons.keys() == {"own", "other"}
    assert Adaptive(borrow=False).choose(round).reasons.keys() == {"own"}
