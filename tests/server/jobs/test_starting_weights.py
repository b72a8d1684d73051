"""A warm start matches classes and columns by name."""

import numpy as np
import pytest
import torch
from torch import nn

from fedflock_common.data.own_data.layout import Feature, Layout
from fedflock_common.models.builtin import get_weights, set_weights
from fedflock_server.jobs.starting_weights import StartingWeights

MODELS = {
    "linear": nn.Linear,
    "square": lambda i, o: nn.Sequential(
        nn.Linear(i, 3), nn.Tanh(), nn.Linear(3, 3), nn.Tanh(), nn.Linear(3, o)
    ),
    "normalised": lambda i, o: nn.Sequential(
        nn.BatchNorm1d(i), nn.Linear(i, 8), nn.Tanh(), nn.Linear(8, o), nn.BatchNorm1d(o)
    ),
}


def layout(columns, classes):
    features, size = [Feature(name=name) for name in columns], len(columns)
    scaling = {"mean": [0] * size, "deviation": [1] * size}
    return Layout(kind="table", shape=(size,), columns=features, classes=list(classes), **scaling)


def answers(network, columns, classes):
    values = {"a": 0.5, "b": -1.0, "c": 2.0, "d": 3.0}
    outputs = network.eval()(torch.tensor([[values[name.lower()] for name in columns]]))
    return dict(zip(classes.lower(), outputs[0].tolist(), strict=True))


def warm_started(build, columns, classes):
    torch.manual_seed(0)
    old, new = build(3, 3), build(len(columns), len(classes))
    old.train()(torch.randn(8, 3) * torch.tensor([1, 2, 3]))  # BatchNorm gets uneven statistics
    start = StartingWeights(get_weights(old), "old", layout("abc", "xyz"))
    set_weights(new, start.applied_to("t", new, get_weights(new), layout(columns, classes)))
    return old, new


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize(
    ("columns", "classes"),
    [
        ("abc", "zxy"),
        ("CAB", "xyz"),
        ("bca", "YXZ"),
        ("dcba", "wzyx"),
        ("abc", "zx"),
        ("abc", "wxy"),
    ],
)
def test_each_known_class_keeps_its_output(model, columns, classes):
    old, new = warm_started(MODELS[model], columns, classes)
    before, after = answers(old, "abc", "xyz"), answers(new, columns, classes)
    known = before.keys() & after.keys()
    assert {c: after[c] for c in known} == pytest.approx({c: before[c] for c in known}, abs=1e-5)


def test_unrelated_classes_take_the_tensors_as_they_are():
    old, new = warm_started(nn.Linear, "abc", "uvw")
    np.testing.assert_equal(get_weights(new), get_weights(old))


def test_a_model_that_cannot_be_rearranged_is_named(caplog):
    def convolution(_, outputs):
        return nn.Sequential(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, outputs, 3), nn.Flatten())

    warm_started(convolution, "cab", "xyz")
    assert "list `columns` as 'a', 'b', 'c'" in caplog.text
