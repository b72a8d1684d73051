"""Bounding the L2 norm of an update, before any rule aggregates it."""

import math

import numpy as np

from fedflock_common.tensors.weights import Weights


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
