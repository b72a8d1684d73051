"""Models as bytes: safetensors, which holds numbers and cannot hold code."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

from fedflock.common.errors import PeerError
from fedflock.common.text import printable

Weights = dict[str, NDArray[Any]]

MAX_MODEL_BYTES = 2 << 30
MAX_GROWTH = 1000
"""Of a tensor's largest value, in one round."""


def encode(weights: Weights, metadata: dict[str, str] | None = None) -> bytes:
    # safetensors writes an array's memory as it lies, whatever its strides.
    tensors = {name: np.asarray(tensor, order="C") for name, tensor in weights.items()}
    return safetensors.numpy.save(tensors, metadata)


def decode(blob: bytes) -> Weights:
    try:
        return safetensors.numpy.load(blob)
    except (SafetensorError, KeyError, ValueError) as error:  # KeyError: a type numpy lacks
        raise PeerError(f"not a readable set of tensors ({printable(str(error), 200)})") from error


def check_like(weights: Weights, expected: Mapping[str, NDArray[Any]]) -> None:
    """Refuse `weights` unless they match in every name, shape and type."""
    if missing := expected.keys() - weights.keys():
        raise PeerError(f"tensor {min(missing)!r} is missing")
    if extra := weights.keys() - expected.keys():
        raise PeerError(f"tensor {min(extra)[:100]!r} is not part of the model")
    for name, tensor in weights.items():
        like = expected[name]
        if tensor.shape != like.shape:
            raise PeerError(f"tensor {name!r} has shape {tensor.shape}, not {like.shape}")
        if tensor.dtype != like.dtype:
            raise PeerError(f"tensor {name!r} has type {tensor.dtype}, not {like.dtype}")


def check_update(update: Weights, base: Weights) -> None:
    """As `check_like`. Values that have blown up would ruin the mean as surely as a NaN."""
    check_like(update, base)
    for name, tensor in update.items():
        if tensor.dtype.kind != "f" or (peak := _peak(tensor)) <= MAX_GROWTH:
            continue
        if not math.isfinite(peak):
            raise PeerError(f"tensor {name!r} holds NaN or infinity")
        growth = MAX_GROWTH**2 if name.endswith("running_var") else MAX_GROWTH
        if peak > growth * (1 + _peak(base[name])):
            raise PeerError(
                f"tensor {name!r} has blown up to {peak:.1e}; "
                "check the units of its data, or lower learning_rate"
            )


def _peak(tensor: NDArray[Any]) -> float:
    """NaN if there is one. It makes no copy."""
    return float(np.maximum(tensor.max(initial=0), -tensor.min(initial=0)))
