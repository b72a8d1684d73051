import math
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from fedflock_client.learners.trainer import Trainer
from fedflock_common.data.datasets import Samples, Scaling, load
from fedflock_common.models.builtin import build_model, get_weights, set_weights
from fedflock_common.models.evaluation import evaluate
from fedflock_common.models.training import Training

SHAPES = {"mlp": (5,), "lenet": (1, 8, 8), "cnn1d": (3, 16), "resnet18": (1, 4, 4)}


def unscaled(inputs, labels):
    scaling = Scaling(np.float32(0), np.float32(1))
    return Samples(np.asarray(inputs, np.float32), np.asarray(labels, np.int64), scaling)


def noise(count, shape=(5,)):
    rng = np.random.default_rng(0)
    return unscaled(rng.normal(size=(count, *shape)), rng.integers(3, size=count))


def trainer_of(name, count, **options):
    model = build_model(name, SHAPES[name], 3, seed=0)
    return Trainer(model, noise(count, SHAPES[name]), **options), get_weights(model)


def two_weights(inputs, labels):
    """Two classes, whose logits are the input times one weight each."""
    return Trainer(nn.Linear(1, 2, bias=False), unscaled([[x] for x in inputs], labels))


def weights_of(first, second):
    return {"weight": np.array([[first], [second]], np.float32)}


@pytest.mark.parametrize("name", ["mlp", "lenet", "cnn1d"])
@pytest.mark.parametrize(("momentum", "weight_decay"), [(0, 0), (0.9, 0), (0.5, 0.1)])
@pytest.mark.slow
def test_training_agrees_with_torchs_own_sgd(name, momentum, weight_decay):
    trainer, start = trainer_of(name, 12)
    training = Training(
        epochs=4, batch_size=12, learning_rate=0.05, momentum=momentum, weight_decay=weight_decay
    )
    trained, metrics = trainer.train(start, training, seed=0)

    model = build_model(name, SHAPES[name], 3, seed=0).cpu().train()
    sgd = torch.optim.SGD(model.parameters(), 0.05, momentum, weight_decay=weight_decay)
    inputs, labels = map(torch.from_numpy, trainer.samples.batch(np.arange(12)))
    losses = []
    for _ in range(4):
        sgd.zero_grad()
        loss = nn.functional.cross_entropy(model(inputs), labels)
        loss.backward()
        sgd.step()
        losses.append(loss.item())
    for key, expected in get_weights(model).items():
        np.testing.assert_allclose(trained[key], expected, atol=1e-4, err_msg=key)
    assert metrics.loss == pytest.approx(np.mean(losses), rel=1e-3)
    assert metrics.samples_seen == 48


@pytest.mark.parametrize(("mu", "moved"), [(0, 0.768941), (0.4, 0.568941)])
def test_fedprox_pulls_toward_the_global_model(mu, moved):
    # Step 1 moves the first weight by 1/2. Step 2 adds 1 / (1 + e) = 0.268941, less mu x 1/2.
    training = Training(epochs=2, learning_rate=1, momentum=0, proximal_mu=mu)
    trainer = two_weights([1], [0])
    for start in (3, -2):  # The second call must pull toward its own model, not the first's.
        trained, _ = trainer.train(weights_of(start, start), training, seed=0)
        assert trained["weight"].ravel() == pytest.approx([start + moved, start - moved], abs=1e-5)


def test_the_mean_rms_and_initial_losses_are_reported():
    # The classes get the probabilities 3/4 and 1/4, and each has one sample.
    losses = np.array([math.log(4 / 3), math.log(4)])
    trainer, start = two_weights([1, 1], [0, 1]), weights_of(math.log(3), 0)
    _, metrics = trainer.train(start, Training(), seed=0)
    assert metrics.loss == pytest.approx(losses.mean())
    assert metrics.rms_loss == pytest.approx(math.sqrt((losses**2).mean()))
    assert metrics.loss_before == pytest.approx(losses.mean())
    assert trainer.score(start, 2, 32, seed=0).loss_before == pytest.approx(losses.mean())


@pytest.mark.slow
def test_it_learns_real_digits():
    digits = load("digits", Path("unused"), seed=0)
    model = build_model("mlp", (1, 8, 8), 10, seed=0)
    assert evaluate(model, digits.test).accuracy < 0.3
    trained, _ = Trainer(model, digits.train).train(get_weights(model), Training(epochs=5), seed=0)
    set_weights(model, trained)
    assert evaluate(model, digits.test).accuracy > 0.9


@pytest.mark.slow
def test_the_result_depends_on_the_weights_and_the_seed_alone():
    trainer, start = trainer_of("cnn1d", 20)
    kept = {name: value.copy() for name, value in start.items()}
    first, other, again = (trainer.train(start, Training(batch_size=4), s)[0] for s in (1, 2, 1))
    np.testing.assert_equal(again, first)
    assert not np.array_equal(other["output.weight"], first["output.weight"])
    np.testing.assert_equal(start, kept)


