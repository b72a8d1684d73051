"""Scores each task's last model on the devices that have not scored it, once every task has ended.

So it delays no round, and is not part of any task's time. A device scores the samples that it holds
out or, if the server has the validation data, some of its training samples. Nothing is retried.
With personal layers every device is asked, since it finishes its own model then.
"""

from collections.abc import Iterable
from statistics import median

from fedflock_common.config.seeds import derive_seed
from fedflock_common.io.text import count
from fedflock_common.wire.orders import SCORE_TRAINING_SAMPLES
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds.evaluation import expected_seconds
from fedflock_server.rounds.personal_gain import describe_gain, personal_gain, review_missing
from fedflock_server.rounds.task import TIMEOUT_FACTOR, TaskRun

MAX_DEVICES = 500
SHORTEST_WINDOW_S = 60.0
"""Longer than a round's, since the slow devices are those that a model is most likely to miss."""
_FLEET_SAMPLES, _FEWEST_SAMPLES, _MOST_SAMPLES = 2000, 40, 200
"""The devices share this many training samples to score, with these bounds for each device."""


def unscored_devices(task: TaskRun, now: float) -> list[str]:
    """The devices that could score the task's last model, and have not."""
    if task.progress.status not in ("completed", "target_missed"):
        return []
    if task.spec.privacy.enabled and not task.spec.personal:  # no device gives its own score
        return []
    needed = task.spec.evaluation_features
    needed |= set() if task.spec.devices_hold_out else {SCORE_TRAINING_SAMPLES}
    scored = task.progress.shared_scores if task.spec.personal else task.progress.device_scores
    able = [
        id
        for id in task.roster.usable(task.name, now)
        if id not in scored and needed <= task.state.devices[id].features
    ]
    if task.spec.personal:
        return able
    able.sort(key=lambda id: derive_seed(task.seed, id, "poll"))
    return sorted(able[: max(0, MAX_DEVICES - len(scored))])


class FinalEvaluation:
    """Asks the devices about one task after another, and records their scores with each task."""

    def __init__(self, tasks: Iterable[TaskRun], now: float) -> None:
        self.started_s = self._now = self._closes_s = now
        self._tasks = list(tasks)
        self._asked: list[Assignment] = []
        self._unasked: list[str] = []
        self._samples = 0
        self._open(now)

    @property
    def wake_s(self) -> float | None:
        if not self._tasks:
            return None
        limits = self._tasks[0].roster.silence_limits(self._watched())
        return min([self._closes_s, *(at for _, at in limits if at > self._now)])

    def advance(self, now: float) -> bool:
        """Returns whether the evaluation has ended."""
        self._now = now
        while self._tasks:
            task = self._tasks[0]
            if now < self._closes_s:
                self._ask(task, now)
                if self._watched():
                    return False
            self._close(task, now)
            del self._tasks[0]
            self._open(now)
        return True

    def _watched(self) -> list[str]:
        return [*self._unasked, *(each.device for each in self._asked if not each.outcome)]

    def _open(self, now: float) -> None:
        self._asked, self._unasked = [], []
        if not self._tasks or not (ids := unscored_devices(task := self._tasks[0], now)):
            return
        self._samples = 0
        if not task.spec.devices_hold_out:
            self._samples = min(max(_FLEET_SAMPLES // len(ids), _FEWEST_SAMPLES), _MOST_SAMPLES)
        expected = expected_seconds(task, ids, self._samples)
        window_s = max(SHORTEST_WINDOW_S, TIMEOUT_FACTOR * median(expected.values()))
        if personal := task.spec.personal:
            for each in task.candidates(ids, {}):
                epoch_s = each.samples * each.seconds_per_sample
                own_s = 2 * expected[each.id] + (1 + personal.fine_tune_epochs) * epoch_s
                window_s = max(window_s, TIMEOUT_FACTOR * own_s)
        self._unasked = [id for id in ids if expected[id] <= window_s]
        self._closes_s = now + window_s

    def _ask(self, task: TaskRun, now: float) -> None:
        roster, busy = task.roster, []
        roster.give_up_on_silent(self._watched(), now)
        for id in self._unasked:
            if id not in roster.connected or not roster.is_usable(id, task.name, now):
                continue
            if id in roster.assignments:
                busy.append(id)
            else:
                allowed_s, is_personal = self._closes_s - now, bool(task.spec.personal)
                sent = task.send(
                    id, "evaluate", allowed_s, now, samples=self._samples, personalize=is_personal
                )
                self._asked.append(sent)
        self._unasked = busy

    def _close(self, task: TaskRun, now: float) -> None:
        for each in self._asked:
            if not each.outcome:
                task.roster.give_up(each, "surplus", now)
        answers = {each.device: each.metrics.validation for each in self._asked}
        scores = {id: score for id, score in answers.items() if score.samples}
        task.health.record_devices(task.progress.device_scores | scores)
        if task.spec.personal and self._asked:
            self._record_shared(task)
        if task.progress.status != "failed":
            task.health.review()
        if task.spec.personal:
            review_missing(task.name, task.progress, task.warnings)

    def _record_shared(self, task: TaskRun) -> None:
        done = [each for each in self._asked if each.outcome == "accepted"]
        shared = {each.device: each.metrics.shared_validation for each in done}
        task.health.record_shared(task.progress.shared_scores | shared)
        finished = count(len(task.progress.shared_scores), "device")
        task.notify(f"{finished} saved a model of their own, in `personal` in their --state")
        if gain := personal_gain(task.spec.goal, task.progress):
            task.notify(describe_gain(task.spec.goal, gain))
