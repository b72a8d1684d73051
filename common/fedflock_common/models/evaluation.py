"""Loss functions and model evaluation."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedflock_common.data.datasets.samples import Indices, Samples
from fedflock_common.errors import InputError
from fedflock_common.models.score import MAX_CONFUSION_CLASSES, REGRESSION_LOSSES, Loss, Score

_BATCH_SIZE = 128
_REGRESSION: dict[str, Callable[..., Tensor]] = {
    "mse": functional.mse_loss,
    "mae": functional.l1_loss,
    "huber": functional.huber_loss,
}


@dataclass(frozen=True)
class Objective:
    """A task's loss function, with the scale of its labels in regression."""

    loss: Loss = "cross_entropy"
    label_deviation: float = 1.0
    """In regression, the model is trained on labels divided by this value."""

    def losses(self, outputs: Tensor, labels: Tensor) -> Tensor:
        """Return one loss for each sample."""
        if self.loss in REGRESSION_LOSSES:
            return _REGRESSION[self.loss](outputs.flatten(), labels, reduction="none")
        entropy = functional.cross_entropy(outputs, labels, reduction="none")
        if self.loss == "focal":  # Lin et al. 2017, with gamma = 2
            return (1 - torch.exp(-entropy)).square() * entropy
        return entropy


CLASSIFICATION = Objective()


def batch_tensors(
    samples: Samples, indices: Indices, device: torch.device
) -> tuple[Tensor, Tensor]:
    inputs, labels = samples.batch(indices)
    return torch.from_numpy(inputs).to(device), torch.from_numpy(labels).to(device)


@torch.no_grad()
def evaluate(model: nn.Module, samples: Samples, objective: Objective = CLASSIFICATION) -> Score:
    """Score `model` on all of `samples`. Its weights and buffers do not change."""
    if not len(samples):
        raise InputError("there are no samples to evaluate the model on")
    model.eval()
    device = next(model.parameters()).device
    regression = objective.loss in REGRESSION_LOSSES
    loss_sum, predictions = 0.0, []
    for start in range(0, len(samples), _BATCH_SIZE):
        indices = np.arange(start, min(start + _BATCH_SIZE, len(samples)))
        inputs, labels = batch_tensors(samples, indices, device)
        outputs = model(inputs)
        loss_sum += float(objective.losses(outputs, labels).sum())
        predictions.append(outputs.flatten() if regression else outputs.argmax(1))
    if len(readable := samples.readable()) < len(samples):  # others took the lost files' places
        return evaluate(model, readable, objective)
    predicted, truth = torch.cat(predictions).cpu().numpy(), samples.labels
    if regression:
        errors = (predicted.astype(np.float64) - truth) * objective.label_deviation
        return Score(
            len(samples),
            loss_sum,
            squared_error_sum=float(np.square(errors).sum()),
            label_sum=float(truth.sum(dtype=np.float64)),
            label_square_sum=float(np.square(truth, dtype=np.float64).sum()),
        )
    classes, confusion = outputs.shape[1], []
    if classes <= MAX_CONFUSION_CLASSES:
        confusion = np.bincount(truth * classes + predicted, minlength=classes**2).tolist()
    seen, correct = (
        tuple(np.bincount(each, minlength=classes).tolist())
        for each in (truth, truth[predicted == truth])
    )
    return Score(len(samples), loss_sum, seen, correct, confusion=tuple(confusion))
