"""The two interfaces between a round's updates and the next model."""

from abc import abstractmethod
from typing import Protocol

from fedflock_common.config.settings import Settings
from fedflock_common.tensors.weights import Weights


class Aggregator(Protocol):
    """Combines one round's updates into one set of weights, reading them one at a time."""

    def add(self, update: Weights, weight: float) -> None:
        """`update` is read-only, and may be a view of a file that is reused after the round."""

    def result(self) -> Weights:
        """Called once, after any `add`. The result has the base's names, shapes and types."""


class AggregationRule(Settings):
    """A way to combine updates, such as the weighted mean. Its fields are workflow options."""

    @abstractmethod
    def start(self, base: Weights) -> Aggregator:
        """An empty aggregator for updates that were trained from `base`."""


class ServerOptimizer(Settings):
    """Computes the next global model from a round's aggregate. Its fields are workflow options."""

    @abstractmethod
    def step(self, model: Weights, aggregate: Weights, state: Weights) -> tuple[Weights, Weights]:
        """Returns the next model and the next state, and changes none of its arguments.

        It sees only parameters, since a buffer such as a variance must not overshoot. `state` is
        empty in the first round. It is saved with each checkpoint.
        """
