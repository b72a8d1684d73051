"""One step of local training. Each round starts with a new optimiser."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fedflock_common.models.training import Training


class Optimizer:
    def __init__(self, parameters: list[nn.Parameter], training: Training) -> None:
        self._training, self._parameters = training, parameters
        self._values = [parameter.detach() for parameter in parameters]
        self._anchors = [value.clone() for value in self._values] if training.proximal_mu else []
        self._adam: torch.optim.Optimizer | None = None
        if training.optimizer == "sgd":
            self._velocities = [torch.zeros_like(value) for value in self._values]
        else:
            kind = torch.optim.Adam if training.optimizer == "adam" else torch.optim.AdamW
            self._adam = kind(
                self._values,
                training.learning_rate,
                betas=(training.momentum, 0.999),
                weight_decay=training.weight_decay,
            )

    def step(self, loss: Tensor) -> None:
        gradients: Sequence[Tensor]
        gradients = torch.autograd.grad(loss, self._parameters, materialize_grads=True)
        if self._anchors:  # FedProx
            drift = torch._foreach_sub(self._values, self._anchors)
            gradients = torch._foreach_add(gradients, drift, alpha=self._training.proximal_mu)
        if self._adam is None:
            self._descend(gradients)
            return
        for value, gradient in zip(self._values, gradients, strict=True):
            value.grad = gradient
        self._adam.step()

    def _descend(self, gradients: Sequence[Tensor]) -> None:
        """torch.optim.SGD's rule, without the seconds that its first use imports for."""
        training, values, velocities = self._training, self._values, self._velocities
        torch._foreach_mul_(velocities, training.momentum)
        torch._foreach_add_(velocities, tuple(gradients))
        if training.weight_decay:
            torch._foreach_add_(velocities, values, alpha=training.weight_decay)
        torch._foreach_add_(values, velocities, alpha=-training.learning_rate)
