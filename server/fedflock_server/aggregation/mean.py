"""The weighted mean of models (FedCSGA Eq. 8, A-CoDa Eqs. 15 and 16), one model at a time."""

import math
from collections.abc import Iterable

import numpy as np

from fedflock_common.tensors.weights import Weights

_BLOCK = 1 << 16
"""Values at a time: they stay in the cache, and no second copy of a tensor is made."""


def weighted_mean(base: Weights, shares: Iterable[tuple[float, Weights]]) -> Weights:
    """`shares` sum to 1, or are none, and then `base` stands. Buffers count like parameters."""
    sums: Weights = {}
    for share, weights in shares:
        _add(sums, share, weights)
        del weights  # before the next is read
    if not sums:
        return base
    return {
        name: np.asarray(sums[name] if like.dtype.kind == "f" else np.rint(sums[name]), like.dtype)
        for name, like in base.items()
    }


def _add(sums: Weights, share: float, weights: Weights) -> None:
    for name, tensor in weights.items():
        if name not in sums:  # float64 for BatchNorm's counter
            sums[name] = np.zeros(tensor.shape, np.promote_types(tensor.dtype, np.float32))
        total, values = sums[name].reshape(-1), tensor.reshape(-1)
        for start in range(0, len(total), _BLOCK):
            block = slice(start, start + _BLOCK)
            total[block] += np.multiply(values[block], share, dtype=total.dtype)


def clip(weights: Weights, base: Weights, limit: float) -> Weights:
    """Move `weights` towards `base` until they are at most `limit` away."""
    deltas = {
        name: np.subtract(tensor, base[name], dtype=np.float64)
        for name, tensor in weights.items()
        if tensor.dtype.kind == "f"
    }
    norm = math.sqrt(sum(float(np.square(delta).sum()) for delta in deltas.values()))
    if norm <= limit:
        return weights
    return weights | {
        name: np.asarray(base[name] + delta * (limit / norm), base[name].dtype)
        for name, delta in deltas.items()
    }
