"""Count sketches: short vectors whose angles are close to those between whole updates."""

import base64
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fedflock_common.tensors.weights import Weights

SKETCH_SIZE = 512
"""A cosine is then off by about 0.04 near 0, and by far less near 1."""
_BLOCK = 64 * SKETCH_SIZE
# The legacy generator's stream never changes, so saved sketches stay valid under a newer numpy.
_SIGNS = np.random.RandomState(0).randint(2, size=2 * _BLOCK).astype(np.int8) * 2 - 1
_STRIDE = 20_251

Sketch = NDArray[np.float64]


def sketch(weights: Weights, names: Iterable[str]) -> Sketch:
    """A linear function of these tensors. It works a block at a time, and copies no tensor."""
    total, offset = np.zeros(SKETCH_SIZE), 0
    for name in sorted(names):
        values = weights[name].reshape(-1)
        for start in range(0, len(values), _BLOCK):
            block, offset = values[start : start + _BLOCK], (offset + _STRIDE) % _BLOCK
            signed = np.zeros(-(-len(block) // SKETCH_SIZE) * SKETCH_SIZE)
            signed[: len(block)] = block * _SIGNS[offset : offset + len(block)]
            total += np.roll(signed.reshape(-1, SKETCH_SIZE).sum(0), offset)
    return total


def unit(vector: Sketch) -> Sketch:
    return vector / (float(np.linalg.norm(vector)) or 1.0)


def to_text(vector: Sketch) -> str:
    return base64.b64encode(np.clip(vector, -1e38, 1e38).astype("<f4").tobytes()).decode()


def from_text(text: str) -> Sketch:
    return np.frombuffer(base64.b64decode(text), "<f4").astype(np.float64)
