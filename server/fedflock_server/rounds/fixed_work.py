"""Time limits for a task whose devices run their own training loop, as Flower clients do.

Such work can be neither sized nor stopped, and its first run may include loading data or compiling
a model. So a device gets a long limit until it has been timed, as long as it shows signs of life.
"""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median_low

from fedflock_server.fleet.assignment import Assignment
from fedflock_server.fleet.fixed_work import FixedWork
from fedflock_server.selection.base import Candidate, Choice

UNTIMED_LIMIT_S = 3600.0
UNTIMED_SILENCE_S = 30.0


def only_who(choice: Choice) -> Choice:
    """Leave out what a selector says of how much each device trains, and of its weight."""
    return replace(choice, samples={}, weights={}, learning_rates={}, time_limit_s=0.0)


def allow_for_first_fit(assignments: Sequence[Assignment], times: FixedWork) -> None:
    for each in assignments:
        if times.fit_s(each.device, each.order.task) is None:
            each.allowed_s = max(each.allowed_s, UNTIMED_LIMIT_S)
            each.silence_s = UNTIMED_SILENCE_S


def with_usual_samples(candidates: Sequence[Candidate]) -> list[Candidate]:
    """A device's size is unknown until its first fit. Selectors see the median in its place."""
    usual = median_low([each.samples for each in candidates if each.times_chosen] or [1])
    return [
        replace(each, samples=usual) if each.samples == 1 and not each.times_chosen else each
        for each in candidates
    ]
