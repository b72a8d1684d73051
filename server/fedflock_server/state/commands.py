"""What the coordinator asks of its driver."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from fedflock_common.models.score import Score
from fedflock_common.wire.orders import Order
from fedflock_server.scheduling import Problem
from fedflock_server.selection.base import Updates
from fedflock_server.state.records import RoundRecord, Summary


@dataclass(frozen=True)
class Send:
    """With the task's current model. It replaces whatever the device was doing."""

    device: str
    order: Order


@dataclass(frozen=True)
class Cancel:
    """Stop the device if it is still at this order, and drop whatever it has uploaded."""

    device: str
    order: int


@dataclass(frozen=True)
class Contribution:
    device: str
    order: int
    weight: float


@dataclass(frozen=True, kw_only=True)
class Aggregate:
    """Average these updates into the task's model, score it, and answer with `Evaluated`.

    If the server does the scoring, `Averaged` comes first.
    """

    task: str
    round: int
    contributions: Sequence[Contribution]
    """In order of device, so that the sum does not depend on who was first."""
    test_if: Callable[[Score], bool]
    """Whether, given the validation score, test data is scored too."""
    appraise: Callable[[Updates], Mapping[str, Sequence[float]]]
    momentum: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Commit:
    """Store all of this, with the round's model, or none of it. Commits keep their order."""

    state: bytes
    summary: Summary
    round: RoundRecord | None


@dataclass(frozen=True)
class TrainPolicy:
    problem: Problem


@dataclass(frozen=True)
class Notice:
    """Something that the operator should read."""

    text: str
    warning: bool = False


@dataclass(frozen=True)
class Finish:
    """The last command. It follows the last commit."""

    summary: Summary


Command = Send | Cancel | Aggregate | Commit | TrainPolicy | Notice | Finish
