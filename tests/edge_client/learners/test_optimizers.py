import copy
import subprocess
import sys

import pytest
import torch
from torch import nn

from fedflock_client.learners.optimizers import Optimizer
from fedflock_common.models.training import Training

STEPS = 5


class Branching(nn.Module):
    """One layer gets a gradient on every step, one on every other step, and one never."""

    def __init__(self):
        super().__init__()
        self.always, self.sometimes, self.never = (nn.Linear(40, 3) for _ in range(3))

    def forward(self, step):
        inputs = torch.linspace(-1, step, 40)
        return (self.always(inputs) + (0 if step % 2 else self.sometimes(inputs))).square().mean()


def gradients(model, step):
    return torch.autograd.grad(model(step), list(model.parameters()), materialize_grads=True)


def trained_copy(model, training):
    model = copy.deepcopy(model)
    optimizer = Optimizer(list(model.parameters()), training)
    for step in range(STEPS):
        optimizer.step(model(step))
    return model.state_dict()


@pytest.mark.parametrize("momentum", [0, 0.9])
@pytest.mark.parametrize("decay", [0, 0.01])
@pytest.mark.parametrize("mu", [0, 0.1])
def test_sgd_rounds_exactly_as_the_first_release_did(momentum, decay, mu):
    model = Branching()
    training = Training(learning_rate=0.003, momentum=momentum, weight_decay=decay, proximal_mu=mu)
    trained = trained_copy(model, training)

    values = [parameter.detach() for parameter in model.parameters()]
    state = [(value, value.clone(), torch.zeros_like(value)) for value in values]
    for step in range(STEPS):
        for (value, start, velocity), gradient in zip(state, gradients(model, step), strict=True):
            velocity.mul_(momentum).add_(gradient.add(value - start, alpha=mu))
            value.add_(velocity.add_(value, alpha=decay), alpha=-0.003)
    torch.testing.assert_close(trained, model.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(("name", "kind"), [("adam", "Adam"), ("adamw", "AdamW")])
def test_adam_equals_torchs_optimizer_class(name, kind):
    model = Branching()
    trained = trained_copy(model, Training(optimizer=name, momentum=0.8, weight_decay=0.01))

    reference = getattr(torch.optim, kind)(model.parameters(), 1e-3, (0.8, 0.999), 1e-8, 0.01)
    for step in range(STEPS):
        for parameter, gradient in zip(model.parameters(), gradients(model, step), strict=True):
            parameter.grad = gradient
        reference.step()
    torch.testing.assert_close(trained, model.state_dict(), rtol=0, atol=0)


@pytest.mark.slow
def test_no_optimizer_imports_torchs_compiler():
    program = """
import sys, torch
from fedflock_client.learners.optimizers import Optimizer
from fedflock_common.models.training import Training
weight = torch.nn.Parameter(torch.ones(1))
for name in ("sgd", "adam", "adamw"):
    Optimizer([weight], Training(optimizer=name)).step(weight.sum())
print("torch._dynamo" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "False\n"


@pytest.mark.parametrize("most", [0.1, 1000])
def test_gradients_are_clipped_as_torch_clips_them(most):
    model = Branching()
    ours = trained_copy(model, Training(max_gradient_norm=most))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for step in range(STEPS):
        for parameter, gradient in zip(model.parameters(), gradients(model, step), strict=True):
            parameter.grad = gradient.clone()
        nn.utils.clip_grad_norm_(model.parameters(), most)
        optimizer.step()
    torch.testing.assert_close(ours, model.state_dict())
