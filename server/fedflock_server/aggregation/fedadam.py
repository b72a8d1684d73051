"""FedAdam (Reddi et al., "Adaptive Federated Optimization", arXiv 2003.00295, Algorithm 2)."""

import numpy as np
from pydantic import Field

from fedflock_common.tensors.weights import Weights
from fedflock_server.aggregation.base import ServerOptimizer


class FedAdam(ServerOptimizer):
    """Server optimizer that applies Adam to the difference between the aggregate and the model."""

    learning_rate: float = Field(0.01, gt=0, le=100)
    """The server's rate (eta). A parameter moves by about this much in a round."""
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.99, ge=0, lt=1)
    tau: float = Field(1e-3, ge=1e-12, le=1)
    """Added to the denominator. A larger value makes the step less adaptive."""

    def step(self, model: Weights, aggregate: Weights, state: Weights) -> tuple[Weights, Weights]:
        stepped, moments = {}, {}
        for name, weights in model.items():
            kind = np.promote_types(weights.dtype, np.float32)
            delta = np.subtract(aggregate[name], weights, dtype=kind)
            m = self.beta1 * state.get(f"m/{name}", 0.0) + (1 - self.beta1) * delta
            v = self.beta2 * state.get(f"v/{name}", self.tau**2) + (1 - self.beta2) * delta**2
            moments[f"m/{name}"], moments[f"v/{name}"] = np.asarray(m, kind), np.asarray(v, kind)
            step = self.learning_rate * m / (np.sqrt(v) + self.tau)
            stepped[name] = np.asarray(weights + step, weights.dtype)
        return stepped, moments
