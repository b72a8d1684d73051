"""Scores each task's last model and the deployed one on the same samples, at the end of a run.

Devices score the new model and then the deployed one, and only those that answer twice count. If
the server has the validation data, that gives the pooled scores, and devices score training data.
"""

import math
from collections.abc import Iterable, Mapping
from statistics import median
from typing import Any

from fedflock_common.config.seeds import derive_seed
from fedflock_common.models.metrics import metric_value
from fedflock_common.models.score import Score, merge_scores
from fedflock_common.wire.orders import DEPLOYED_MODEL, SCORE_TRAINING_SAMPLES
from fedflock_server.coordinator.final_evaluation import MAX_DEVICES, SHORTEST_WINDOW_S
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds.evaluation import expected_seconds
from fedflock_server.rounds.private_evaluation import PrivateEvaluation
from fedflock_server.rounds.task import TIMEOUT_FACTOR, TaskRun
from fedflock_server.state.commands import LoadDeployed
from fedflock_server.state.comparison import Comparison, ScorePair
from fedflock_server.state.events import DeployedLoaded

RETURN_WAIT_S = 120.0
"""After a restart of the server, devices have this long to come back for the comparison."""
_TRAINING_SAMPLES = 200


class _Pass:
    """Has some devices score one model, each as soon as it is idle."""

    def __init__(
        self, task: TaskRun, ids: list[str], size_ratio: float, now: float, **fields: Any
    ) -> None:
        self._task, self._unasked, self._now = task, ids, now
        samples = 0 if task.spec.devices_hold_out else _TRAINING_SAMPLES
        self._fields = {"samples": samples, **fields}
        usual_s = median(expected_seconds(task, ids, samples).values() or [0])
        self._closes_s = now + max(SHORTEST_WINDOW_S, TIMEOUT_FACTOR * usual_s * size_ratio)
        self.asked: list[Assignment] = []

    @property
    def wake_s(self) -> float:
        limits = self._task.roster.silence_limits(self._watched())
        return min([self._closes_s, *(at for _, at in limits if at > self._now)])

    def advance(self, now: float) -> dict[str, Score] | None:
        """Returns the devices' scores once the pass has ended."""
        task, roster, self._now = self._task, self._task.roster, now
        roster.give_up_on_silent(self._watched(), now)
        usable = set(roster.usable(task.name, now)) if self._unasked else set()
        waiting = [id for id in self._unasked if id in usable and now < self._closes_s]
        self._unasked = [id for id in waiting if id in roster.assignments]
        for id in [id for id in waiting if id not in roster.assignments]:
            self.asked.append(task.send(id, "evaluate", self._closes_s - now, now, **self._fields))
        if now < self._closes_s and self._watched():
            return None
        for each in self.asked:
            if not each.outcome:
                roster.give_up(each, "surplus", now)
        scores = {each.device: each.metrics.validation for each in self.asked}
        return {id: score for id, score in scores.items() if score.samples}

    def _watched(self) -> list[str]:
        return [*self._unasked, *(each.device for each in self.asked if not each.outcome)]


