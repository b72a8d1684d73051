"""How the adaptive selector's settings change as a task uses up its rounds."""

import math
from collections.abc import Mapping, Sequence

from fedflock_server.selection.base import Candidate, Round

_RATE, _PRETRAINED_RATE, _RATE_STEPS = 0.08, 0.03, 8
"""SGD's learning rates for a device that takes this many steps in a round."""
_SERVER_RATE = 1.5
_FEW_ROUNDS = 50
"""With a smaller `max_rounds`, rounds are up to twice as long."""


def scarcity(round: Round) -> float:
    """From 0 while seconds are what is scarce, to 1 when the remaining rounds are."""
    if round.target_accuracy is None and round.target_error is None:
        return 1.0
    return min(1.0, (2 * (round.number + 5) / round.max_rounds) ** 2)


def fairness(round: Round) -> float:
    """Rises to 1 by half of `max_rounds`, so that the last model does not favour fast devices."""
    return scarcity(round) * min(1.0, 2 * round.number / round.max_rounds)


def long_workload(round: Round) -> float:
    """The least workload, in units of `work` passes over the mean shard."""
    return scarcity(round) * min(max(_FEW_ROUNDS / round.max_rounds, 1), 2)


def server_rate(round: Round) -> float:
    """Constant for the first half of `max_rounds`, and then falling linearly."""
    left = max(round.max_rounds - round.number + 1, 1)
    return _SERVER_RATE * min(1.0, 2 * left / round.max_rounds)


def learning_rates(
    cohort: Sequence[Candidate], samples: Mapping[str, int], round: Round
) -> dict[str, float]:
    """For devices that train with SGD and no rate from the workflow.

    A rate falls with the square root of the device's steps, which limits its drift.
    """
    rate = _PRETRAINED_RATE if round.pretrained else _RATE
    return {
        c.id: rate * math.sqrt(_RATE_STEPS / max(samples[c.id] / c.training.batch_size, 2))
        for c in cohort
        if c.training.optimizer == "sgd" and "learning_rate" not in c.training.model_fields_set
    }
