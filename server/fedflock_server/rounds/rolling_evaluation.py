"""Federated evaluation in asynchronous rounds, which does not wait for busy or stalled devices.

The idle devices score the new model. Each other device counts with its latest score, which is of an
earlier model. A task never ends on such a score: a round that may be its last is evaluated in full,
as in synchronous rounds. So is the first round after the server starts.
"""

from statistics import median

from fedflock_common.models.score import Score, merge_scores
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds.evaluation import FederatedEvaluation, evaluators, expected_seconds
from fedflock_server.rounds.task import TIMEOUT_FACTOR, TaskRun

_JITTER_S = 0.05


class LatestScores:
    """Each device's last validation score, and the evaluations that no round waits for any more."""

    def __init__(self, task: TaskRun) -> None:
        self._task = task
        self.by_device: dict[str, Score] = {}
        self.asked: dict[str, Assignment] = {}

    def collect(self) -> dict[str, Score]:
        """Returns the scores that have arrived since the last call."""
        ended = [self.asked.pop(id) for id, each in list(self.asked.items()) if each.outcome]
        scores = {e.device: e.metrics.validation for e in ended if e.metrics.validation.samples}
        self.by_device |= scores
        return scores


class RollingEvaluation:
    """Has the idle devices score a new model, and pools that with the others' latest scores."""

    def __init__(self, task: TaskRun, latest: LatestScores, may_be_last: bool, now: float) -> None:
        self.notes: dict[str, float] = {}
        self._task, self._latest = task, latest
        self._full: FederatedEvaluation | None = None
        self._asked: list[Assignment] = []
        self._closes_s = now
        # A device that has just answered late is left out, or it would never get to train.
        answered = latest.collect()
        if may_be_last or not latest.by_device:
            self._full = FederatedEvaluation(task, now)
            return
        busy = task.roster.assignments
        idle = [id for id in evaluators(task, now) if id not in busy and id not in answered]
        usual_s = median(expected_seconds(task, idle).values() or [0])
        window_s = task.spec.report_window_s or TIMEOUT_FACTOR * usual_s + _JITTER_S
        self._asked = [task.send(id, "evaluate", window_s, now) for id in idle]
        latest.asked |= {each.device: each for each in self._asked}
        self._closes_s = now + window_s

    @property
    def wake_s(self) -> float | None:
        return self._full.wake_s if self._full else self._closes_s

    def advance(self, now: float) -> tuple[Score, Score | None] | None:
        """Returns the validation and test scores once the evaluation has ended."""
        task = self._task
        if not self._full:
            if now < self._closes_s and not all(each.outcome for each in self._asked):
                return None
            pooled = self._pooled(now)
            if pooled and not task.spec.reached(task.health.finished(pooled, None)[0]):
                return pooled, None
            self.notes, self._full = {}, FederatedEvaluation(task, now)
        if scores := self._full.advance(now):
            self._latest.collect()
            self._latest.by_device |= task.device_scores
        return scores

    def _pooled(self, now: float) -> Score | None:
        """None if no score is known."""
        task, latest = self._task, self._latest
        answers = {each.device: each.metrics.validation for each in self._asked}
        task.device_scores = {id: score for id, score in answers.items() if score.samples}
        latest.by_device |= task.device_scores
        for id in task.device_scores:
            del latest.asked[id]
        known = [id for id in evaluators(task, now) if id in latest.by_device]
        self.notes = {"earlier_scores": sum(id not in task.device_scores for id in known)}
        return merge_scores([latest.by_device[id] for id in known])
