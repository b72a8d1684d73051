"""A user's own model, `file.py:build`, and the tensors of any model that do not train."""

import inspect
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from fedflock_common.config.settings import unknown
from fedflock_common.config.user_code import load_object
from fedflock_common.errors import InputError


def build_own_model(reference: str, shape: tuple[int, ...], outputs: int, seed: int) -> nn.Module:
    """On the CPU. It has run once, so that a model that does not fit is refused now."""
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
        _try_out(name, model.cpu(), shape, outputs)  # this also gives lazy layers their weights
        _try_training(name, model, shape)
    return model


@torch.no_grad()
def _try_out(name: str, model: nn.Module, shape: tuple[int, ...], outputs: int) -> None:
    try:
        result = model.eval()(torch.zeros(2, *shape))
    except Exception as error:
        raise InputError(
            f"{name} cannot take a float32 batch of samples of shape {shape}: {error}"
        ) from error
    allowed = [(2, outputs), (2,)] if outputs == 1 else [(2, outputs)]
    if not isinstance(result, Tensor) or tuple(result.shape) not in allowed:
        got = tuple(result.shape) if isinstance(result, Tensor) else type(result).__name__
        raise InputError(f"{name} gives {got} for 2 samples, and the data calls for {allowed[0]}")
    for key, value in model.state_dict().items():
        if not isinstance(value, Tensor) or value.dtype == torch.bfloat16 or value.is_complex():
            raise InputError(f"{name}: {key} cannot be exchanged; make it a float32 tensor")


def _try_training(name: str, model: nn.Module, shape: tuple[int, ...]) -> None:
    kept = [buffer.clone() for buffer in model.buffers()]
    try:
        with torch.enable_grad():
            total = model.train()(torch.zeros(2, *shape)).sum()
            if parameters := [each for each in model.parameters() if each.requires_grad]:
                torch.autograd.grad(total, parameters, allow_unused=True)
    except Exception as error:
        raise InputError(f"{name} runs, but cannot be trained: {error}") from error
    with torch.no_grad():
        for buffer, value in zip(model.buffers(), kept, strict=False):
            buffer.copy_(value)


def freeze(model: nn.Module, layers: Sequence[str]) -> frozenset[str]:
    """Stop `layers` from training. Returns the name of every tensor that never changes."""
    state = model.state_dict(keep_vars=True)
    frozen: set[str] = set()
    for layer in layers:
        if not (inside := {name for name in state if f"{name}.".startswith(f"{layer}.")}):
            known = (name for name, _ in model.named_modules() if name)
            raise InputError(f"freeze: {unknown('layer', layer, known)}")
        frozen |= inside
    for name in frozen:
        state[name].requires_grad_(False)
    for name, tensor in state.items():
        if isinstance(tensor, nn.Parameter):
            fixed = not tensor.requires_grad
        else:  # an attention mask holds infinities, which no update may
            fixed = not bool(tensor.isfinite().all())
        if fixed:
            frozen.add(name)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("the model has nothing left to train: every parameter is frozen")
    return frozenset(frozen)
