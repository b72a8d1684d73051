import numpy as np
import pytest

from benchmarks import quick_lenet
from fedflock_client.learners.trainer import Trainer
from fedflock_common.models.builtin import LeNet, build_model, get_weights
from fedflock_common.models.training import Training

pytestmark = pytest.mark.slow


class Noise:
    def __init__(self, shape):
        self.shape = shape
        self._images = np.random.default_rng(0).normal(size=(45, *shape)).astype(np.float32)
        self._images[:, :, :9] = -0.8  # a plain background makes ties in the pools

    def __len__(self):
        return len(self._images)

    def batch(self, indices):
        return self._images[indices], indices % 10


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
@pytest.mark.parametrize(
    "training", [Training(epochs=2), Training(batch_size=8, proximal_mu=0.1, max_gradient_norm=0.3)]
)
def test_the_compiled_steps_match_the_trainers(shape, training, monkeypatch):
    trainer = Trainer(build_model("lenet", shape, 10, seed=0).cpu(), Noise(shape))
    start = get_weights(trainer.model)
    expected, usual = trainer.train(start, training, seed=1)
    monkeypatch.setattr(LeNet, "forward", quick_lenet.forward)
    monkeypatch.setattr(Trainer, "_run_steps", quick_lenet.run_steps)
    monkeypatch.delattr(quick_lenet, "_torch_run_steps")
    monkeypatch.delattr(quick_lenet, "_torch_forward")
    weights, metrics = trainer.train(start, training, seed=1)

    for name, before in start.items():
        moved = expected[name] - before
        np.testing.assert_allclose(weights[name] - before, moved, atol=1e-3 * abs(moved).max())
    for figure in ("samples_seen", "loss", "rms_loss", "loss_before"):
        assert getattr(metrics, figure) == pytest.approx(getattr(usual, figure), rel=1e-5)
