"""A server step that evens out the singular values of each layer's update, then adds momentum.

A few directions dominate the mean of short local runs, and they limit the learning rate. Shrinking
them lets the others progress. Shampoo (Gupta et al., arXiv 1802.09568) and Muon (Jordan et al.,
2024) do this to gradients.
"""

import math
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedflock_common.tensors.weights import Weights
from fedflock_server.aggregation.base import ServerOptimizer

_DAMPING = 0.01
"""As a share of the mean squared singular value. It keeps noise from being amplified."""
_BLOCK = 128
"""A matrix is whitened this many rows at a time, so that the cost is linear in its size."""


class Whitened(ServerOptimizer):
    """Server optimizer that whitens each weight matrix's update, and uses Nesterov momentum."""

    learning_rate: float = Field(1.0, gt=0, le=100)
    """Scales the step. At 1 and without momentum, it is as long as FedAvg's."""
    momentum: float = Field(0.5, ge=0, lt=1)
    whitening: float = Field(0.8, ge=0, le=1)
    """With 1 an update's singular values become nearly equal, and with 0 they stay as they are."""
    lookahead: ClassVar[float] = 0.75

    @np.errstate(over="ignore", invalid="ignore")  # scoring rejects a model that overflows
    def step(self, model: Weights, aggregate: Weights, state: Weights) -> tuple[Weights, Weights]:
        stepped, velocities = {}, {}
        for name, weights in model.items():
            kind = np.promote_types(weights.dtype, np.float32)
            delta = self._whiten(np.subtract(aggregate[name], weights, dtype=kind))
            delta *= self.learning_rate
            velocities[name] = np.asarray(delta + self.momentum * state.get(name, 0.0), kind)
            step = delta + self.momentum * velocities[name]
            stepped[name] = np.asarray(weights + step, weights.dtype)
        return stepped, velocities

    def _whiten(self, delta: NDArray[np.floating]) -> NDArray[np.floating]:
        """A kernel counts as a matrix with a row for each output. A vector stays as it is."""
        if delta.ndim < 2 or not delta.size or not self.whitening:
            return delta
        matrix = delta.reshape(len(delta), -1)
        wide = matrix if len(matrix) <= matrix.shape[1] else matrix.T
        for block in np.array_split(wide, math.ceil(len(wide) / _BLOCK)):
            block[...] = self._whiten_rows(block)
        return matrix.reshape(delta.shape)

    def _whiten_rows(self, rows: NDArray[np.floating]) -> NDArray[np.floating]:
        """The result has the same Frobenius norm."""
        largest = np.abs(rows).max()
        if not 0 < largest < math.inf:
            return rows
        unit = rows / largest  # so that its squares neither overflow nor vanish
        squares, vectors = np.linalg.eigh(unit @ unit.T)
        squares = np.maximum(squares, 0)
        gains = (squares / squares.mean() + _DAMPING) ** (-self.whitening / 2)
        gains *= np.sqrt(squares.sum() / (squares * gains**2).sum())
        whitened: NDArray[np.floating] = (vectors * gains) @ vectors.T @ rows
        return whitened
