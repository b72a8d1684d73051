import numpy as np
import pytest

from fedflock_server.aggregation.whitened import Whitened


def step_of(delta, **options):
    optimizer = Whitened(**{"momentum": 0} | options)
    return optimizer.step({"w": np.zeros_like(delta)}, {"w": delta}, {})[0]["w"]


@pytest.mark.parametrize("shape", [(4, 30), (30, 4), (4, 2, 3, 5)])
@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_singular_values_are_evened_out_and_directions_and_norm_are_kept(shape, scale):
    rng, rows = np.random.default_rng(0), shape[0]
    left, _, right = np.linalg.svd(rng.normal(size=(rows, 120 // rows)), full_matrices=False)
    values = np.array([4, 2, 1, 1])
    delta = (scale * (left * values) @ right).astype(np.float32).reshape(shape)
    step = step_of(delta, whitening=1).reshape(rows, -1).astype(float) / scale
    assert left.T @ step @ right.T == pytest.approx(np.eye(4) * np.sqrt(22 / 4), abs=0.04)
    assert np.linalg.norm(step) == pytest.approx(np.linalg.norm(values), rel=1e-5)


def test_a_large_matrix_keeps_its_norm_and_rows_that_did_not_change():
    delta = np.random.default_rng(0).normal(size=(300, 400)).astype(np.float32)
    delta[:150] = 0
    step = step_of(delta)
    assert np.abs(step[:150]).max() < 1e-4
    assert np.linalg.norm(step) == pytest.approx(np.linalg.norm(delta), rel=1e-4)


@pytest.mark.parametrize(
    "delta", [np.arange(5.0), np.array(2.0), np.zeros((3, 3)), np.ones((0, 3))]
)
def test_vectors_and_empty_updates_stay_as_they_are(delta):
    assert np.array_equal(step_of(delta), delta)


def test_momentum_is_nesterovs():
    optimizer, model, state, path = Whitened(learning_rate=2), {"b": np.zeros(1)}, {}, []
    for _ in range(3):
        model, state = optimizer.step(model, {"b": model["b"] + 1}, state)
        path.append(model["b"].item())
    assert path == [3, 6.5, 10.25]