class DeployedComparison:
    """Compares one task after another, and records each result in the task's progress."""

    def __init__(self, tasks: Iterable[TaskRun], versions: Mapping[str, int]) -> None:
        """`versions` has the deployed version of each task that has one."""
        self._tasks, self._versions = [t for t in tasks if t.name in versions], versions
        self._return_by_s: float | None = None
        self._is_gathering = self._is_loading = False
        self._loaded: DeployedLoaded | None = None
        self._pass: _Pass | None = None
        self._sum: PrivateEvaluation | None = None
        self._new_scores: dict[str, Score] | None = None

    @property
    def pending(self) -> list[TaskRun]:
        return [
            task
            for task in self._tasks
            if task.progress.status in ("completed", "target_missed")
            and not (task.spec.personal or task.progress.comparison)
        ]

    @property
    def has_begun(self) -> bool:
        return self._is_loading

    @property
    def wake_s(self) -> float | None:
        if self._is_gathering:
            return self._return_by_s
        return step.wake_s if (step := self._pass or self._sum) else None

    def receive(self, event: DeployedLoaded) -> None:
        self._loaded = event

    def advance(self, now: float, is_gathering: bool) -> bool:
        """Returns whether every comparison has ended."""
        self._return_by_s = self._return_by_s or now + RETURN_WAIT_S
        self._is_gathering = bool(self.pending) and is_gathering and now < self._return_by_s
        if self._is_gathering:
            return False
        for task in self.pending:
            if not (result := self._compare(task, now)):
                return False
            task.progress.comparison = result
            task.state.mark("tasks", task.name, "comparison")
            self._is_loading = False
            self._loaded = self._pass = self._sum = self._new_scores = None
        return True

    def _compare(self, task: TaskRun, now: float) -> Comparison | None:
        version = self._versions[task.name]
        is_private = task.spec.privacy.enabled and task.spec.devices_hold_out
        if is_private and (task.spec.privacy.epsilon or _lacks_feature(task, now)):
            return Comparison(version=version, is_private=True)
        if not self._is_loading:
            self._is_loading = True
            task.outbox.append(LoadDeployed(task.name))
        if not (loaded := self._loaded):
            return None
        if loaded.problem:
            return Comparison(version=version, problem=loaded.problem)
        if is_private:
            return self._under_masks(task, version, loaded, now)
        self._pass = self._pass or _Pass(task, _able_devices(task, now), 1, now)
        if self._new_scores is None:
            if (scores := self._pass.advance(now)) is None:
                return None
            self._new_scores, ratio = scores, max(1, loaded.size / max(task.model_bytes, 1))
            self._pass = _Pass(task, sorted(scores), ratio, now, deployed=loaded.description)
        if (scores := self._pass.advance(now)) is None:
            return None
        new = self._new_scores
        pairs = {id: (new[id], s) for id, s in scores.items() if s.samples == new[id].samples}
        pooled = [task.progress.validation, loaded.validation]
        if task.spec.devices_hold_out:
            pooled = [merge_scores([pair[side] for pair in pairs.values()]) for side in (0, 1)]
        return _result(task, version, pooled[0], pooled[1], pairs) or Comparison(
            version=version, problem=_problem(self._pass.asked)
        )

    def _under_masks(
        self, task: TaskRun, version: int, loaded: DeployedLoaded, now: float
    ) -> Comparison | None:
        """The last round's sum stands for the new model. A device enters a round's sum once."""
        fields = {"round": task.progress.rounds + 1, "deployed": loaded.description}
        self._sum = self._sum or PrivateEvaluation(task, now, **fields)
        if (deployed := self._sum.try_once(now)) is None:
            return None
        new = task.progress.validation
        is_alike = new and new.samples == deployed.samples
        result = _result(task, version, new, deployed, {}) if is_alike else None
        return result or Comparison(version=version, is_private=True)


def _lacks_feature(task: TaskRun, now: float) -> bool:
    usable = task.roster.usable(task.name, now)
    return any(DEPLOYED_MODEL not in task.state.devices[id].features for id in usable)


def _able_devices(task: TaskRun, now: float) -> list[str]:
    if task.spec.privacy.enabled:
        return []
    needed = task.spec.evaluation_features | {DEPLOYED_MODEL}
    needed |= set() if task.spec.devices_hold_out else {SCORE_TRAINING_SAMPLES}
    usable = task.roster.usable(task.name, now)
    able = [id for id in usable if needed <= task.state.devices[id].features]
    return sorted(sorted(able, key=lambda id: derive_seed(task.seed, id, "poll"))[:MAX_DEVICES])


def _result(
    task: TaskRun,
    version: int,
    new: Score | None,
    deployed: Score | None,
    pairs: Mapping[str, tuple[Score, Score]],
) -> Comparison | None:
    if not (new and deployed):
        return None
    finish, goal = task.health.finished, task.spec.goal
    new, deployed = finish(new)[0], finish(deployed)[0]
    loss = _pair(new.samples, new.loss, deployed.loss)
    if not (loss and (pooled := _pair(new.samples, goal.value(new), goal.value(deployed)))):
        return None
    devices = {
        id: _pair(
            own.samples, goal.value(finish(new, own)[1]), goal.value(finish(deployed, old)[1])
        )
        for id, (own, old) in pairs.items()
    }
    return Comparison(
        version=version,
        pooled=pooled,
        loss=loss,
        deployed_guesses=bool(task.health.checks.baseline(deployed)),
        deployed_accuracy=metric_value(deployed, "accuracy"),
        devices={id: pair for id, pair in devices.items() if pair},
    )


def _pair(samples: int, new: float | None, deployed: float | None) -> ScorePair | None:
    if new is None or deployed is None or not math.isfinite(new + deployed):
        return None
    return ScorePair(samples=samples, new=new, deployed=deployed)


def _problem(asked: list[Assignment]) -> str:
    for each in asked:
        if each.report and each.report.reason:
            return f"on {each.device}, {each.report.reason}"
    return "no device gave a score for both; one with an older fedflock cannot"
