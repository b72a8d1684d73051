"""Fixes the ranges of a model's quantization observers, which an ONNX graph cannot update."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn


@contextmanager
def fixed_observers(model: nn.Module) -> Iterator[None]:
    """Meanwhile, observers record nothing, and fake quantization uses the ranges from training."""
    forwards = {
        layer: _fixed_forward(layer)
        for layer in model.modules()
        if hasattr(layer, "calculate_qparams")
    }
    for layer, forward in forwards.items():
        vars(layer)["forward"] = forward
    try:
        yield
    finally:
        for layer in forwards:
            del vars(layer)["forward"]


@torch.no_grad()
def _fixed_forward(layer: Any) -> Callable[[Tensor], Tensor]:
    if not getattr(layer, "fake_quant_enabled", False):
        return lambda values: values
    scale, zero_point = layer.scale.clone(), layer.zero_point
    if layer.observer_enabled:
        scale, zero_point = layer.calculate_qparams()
    lowest, highest = layer.quant_min - zero_point.float(), layer.quant_max - zero_point.float()
    axis = getattr(layer, "ch_axis", -1)

    def quantized(values: Tensor) -> Tensor:
        shape = [-1 if each == axis % values.ndim else 1 for each in range(values.ndim)]
        step, low, high = (each.reshape(shape) for each in (scale, lowest, highest))
        result: Tensor = torch.minimum(torch.maximum((values / step).round(), low), high) * step
        return result

    return quantized
