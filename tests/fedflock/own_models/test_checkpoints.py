"""`weights` takes checkpoints as common trainers save them."""

import argparse
import collections
import enum
from pathlib import PurePosixPath

import numpy as np
import pytest
import safetensors.torch
import torch

from fedflock_common.errors import InputError
from fedflock_common.models.builtin import get_weights
from fedflock_server.jobs.starting_weights import read_weights
from tests.fedflock.own_models import zoo


class AttributeDict(dict):
    pass


class Mode(enum.Enum):
    MAX = "max"


class Touch:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


EXTRAS = {
    "epoch": 3,
    "args": argparse.Namespace(lr=0.1, data=PurePosixPath("data"), mode=Mode.MAX),
    "hyper_parameters": AttributeDict(width=8),
    "best": np.float64(0.9),
    "history": collections.defaultdict(list, loss=[np.zeros(3)]),
    "optimizer": {"state": {0: {"exp_avg": torch.zeros(8, 6)}}, "param_groups": [{"lr": 0.1}]},
}


def under(prefix, state):
    return {prefix + name: tensor for name, tensor in state.items()}


def zeroed(state):
    return {name: torch.zeros_like(tensor) for name, tensor in state.items()}


def started(path, model):
    start = read_weights(path.name, path.parent)
    return start.applied_to("t", model, get_weights(model), None)


FORMS = {
    "DataParallel": lambda state: under("module.", state),
    "Opacus": lambda state: under("_module.", state),
    "compiled and parallel": lambda state: under("module._orig_mod.", state),
    "compiled layers": lambda state: {n.replace(".", "._orig_mod."): t for n, t in state.items()},
    "Lightning": lambda state: {"state_dict": under("model.", state), **EXTRAS},
    "tutorial": lambda state: {"model_state_dict": state, **EXTRAS},
    "with an average": lambda state: {"ema": zeroed(state), "net": under("module.", state)},
    "a tuple": lambda state: (state, EXTRAS["optimizer"]),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_wrapped_state_dict_is_found(tmp_path, form):
    trained = zoo.plain((6,), 2)
    torch.save(FORMS[form](trained.state_dict()), tmp_path / "start.ckpt")
    weights = started(tmp_path / "start.ckpt", zoo.plain((6,), 2))
    np.testing.assert_equal(weights, get_weights(trained))


def test_a_model_that_wraps_the_saved_one_takes_its_weights(tmp_path):
    torch.save((trained := zoo.plain((6,), 2)).state_dict(), tmp_path / "start.pt")
    weights = started(tmp_path / "start.pt", torch.nn.ModuleDict({"net": zoo.plain((6,), 2)}))
    np.testing.assert_equal(weights, under("net.", get_weights(trained)))


def test_a_tied_tensor_that_is_stored_once_is_taken(tmp_path, caplog):
    caplog.set_level("INFO")
    safetensors.torch.save_model(trained := zoo.Tied((6,), 2), tmp_path / "start.safetensors")
    weights = started(tmp_path / "start.safetensors", zoo.Tied((6,), 2))
    np.testing.assert_equal(weights, get_weights(trained))
    assert "anew" not in caplog.text


@pytest.mark.parametrize(
    ("form", "message"),
    [
        (lambda s: {"student": s, "teacher": zeroed(s)}, "under both 'student.' and 'teacher.'"),
        (lambda s: {"net": {"fc": s["0.bias"]}}, r"It holds 'net.fc' \(8,\); the model has '0.w"),
    ],
)
def test_an_error_shows_what_the_file_holds(tmp_path, form, message):
    torch.save(form(zoo.plain((6,), 2).state_dict()), tmp_path / "start.pt")
    with pytest.raises(InputError, match=message):
        started(tmp_path / "start.pt", zoo.plain((6,), 2))


def test_nothing_that_a_checkpoint_names_is_called(tmp_path):
    torch.save({"w": torch.ones(1), "x": Touch(tmp_path / "called")}, tmp_path / "start.pt")
    assert read_weights("start.pt", tmp_path).tensors.keys() == {"w"}
    assert not (tmp_path / "called").exists()


@pytest.mark.parametrize("version", ["2.2.2", "2.5.0a0+872d972e41.nv24.08", "2.6.0a0+df5bbc0"])
def test_a_torch_that_cannot_unpickle_safely_reads_only_safetensors(tmp_path, monkeypatch, version):
    torch.save({"w": torch.ones(1)}, tmp_path / "start.pt")
    safetensors.torch.save_file({"w": torch.ones(1)}, tmp_path / "start.safetensors")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
    with pytest.raises(InputError, match="CVE-2025-32434"):
        read_weights("start.pt", tmp_path)
    assert read_weights("start.safetensors", tmp_path).tensors.keys() == {"w"}
