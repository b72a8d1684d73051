"""What each check of a model's scores reports, and what it lets pass."""

import numpy as np
import pytest

from fedflock_common.models.score import Score
from fedflock_server.rounds.model_checks import ModelChecks

ACCURACY = ModelChecks("accuracy", ("ok", "worn", "hot"))
BALANCED = ModelChecks("balanced_accuracy", ("ok", "worn"))
ERROR = ModelChecks("error", label_deviation=10)


def counted(seen, correct, loss=0.5):
    return Score(sum(seen), loss * sum(seen), tuple(seen), tuple(map(int, correct)))


def even(accuracy, samples=200, loss=0.5):
    return counted([samples // 2] * 2, [round(accuracy * samples / 2)] * 2, loss)


def missing_by(error, samples=200, **sums):
    return Score(samples, samples * error**2 / 100, squared_error_sum=samples * error**2, **sums)


@pytest.mark.parametrize(
    ("checks", "score", "expected"),
    [
        (ACCURACY, even(0.48), "48.0% accuracy on 200 validation samples, and that guess has 50"),
        (ACCURACY, even(0.55), "not measurably better"),
        (ACCURACY, even(0.55, 2000), None),
        (ACCURACY, counted((10, 190), (0, 190)), 'majority class, "worn"'),
        (ACCURACY, counted((5, 95), (4, 93)), None),
        (ACCURACY, counted((20, 180), (18, 150)), "set metric: balanced_accuracy"),
        (BALANCED, counted((20, 180), (18, 150)), None),
        (BALANCED, counted((10, 190), (0, 190)), "50.0% balanced accuracy"),
        (ACCURACY, even(0.8, 10), None),
        (ACCURACY, even(0.5, 8), None),
        (ACCURACY, counted((50, 0), (50, 0)), None),
        (ERROR, missing_by(10.2), "error is 10.2, and that of the mean is 10."),
        (ERROR, missing_by(9), None),
        (ERROR, missing_by(6, label_sum=200, label_square_sum=250), "that of the mean is 5."),
    ],
)
def test_a_model_is_compared_with_the_majority_class_or_the_mean(checks, score, expected):
    text = checks.baseline(score)
    assert expected in text if expected else text is None


@pytest.mark.parametrize(
    ("checks", "score", "best", "expected"),
    [
        (ACCURACY, even(0.5, loss=2), even(0.9, loss=0.3), "had 90.0% accuracy"),
        (ACCURACY, even(0.9, loss=1), even(0.92, loss=0.2), None),
        (ACCURACY, even(0.8, loss=0.6), even(0.9, loss=0.3), None),
        (ACCURACY, even(0.5, loss=40), even(0.5, loss=40), "loss is 40, far above"),
        (ERROR, missing_by(8), missing_by(2), "now has an error of 8"),
        (ERROR, missing_by(0.4), missing_by(0.1), None),
        (ERROR, missing_by(50), missing_by(50), "far above"),
    ],
)
def test_divergence_is_a_large_fall_or_an_exploded_loss(checks, score, best, expected):
    text = checks.divergence(score, best, 3)
    assert expected in text if expected else text is None


@pytest.mark.parametrize(
    ("checks", "validation", "test", "expected"),
    [
        (ACCURACY, even(0.97), even(0.58), "97.0% accuracy on validation data, but 58.0%"),
        (ACCURACY, even(0.58), even(0.97), "no test sample is also trained on"),
        (ACCURACY, even(1, 20), even(0.8, 20), None),
        (ACCURACY, even(0.95, 10_000), even(0.91, 10_000), None),
        (ERROR, missing_by(2), missing_by(6), "an error of 6 on test data"),
        (ERROR, missing_by(4, 20), missing_by(6, 20), None),
    ],
)
def test_a_gap_to_the_test_score_must_exceed_sampling_error(checks, validation, test, expected):
    text = checks.test_gap(validation, test)
    assert expected in text if expected else text is None


@pytest.mark.parametrize(
    ("checks", "own", "others", "expected"),
    [
        (ACCURACY, even(0.26, 100), even(0.92), "26.0% accuracy on 100 of that device's samples"),
        (BALANCED, even(0.26, 16), even(0.92), "differs from the others'"),
        (ACCURACY, even(0, 8), even(0.92), None),
        (ACCURACY, even(0.75, 1000), even(0.92), None),
        (ACCURACY, counted((0, 100), (0, 26)), counted((200, 0), (184, 0)), "has not learnt"),
        (ACCURACY, counted((0, 200), (0, 100)), counted((180, 20), (175, 10)), None),
        (
            ACCURACY,
            counted((0, 50, 0), (0, 5, 0)),
            counted((95, 10, 95), (92, 1, 92)),
            'all on "worn"',
        ),
        (ERROR, missing_by(9), missing_by(2), "an error of 9 on 200"),
        (ERROR, missing_by(3), missing_by(2), None),
    ],
)
def test_only_the_badly_served_device_is_named_with_its_cause(checks, own, others, expected):
    found = checks.badly_served({"a": others, "odd": own, "b": others}, 7)
    assert list(found) == (["odd"] if expected else [])
    assert not expected or expected in found["odd"]


def test_the_worst_served_device_does_not_hide_the_next():
    scores = {"a": even(0.95, loss=0.1), "b": even(0.4, loss=2), "c": even(0, loss=9)}
    assert list(ACCURACY.badly_served(scores, 1)) == ["c", "b"]


@pytest.mark.parametrize("accuracy", [0.6, 0.75, 0.9])
def test_chance_alone_names_no_device_of_thousands_with_few_samples(accuracy):
    rng = np.random.default_rng(0)
    sizes = rng.integers(2, 20, (3000, 2))
    scores = [counted(seen.tolist(), rng.binomial(seen, accuracy)) for seen in sizes]
    assert ACCURACY.badly_served({str(n): each for n, each in enumerate(scores)}, 1) == {}
