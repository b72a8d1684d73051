"""Builds a user's own model from `file.py:build`, and freezes layers of any model."""

import inspect
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fedflock_common.config.settings import unknown
from fedflock_common.config.user_code import load_object
from fedflock_common.errors import InputError


def build_own_model(reference: str, shape: tuple[int, ...], outputs: int, seed: int) -> nn.Module:
    """Build the model on the CPU and run it once, so that an unsuitable model fails early."""
    try:
        build = load_object(reference, Path())
    except ValueError as error:
        raise InputError(str(error)) from error
    name = Path(reference).name
    if not callable(build) or isinstance(build, nn.Module):
        raise InputError(f"{name} must be a function or class that makes the model")
    arguments = (shape, outputs) if inspect.signature(build).parameters else ()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        try:
            model = build(*arguments)
        except Exception as error:
            raise InputError(
                f"{name} raised {type(error).__name__}: {error}. It takes no arguments, or "
                f"(shape, outputs), which are {shape} and {outputs} here"
            ) from error
        if not isinstance(model, nn.Module):
            raise InputError(f"{name} returned {type(model).__name__}, not a torch.nn.Module")
        _check_forward(name, model.cpu(), shape, outputs)  # this also initialises lazy layers
        _check_backward(name, model, shape)
    return model


@torch.no_grad()
def _check_forward(name: str, model: nn.Module, shape: tuple[int, ...], outputs: int) -> None:
    try:
        result = model.eval()(torch.zeros(2, *shape))
    except Exception as error:
        raise InputError(
            f"{name} cannot take a float32 batch of samples of shape {shape}: {error}"
        ) from error
    allowed = [(2, outputs), (2,)] if outputs == 1 else [(2, outputs)]
    if not isinstance(result, Tensor) or tuple(result.shape) not in allowed:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"{name} gives {got} for 2 samples, and the data needs {allowed[0]}")
    for key, value in model.state_dict().items():
        if not isinstance(value, Tensor) or value.dtype == torch.bfloat16 or value.is_complex():
            raise InputError(f"{name}: {key} cannot be exchanged; make it a float32 tensor")


def _check_backward(name: str, model: nn.Module, shape: tuple[int, ...]) -> None:
    saved_buffers = [buffer.clone() for buffer in model.buffers()]
    try:
        with torch.enable_grad():
            total = model.train()(torch.zeros(2, *shape)).sum()
            if parameters := [each for each in model.parameters() if each.requires_grad]:
                torch.autograd.grad(total, parameters, allow_unused=True)
    except Exception as error:
        raise InputError(f"{name} runs, but cannot be trained: {error}") from error
    with torch.no_grad():
        for buffer, value in zip(model.buffers(), saved_buffers, strict=False):
            buffer.copy_(value)


def freeze(model: nn.Module, layers: Sequence[str]) -> frozenset[str]:
    """Exclude `layers` from training, and return the names of all tensors that never change."""
    state = model.state_dict(keep_vars=True)
    frozen: set[str] = set()
    for layer in layers:
        if not (matching := {name for name in state if f"{name}.".startswith(f"{layer}.")}):
            known = (name for name, _ in model.named_modules() if name)
            raise InputError(f"freeze: {unknown('layer', layer, known)}")
        frozen |= matching
    for name in frozen:
        state[name].requires_grad_(False)
    for name, tensor in state.items():
        if isinstance(tensor, nn.Parameter):
            fixed = not tensor.requires_grad
        else:  # an attention mask contains infinities, which are rejected in an update
            fixed = not bool(tensor.isfinite().all())
        if fixed:
            frozen.add(name)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has nothing left to train: every parameter is frozen")
    return frozenset(frozen)
