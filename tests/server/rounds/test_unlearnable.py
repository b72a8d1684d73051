"""When a device's losses show that its data is faulty, and when they show only that it differs."""

from dataclasses import replace

import pytest

from fedflock_common.models.score import Score
from fedflock_server.aggregation.screening import Workload
from fedflock_server.rounds.unlearnable import LossEvidence, extended, is_conclusive

GOOD, POOR = (Score(200, 40, (100, 100), (right, right)) for right in (95, 52))
WRONG_LABELS = LossEvidence((50, 50), 3.0, Workload(3, loss=0.3), GOOD, "cross_entropy", None)
DEAD_SENSOR = replace(WRONG_LABELS, loss_before=0.7, workload=Workload(3, loss=0.7))
REGRESSION = LossEvidence((), 1.8, Workload(3), Score(200, 40, squared_error_sum=40), "mse", 1.0)


def blamed(updates, share=0.1):
    plateau = None
    for round, evidence in enumerate(updates, 1):
        plateau = extended(plateau, evidence, round, share)
        if plateau and is_conclusive(plateau):
            return True
    return False


@pytest.mark.parametrize("evidence", [WRONG_LABELS, DEAD_SENSOR, REGRESSION])
def test_a_loss_that_stays_at_a_guess_is_blamed_only_after_many_updates_that_had_weight(evidence):
    assert blamed([evidence] * 20)
    assert not blamed([evidence] * 7, share=0.5)
    assert not blamed([evidence] * 200, share=0.02)


def test_a_high_loss_that_falls_is_not_blamed():
    assert not blamed(replace(WRONG_LABELS, loss_before=8 * 0.97**n) for n in range(100))


@pytest.mark.parametrize(
    "evidence",
    [
        replace(WRONG_LABELS, validation=POOR),
        replace(DEAD_SENSOR, workload=Workload(0.1, loss=0.7)),
        replace(DEAD_SENSOR, labels=(100, 0)),
        replace(REGRESSION, label_variance=9.0),
        replace(REGRESSION, label_variance=None),
        replace(REGRESSION, validation=Score(200, 160, squared_error_sum=160)),
    ],
)
def test_a_high_loss_with_another_explanation_is_not_blamed(evidence):
    assert not blamed([evidence] * 200)