@pytest.mark.parametrize("name", ["mlp", "lenet", "cnn1d"])
@pytest.mark.parametrize("count", [1, 7, 8, 9])
@pytest.mark.slow
def test_a_shard_of_about_one_batch_is_trained_whole(name, count):
    trainer, start = trainer_of(name, count)
    trained, metrics = trainer.train(start, Training(epochs=2, batch_size=8), seed=0)
    assert metrics.samples_seen == 2 * count
    assert all(np.isfinite(value).all() for value in trained.values())
    assert not np.array_equal(trained["output.weight"], start["output.weight"])
    assert trainer.score(start, 1, 8, seed=0).samples_seen == min(count, 8)
    assert trainer.calibrate(Training(batch_size=8)) > 0


@pytest.mark.parametrize("name", ["mlp", "cnn1d"])
def test_an_empty_shard_changes_nothing(name):
    trainer, start = trainer_of(name, 0)
    trained, metrics = trainer.train(start, Training(), seed=0)
    np.testing.assert_equal(trained, start)
    assert (metrics.samples_seen, metrics.loss, metrics.loss_before) == (0, None, None)
    assert trainer.score(start, 2, 8, seed=0).loss_before is None
    assert trainer.calibrate(Training()) == 0


def test_batchnorms_buffers_follow_training_and_travel_with_the_weights():
    model = nn.Sequential(nn.BatchNorm1d(1), nn.Linear(1, 2))
    trainer, start = Trainer(model, unscaled([[1], [3]], [0, 1])), get_weights(model)
    for _ in range(2):
        trained, _ = trainer.train(start, Training(), seed=0)
        # A tenth of the way from (0, 1) to the batch's (2, 2). The scoring before adds nothing.
        assert trained["0.running_mean"] == pytest.approx([0.2])
        assert trained["0.running_var"] == pytest.approx([1.1])
        assert trained["0.num_batches_tracked"] == 1


@pytest.mark.slow
def test_batchnorm_copes_with_one_sample_of_one_pixel():
    trainer, start = trainer_of("resnet18", 1)
    trained, metrics = trainer.train(start, Training(), seed=0)
    assert math.isfinite(metrics.loss)
    np.testing.assert_equal(trained["norm.running_var"], start["norm.running_var"])


@pytest.mark.slow
def test_a_slowed_device_is_measured_as_slow():
    free, start = trainer_of("mlp", 40)
    slowed, _ = trainer_of("mlp", 40, samples_per_second=400)
    training = Training(epochs=2, batch_size=8)
    trained, metrics = slowed.train(start, training, seed=0)
    assert metrics.compute_s >= 80 / 400
    assert slowed.score(start, 5, 8, seed=0).compute_s >= 40 / 400 / 3
    assert slowed.calibrate(training) >= 1 / 400
    np.testing.assert_equal(trained, free.train(start, training, seed=0)[0])


def test_a_stop_ends_the_wait_of_a_slowed_device():
    trainer, start = trainer_of("mlp", 40, samples_per_second=0.001)  # a batch takes two hours
    stop = threading.Event()
    trainer.model.register_forward_hook(lambda *_: threading.Timer(0.05, stop.set).start())
    _, metrics = trainer.train(start, Training(batch_size=8), 0, stop, score_first=False)
    assert metrics.samples_seen == 8


def test_calibrating_leaves_the_model_as_it_was():
    trainer, start = trainer_of("cnn1d", 20)
    assert trainer.calibrate(Training()) > 0
    np.testing.assert_equal(get_weights(trainer.model), start)


@pytest.mark.parametrize("speed", [0, -1, math.nan])
def test_a_speed_must_be_above_zero(speed):
    with pytest.raises(ValueError, match="must be above 0"):
        trainer_of("mlp", 1, samples_per_second=speed)


@pytest.mark.parametrize(("samples", "seen"), [(3, 4), (7, 7), (10, 10), (25, 25), (21, 24)])
def test_a_sample_budget_cycles_through_the_shard_and_ends_on_a_whole_batch(samples, seen):
    trainer = Trainer(nn.Linear(1, 2), unscaled([[1]] * 10, [0, 1] * 5))
    _, metrics = trainer.train(
        get_weights(trainer.model), Training(batch_size=4), 0, samples=samples
    )
    assert metrics.samples_seen == seen


@pytest.mark.parametrize(("time_limit_s", "seen"), [(1e-9, 32), (1000, 320)])
def test_a_time_limit_ends_training_after_one_batch_at_least(time_limit_s, seen):
    trainer, start = trainer_of("mlp", 320)
    trained, metrics = trainer.train(start, Training(), 0, None, False, time_limit_s=time_limit_s)
    assert metrics.samples_seen == seen and metrics.loss_before > 0
    assert all((trained[name] != start[name]).any() for name in start)
