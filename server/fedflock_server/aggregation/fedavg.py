"""FedAvg's server step, with the optional momentum of FedAvgM (Hsu et al., arXiv 1909.06335)."""

import numpy as np
from pydantic import Field

from fedflock_common.tensors.weights import Weights
from fedflock_server.aggregation.base import ServerOptimizer


class FedAvg(ServerOptimizer):
    """Server optimizer that takes the aggregate as the next model, with optional momentum."""

    learning_rate: float = Field(1.0, gt=0, le=100)
    """The model moves by this multiple of its difference from the aggregate."""
    momentum: float = Field(0.0, ge=0, lt=1)
    """The next model is the aggregate plus this multiple of the previous round's step."""

    def step(self, model: Weights, aggregate: Weights, state: Weights) -> tuple[Weights, Weights]:
        if (rate := self.learning_rate) != 1:
            aggregate = {n: np.asarray(w + rate * (aggregate[n] - w)) for n, w in model.items()}
        if not self.momentum:
            return aggregate, {}
        stepped = aggregate | {n: aggregate[n] + self.momentum * step for n, step in state.items()}
        return stepped, {name: stepped[name] - model[name] for name in model}
