"""`fedflock`, with LeNet's arithmetic compiled for this CPU: python -m benchmarks.quick_lenet ...

The long studies spend nearly all their time in SGD steps so small that PyTorch's overhead outweighs
them. These are the same steps, and differ only by rounding. It needs gcc.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np
import torch

from fedflock.cli import main
from fedflock_client.learners.trainer import Trainer
from fedflock_common.models.builtin import LeNet
from fedflock_common.models.training import WorkMetrics

_SHAPES = {(1, 28, 28), (3, 32, 32)}
_plain_forward, _plain_descend = LeNet.forward, Trainer._descend


@cache
def _library(channels: int, side: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/lenet.so"
        flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-DC={channels}", f"-DS={side}"]
        subprocess.run(["gcc", *flags, source, "-o", built], check=True)
        return ctypes.CDLL(built)


def _call(function, count: int, *arrays: np.ndarray) -> None:
    function(count, *(ctypes.c_void_p(array.ctypes.data) for array in arrays))


def _parameters(net: LeNet) -> list[np.ndarray]:
    """Views of the network's own memory, where a kernel's input channel comes last."""
    arrays = [parameter.detach().numpy() for parameter in net.parameters()]
    return [each.transpose(0, 2, 3, 1) if each.ndim == 4 else each for each in arrays]


class _Pass:
    def __init__(self, parameters: list[np.ndarray], images: np.ndarray) -> None:
        count, channels, side, _ = images.shape
        self._library, self._parameters = _library(channels, side), parameters
        trace_bytes = ctypes.c_int.in_dll(self._library, "trace_bytes").value
        self._traces = np.empty(count * trace_bytes, np.uint8)
        x = np.empty((count, parameters[4].shape[1]), np.float32)
        images = np.ascontiguousarray(images)
        _call(self._library.forward, count, self._traces, x, images, *parameters[:4])
        self._inputs = {}
        for layer in (4, 6, 8):
            self._inputs[layer] = x = np.maximum(x, 0)
            x = x @ parameters[layer].T + parameters[layer + 1]
        self.logits = x

    def gradients(self, slopes: np.ndarray) -> list[np.ndarray]:
        parameters, dense = self._parameters, []
        for layer in (8, 6, 4):
            dense = [slopes.T @ self._inputs[layer], slopes.sum(0), *dense]
            slopes = (slopes @ parameters[layer]) * (self._inputs[layer] > 0)
        stages = [np.zeros(each.shape, np.float32) for each in parameters[:4]]
        given = self._traces, self._inputs[4], slopes, parameters[2]
        _call(self._library.backward, len(slopes), *given, *stages)
        return stages + dense


def forward(net: LeNet, images: torch.Tensor) -> torch.Tensor:
    if torch.is_grad_enabled() or images.shape[1:] not in _SHAPES or not images.is_cpu:
        return _plain_forward(net, images)
    return torch.from_numpy(_Pass(_parameters(net), images.numpy()).logits)


def descend(trainer: Trainer, batches, training) -> WorkMetrics:
    usual = (training.optimizer, training.weight_decay, trainer.objective.loss, trainer.frozen)
    if not (
        isinstance(trainer.model, LeNet)
        and trainer.model.conv1.weight.is_cpu
        and trainer.samples.shape in _SHAPES
        and usual == ("sgd", 0, "cross_entropy", frozenset())
    ):
        return _plain_descend(trainer, batches, training)
    parameters, seen = _parameters(trainer.model), []
    anchors, velocities = ([make(each) for each in parameters] for make in (np.copy, np.zeros_like))
    for indices in batches:
        images, labels = trainer.samples.batch(indices)
        step, right = _Pass(parameters, images), (np.arange(len(labels)), labels)
        logits = step.logits - step.logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        seen.append(-logits[right])
        slopes = np.exp(logits)
        slopes[right] -= 1
        for value, anchor, velocity, gradient in zip(
            parameters, anchors, velocities, step.gradients(slopes / len(labels)), strict=True
        ):
            if training.proximal_mu:
                gradient += training.proximal_mu * (value - anchor)
            velocity *= training.momentum
            velocity += gradient
            value -= training.learning_rate * velocity
    if not seen:
        return WorkMetrics()
    every = np.concatenate(seen, dtype=float)
    return WorkMetrics(
        len(every), loss=float(every.mean()), rms_loss=float(np.sqrt((every**2).mean()))
    )


def install() -> None:
    LeNet.forward, Trainer._descend = forward, descend


if __name__ in ("__main__", "__mp_main__"):  # the second is how a study's workers import it
    install()
if __name__ == "__main__":
    main()
