"""Runs `fedflock` with LeNet compiled for this CPU: python -m benchmarks.quick_lenet ...

The long studies spend nearly all their time in SGD steps so small that PyTorch's overhead outweighs
them. The compiled steps differ from PyTorch's only by rounding. It needs gcc.
"""

import ctypes
import math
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
_torch_forward, _torch_run_steps = LeNet.forward, Trainer._run_steps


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
    """Return views of the parameters, with each kernel's input channel as its last axis."""
    arrays = [parameter.detach().numpy() for parameter in net.parameters()]
    return [each.transpose(0, 2, 3, 1) if each.ndim == 4 else each for each in arrays]


class _ForwardPass:
    """One forward pass of the compiled LeNet, with the activations that its gradients need."""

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

    def gradients(self, output_grads: np.ndarray) -> list[np.ndarray]:
        parameters, dense = self._parameters, []
        for layer in (8, 6, 4):
            dense = [output_grads.T @ self._inputs[layer], output_grads.sum(0), *dense]
            output_grads = (output_grads @ parameters[layer]) * (self._inputs[layer] > 0)
        conv_grads = [np.zeros(each.shape, np.float32) for each in parameters[:4]]
        given = self._traces, self._inputs[4], output_grads, parameters[2]
        _call(self._library.backward, len(output_grads), *given, *conv_grads)
        return conv_grads + dense


def forward(net: LeNet, images: torch.Tensor) -> torch.Tensor:
    if torch.is_grad_enabled() or images.shape[1:] not in _SHAPES or not images.is_cpu:
        return _torch_forward(net, images)
    return torch.from_numpy(_ForwardPass(_parameters(net), images.numpy()).logits)


def run_steps(trainer: Trainer, batches, training) -> WorkMetrics:
    settings = (training.optimizer, training.weight_decay, trainer.objective.loss, trainer.frozen)
    if not (
        isinstance(trainer.model, LeNet)
        and trainer.model.conv1.weight.is_cpu
        and trainer.samples.shape in _SHAPES
        and settings == ("sgd", 0, "cross_entropy", frozenset())
    ):
        return _torch_run_steps(trainer, batches, training)
    parameters, seen = _parameters(trainer.model), []
    global_values, velocities = (
        [make(each) for each in parameters] for make in (np.copy, np.zeros_like)
    )
    for indices in batches:
        images, labels = trainer.samples.batch(indices)
        step, true_class = _ForwardPass(parameters, images), (np.arange(len(labels)), labels)
        logits = step.logits - step.logits.max(1, keepdims=True)
        logits -= np.log(np.exp(logits).sum(1, keepdims=True))
        seen.append(-logits[true_class])
        output_grads = np.exp(logits)
        output_grads[true_class] -= 1
        gradients = step.gradients(output_grads / len(labels))
        if training.proximal_mu:
            for gradient, value, start in zip(gradients, parameters, global_values, strict=True):
                gradient += training.proximal_mu * (value - start)
        if most := training.max_gradient_norm:
            norm = math.sqrt(sum(np.vdot(each, each) for each in gradients))
            gradients = [each * (most / max(norm, most)) for each in gradients]
        for value, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            velocity *= training.momentum
            velocity += gradient
            value -= training.learning_rate * velocity
    if not seen:
        return WorkMetrics()
    all_losses = np.concatenate(seen, dtype=float)
    return WorkMetrics(
        len(all_losses),
        loss=float(all_losses.mean()),
        rms_loss=float(np.sqrt((all_losses**2).mean())),
        loss_before=float(seen[0].mean()),
    )


def install() -> None:
    LeNet.forward, Trainer._run_steps = forward, run_steps


if __name__ in ("__main__", "__mp_main__"):  # the second is how a study's workers import it
    install()
if __name__ == "__main__":
    main()
