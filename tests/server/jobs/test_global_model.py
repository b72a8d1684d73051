import math

import numpy as np
import pytest

from fedflock_common.data.datasets import Dataset, Samples, Scaling
from fedflock_common.data.own_data import builtin_layout
from fedflock_common.errors import FedflockError
from fedflock_common.tensors.weights import decode
from fedflock_server.aggregation.mean import clip, weighted_mean
from fedflock_server.jobs.global_model import GlobalModel, ServerData
from fedflock_server.state.commands import Aggregate, Contribution
from fedflock_server.workflow import Task


def batch_norm(weight, mean, variance, count):
    return {
        "weight": np.float32(weight),
        "running_mean": np.float32(mean),
        "running_var": np.float32(variance),
        "num_batches_tracked": np.array(count, np.int64),
    }


def plain(weights):
    return {name: tensor.tolist() for name, tensor in weights.items()}


BASE = batch_norm([1, 1, 1], [0, 0], [1, 1], 0)


def test_the_mean_is_weighted_and_takes_in_running_statistics():
    one, other = (
        batch_norm([4, 0, -8], [2, 4], [1, 5], 10),
        batch_norm([0, 4, 8], [6, 0], [5, 1], 19),
    )
    mean = weighted_mean(BASE, [(0.25, one), (0.75, other)])
    assert plain(mean) == {
        "weight": [1, 3, 4],
        "running_mean": [5, 1],
        "running_var": [4, 2],
        "num_batches_tracked": 17,  # 16.75
    }
    assert {n: (type(t), t.shape, t.dtype) for n, t in mean.items()} == {
        n: (np.ndarray, t.shape, t.dtype) for n, t in BASE.items()
    }
    assert one["weight"].tolist() == [4, 0, -8]


def test_a_counter_beyond_float32_stays_exact():
    update = batch_norm([1, 1, 1], [0, 0], [1, 1], 2**24 + 1)
    assert weighted_mean(BASE, [(1 / 3, update)] * 3)["num_batches_tracked"] == 2**24 + 1


def test_half_precision_is_summed_in_single():
    update = {"w": np.float16([1])}
    assert weighted_mean(update, [(1 / 4096, update)] * 4096)["w"].tolist() == [1]


def test_no_updates_leave_the_model_as_it_was():
    assert plain(weighted_mean(BASE, [])) == plain(BASE)


def test_clipping_scales_the_whole_change_and_spares_the_counter():
    update = batch_norm([4, 1, 1], [0, -4], [1, 1], 1000)  # 5 away
    assert plain(clip(update, BASE, 2.5)) == plain(batch_norm([2.5, 1, 1], [0, -2], [1, 1], 1000))
    assert plain(clip(update, BASE, 5)) == plain(update)


def test_clipping_tames_the_largest_floats():
    update = batch_norm([3e38, 1, 1], [0, 0], [1, 1], 0)
    assert clip(update, BASE, 2)["weight"].tolist() == [3, 1, 1]


def global_model(checkpoint=None, **keys):
    inputs = np.eye(4, dtype=np.float32)
    samples = Samples(inputs, np.array([0, 0, 0, 1]), Scaling.fit(inputs))
    data = Dataset(samples, samples, samples.subset(np.array([2, 3])))
    held = ServerData(builtin_layout("iris", data), data.validation, data.test)
    return GlobalModel("a", Task(dataset="iris", model="mlp", **keys), held, checkpoint=checkpoint)


def average(model, values, test_from=math.inf, appraise=lambda updates: {}, momentum=0):
    """Of a device with 100 samples and one with 300, whose weights all have one value."""
    updates = [{n: np.full_like(t, value) for n, t in model.weights.items()} for value in values]
    parts = [Contribution("d0", 0, 100), Contribution("d1", 1, 300)]
    command = Aggregate(
        task="a",
        round=1,
        contributions=parts,
        test_if=lambda score: score.accuracy >= test_from,
        appraise=appraise,
        momentum=momentum,
    )
    return model.aggregate(command, updates.__getitem__)


def flat(weights):
    return np.concatenate([weights[name].ravel() for name in sorted(weights)])


def test_the_model_becomes_the_mean_by_samples_and_resumes_from_its_bytes():
    model = global_model()
    average(model, [4, 8])
    assert (
        set(flat(decode(model.version.whole.data)))
        == set(flat(global_model(model.version.whole.data).weights))
        == {7}
    )


@pytest.mark.parametrize(("test_from", "test_accuracy"), [(0.75, 0.5), (0.76, None)])
def test_test_data_is_scored_only_from_the_given_accuracy(test_from, test_accuracy):
    scores = average(global_model(), [0, 0], test_from)  # a tie, so it always answers class 0
    assert (scores.validation.accuracy, scores.test and scores.test.accuracy) == (
        0.75,
        test_accuracy,
    )
    assert scores.validation.loss == pytest.approx(math.log(3))


def test_a_mean_that_overflows_is_not_adopted_and_clip_norm_prevents_it():
    model, clipped = global_model(), global_model(clip_norm=2)
    before = flat(model.weights)
    assert not math.isfinite(average(model, [0, 3e38]).validation.loss)
    assert (flat(model.weights) == before).all()
    assert math.isfinite(average(clipped, [3e38, 3e38]).validation.loss)
    assert np.linalg.norm(flat(clipped.weights) - before) == pytest.approx(2, rel=1e-4)


def test_a_selector_appraises_updates_against_the_model_that_was_sent():
    def appraise(updates):
        return {"d0": [updates.validation_loss(["d0"])], "d1": updates.delta("d1")}

    model = global_model()
    before = flat(model.weights)
    appraisals = average(model, [0, 1], appraise=appraise).appraisals
    assert appraisals["d0"] == pytest.approx([math.log(3)])
    assert (appraisals["d1"] == 1 - before).all()
    with pytest.raises(FedflockError, match="a: selector adaptive failed"):
        average(model, [0, 1], appraise=lambda updates: None)


def test_momentum_repeats_a_share_of_the_last_move():
    model = global_model()
    average(model, [0, 0])
    for value, expected in [(4, 4), (6, 6 + 0.5 * 4), (8, 8 + 0.5 * 4)]:
        average(model, [value, value], momentum=0.5)
        assert set(flat(model.weights)) == {expected}
