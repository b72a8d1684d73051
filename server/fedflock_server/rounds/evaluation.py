"""Federated evaluation, for a task whose server has no validation data.

Devices of every cluster are asked, each as soon as it is idle, since one cluster may lack whole
classes. It ends when all have answered, or when its window has closed on at least one answer.
"""

from collections.abc import Iterable
from statistics import median
from typing import Protocol

from fedflock_common.config.seeds import derive_seed
from fedflock_common.models.score import Score, merge_scores
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds.fixed_work import UNTIMED_LIMIT_S
from fedflock_server.rounds.task import TIMEOUT_FACTOR, TaskRun

MAX_EVALUATORS = 50
"""The same devices are asked in every round, so that rounds can be compared."""
SHORTEST_WINDOW_S = 10.0
_NO_EXAMPLES = "its evaluate counted no examples; return their number, or remove the method"
_RELATIVE_COST = 0.15
"""Scoring a device's held-out samples takes about this share of the time of one training epoch."""


class Evaluation(Protocol):
    """One way to have devices score a round's new model."""

    notes: dict[str, float]
    """For the round's record."""

    @property
    def wake_s(self) -> float | None: ...

    def advance(self, now: float) -> tuple[Score, Score | None] | None:
        """Returns the validation and test scores once the evaluation has ended."""


class FederatedEvaluation:
    """Has devices score a new model on their held-out samples, and pools their scores."""

    def __init__(self, task: TaskRun, now: float) -> None:
        self.notes: dict[str, float] = {}
        self._task, self._roster = task, task.roster
        self._asked: list[Assignment] = []
        self._unasked: list[str] = []
        self._now = self._closes_s = now
        self._open(now)

    @property
    def wake_s(self) -> float | None:
        watched = [*self._unasked, *(each.device for each in self._waiting())]
        times = [self._closes_s, *(at for _, at in self._roster.silence_limits(watched))]
        return min((at for at in times if at > self._now), default=None)

    def advance(self, now: float) -> tuple[Score, Score | None] | None:
        """Returns the validation and test scores once the evaluation has ended."""
        roster, name = self._roster, self._task.name
        roster.give_up_on_silent([each.device for each in self._waiting()], now)
        answers = [each for each in self._asked if each.outcome == "accepted"]
        validation = merge_scores([answer.metrics.validation for answer in answers])
        self._unasked = [
            id for id in self._unasked if id in roster.connected and roster.is_usable(id, name, now)
        ]
        settled = not self._unasked and not self._waiting()
        if validation and (settled or now >= self._closes_s):
            for each in self._waiting():
                roster.give_up(each, "surplus", now)
            scores = {answer.device: answer.metrics.validation for answer in answers}
            self._task.device_scores = {id: score for id, score in scores.items() if score.samples}
            return validation, merge_scores([answer.metrics.test for answer in answers])
        if settled:
            why = _NO_EXAMPLES if self._task.fixed_work else "too few samples to hold any back"
            for answer in answers:
                roster.backoffs.record_failure(answer.device, name, why, now)
            self._open(now)
        roster.give_up_on_silent(self._unasked, now)
        for id in [id for id in self._unasked if id not in roster.assignments]:
            self._unasked.remove(id)
            self._asked.append(self._task.send(id, "evaluate", self._closes_s - now, now))
        self._now = now
        return None

    def _waiting(self) -> list[Assignment]:
        return [each for each in self._asked if not each.outcome]

    def _open(self, now: float) -> None:
        task = self._task
        expected = expected_seconds(task, evaluators(task, now))
        usual_s = median(expected.values() or [0])
        window_s = max(SHORTEST_WINDOW_S, TIMEOUT_FACTOR * usual_s)
        if task.fixed_work:
            idle = {id: s for id, s in expected.items() if id not in task.roster.assignments}
            if any(task.roster.fixed_work.evaluate_s(id, task.name) is None for id in idle):
                # A device that is stuck in a late fit must not hold so long a window open.
                expected, window_s = idle, max(window_s, UNTIMED_LIMIT_S)
        window_s = task.spec.report_window_s or window_s
        self._asked = []
        self._unasked = [id for id in expected if expected[id] <= max(window_s, usual_s)]
        self._now, self._closes_s = now, now + window_s


def evaluators(task: TaskRun, now: float) -> list[str]:
    usable = task.roster.usable(task.name, now)
    usable.sort(key=lambda id: derive_seed(task.seed, id, "poll"))
    return sorted(usable[:MAX_EVALUATORS])


def expected_seconds(task: TaskRun, ids: Iterable[str], samples: int = 0) -> dict[str, float]:
    """How long each device should take to score its held-out samples, or else `samples` others."""
    transfers = task.transfer_times()
    if task.fixed_work:
        times, devices = task.roster.fixed_work, task.state.devices
        return {
            id: transfers.download_s(devices[id]) + (times.evaluate_s(id, task.name) or 0.0)
            for id in ids
        }
    return {
        each.id: transfers.download_s(task.state.devices[each.id])
        + (samples or _RELATIVE_COST * each.samples) * each.seconds_per_sample
        for each in task.candidates(ids, {})
    }
