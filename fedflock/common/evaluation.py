"""How well a model does on samples that it did not train on."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from fedflock.common.datasets.samples import Indices, Samples
from fedflock.common.errors import InputError

_BATCH_SIZE = 128


@dataclass(frozen=True)
class Score:
    accuracy: float
    loss: float
    """The mean cross-entropy."""


def batch_tensors(
    samples: Samples, indices: Indices, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Inputs and labels, ready for a model on `device`."""
    inputs, labels = samples.batch(indices)
    return torch.from_numpy(inputs).to(device), torch.from_numpy(labels).to(device)


@torch.inference_mode()
def evaluate(model: nn.Module, samples: Samples) -> Score:
    """Score `model` on all of `samples`. Its weights and buffers do not change."""
    if not len(samples):
        raise InputError("there are no samples to evaluate the model on")
    model.eval()
    device = next(model.parameters()).device
    correct, loss = 0, 0.0
    for start in range(0, len(samples), _BATCH_SIZE):
        indices = np.arange(start, min(start + _BATCH_SIZE, len(samples)))
        inputs, labels = batch_tensors(samples, indices, device)
        logits = model(inputs)
        correct += int((logits.argmax(1) == labels).sum())
        loss += float(cross_entropy(logits, labels, reduction="sum"))
    return Score(correct / len(samples), loss / len(samples))
