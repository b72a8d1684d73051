"""The two interfaces between a round's updates and the next model."""

from abc import abstractmethod
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

from fedflock_common.config.settings import Settings
from fedflock_common.tensors.weights import Weights
from fedflock_server.aggregation.reputation import Reputation
from fedflock_server.aggregation.screening import UpdateSize, Verdict


class Aggregator(Protocol):
    """Combines one round's updates into one set of weights, reading them one at a time."""

    def add(self, update: Weights, weight: float) -> None:
        """`update` is read-only, and may be a view of a file that is reused after the round."""

    def result(self) -> Weights:
        """Called once, after any `add`. The result has the base's names, shapes and types."""


@dataclass(frozen=True, kw_only=True)
class RoundReview:
    """The updates of a round that have passed the guards. The mappings are by device."""

    base: Weights
    parameters: Collection[str]
    """The names of the tensors that are not buffers."""
    read: Callable[[str], Weights]
    """Reads a device's update again, which may take as much memory as the model."""
    verdicts: Mapping[str, Verdict]
    """The guards' own. There is at least one."""
    weights: Mapping[str, float]
    reputations: Mapping[str, Reputation]
    """From each device's last verdict."""
    position: str
    """From the last round's verdicts."""
    earlier: Mapping[str, UpdateSize]
    """The last updates of some other devices, if the cohort is small."""


class AggregationRule(Settings):
    """A way to combine updates, such as the weighted mean. Its fields are workflow options."""

    needs_guards: ClassVar[bool] = False
    """Whether the guards run even under `guards: false`, as they must for `review`."""

    def review(self, round: RoundReview) -> Mapping[str, Verdict]:
        """Compare the updates before `start`, and return the verdicts that are to change."""
        return {}

    @abstractmethod
    def start(self, base: Weights) -> Aggregator:
        """An empty aggregator for updates that were trained from `base`."""


class ServerOptimizer(Settings):
    """Computes the next global model from a round's aggregate. Its fields are workflow options."""

    lookahead: ClassVar[float] = 0.0
    """If set, the state is a velocity for each parameter. Devices train from the weights that
    `step` returns. The model that is scored and saved trails them by this multiple of the velocity,
    which averages out the noise of single rounds."""

    @abstractmethod
    def step(self, model: Weights, aggregate: Weights, state: Weights) -> tuple[Weights, Weights]:
        """Returns the next model and the next state, and changes none of its arguments.

        It sees only parameters, since a buffer such as a variance must not overshoot. `state` is
        empty in the first round. It is saved with each checkpoint.
        """
