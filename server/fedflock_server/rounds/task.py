"""One task's view of the fleet: who could train for it, and on what terms."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fedflock_common.config.seeds import derive_rng, derive_seed
from fedflock_common.tensors.codecs import Codec
from fedflock_common.wire.orders import UPLOADING, Order, Work
from fedflock_server.fleet.measurements import TransferTimes, lightest_codec, link_collapsed
from fedflock_server.fleet.roster import Assignment, Roster
from fedflock_server.selection.base import Candidate, Selector
from fedflock_server.state.records import TaskStatus, TaskSummary, figures
from fedflock_server.state.run_state import ParticipationHistory, RunState, TaskProgress
from fedflock_server.workflow import Task

MARGIN = 3
"""Deadlines and report windows are this many times what the measurements predict."""
LINK_CHECK_ROUNDS = 5
_NO_HISTORY = ParticipationHistory()


@dataclass(frozen=True)
class Lesson:
    """What a round adds to a task's progress, but for its scores."""

    history: dict[str, ParticipationHistory]
    """Of its devices only."""
    selector_memory: dict[str, Any]


@dataclass
class TaskRun:
    name: str
    spec: Task
    seed: int
    model_bytes: int
    state: RunState
    roster: Roster
    unscored: Lesson | None = None
    """Of a round that the next has overtaken. It stays out of `progress`, which commits save."""
    _link_used: dict[str, int] = field(default_factory=dict)
    """The last round in which each device moved a model both ways."""

    @property
    def progress(self) -> TaskProgress:
        return self.state.tasks[self.name]

    @property
    def next_round(self) -> int:
        return self.progress.rounds + (2 if self.unscored else 1)

    def rng(self, step: str) -> np.random.Generator:
        return derive_rng(self.seed, self.name, self.next_round, step)

    def recall_selector(self) -> Selector:
        """A copy as of the last round, so that a round that fails leaves no trace in it."""
        fresh, saved = self.spec.selector.selector, (self.unscored or self.progress).selector_memory
        if saved is None:
            return fresh.model_copy(deep=True)
        return fresh.model_copy(update={"memory": type(fresh.memory).model_validate(saved)})

    def history(self, device: str) -> ParticipationHistory:
        if self.unscored and device in self.unscored.history:
            return self.unscored.history[device]
        return self.progress.history.get(device, _NO_HISTORY)

    def setting(self, device: str) -> int:
        """Drawn apart from the selector's randomness, so that all methods meet the same draws."""
        if len(self.spec.training) == 1:
            return 0
        draw = derive_seed(self.seed, self.name, self.next_round, device, "setting")
        return draw % len(self.spec.training)

    def samples(self, device: str) -> int:
        return min(self.state.devices[device].shards[self.name].samples, self.spec.max_samples)

    def transfer_times(self) -> TransferTimes:
        return TransferTimes(self.state.devices.values(), self.model_bytes, self.spec.codec)

    def candidates(self, ids: Iterable[str], probe_losses: dict[str, float]) -> list[Candidate]:
        transfers = self.transfer_times()
        return [self._candidate(id, transfers, probe_losses.get(id)) for id in ids]

    def _candidate(self, id: str, transfers: TransferTimes, probe_loss: float | None) -> Candidate:
        device, setting = self.state.devices[id], self.setting(id)
        shard_summary, history = device.shards[self.name], self.history(id)
        return Candidate(
            id=id,
            cluster=self.state.clusters[id],
            samples=self.samples(id),
            labels=shard_summary.labels,
            seconds_per_sample=shard_summary.seconds_per_sample[setting],
            epochs=self.spec.training[setting].epochs,
            transfer_s=transfers.both_ways_s(device),
            measurements=device.measurements,
            times_chosen=history.times_chosen,
            last_round=history.last_round,
            loss=history.loss,
            rms_loss=history.rms_loss,
            loss_before=history.loss_before,
            probe_loss=probe_loss,
        )

    def order(
        self,
        device: str,
        work: Work,
        allowed_s: float,
        now: float,
        compute_s: float = 0.0,
        **terms: Any,
    ) -> Assignment:
        """`compute_s` is how long it is expected to work. `terms` are fields of the order."""
        setting = self.setting(device)
        order = Order(
            id=next(self.roster.order_ids),
            work=work,
            task=self.name,
            round=self.next_round,
            training=self.spec.training[setting],
            seed=derive_seed(self.seed, self.name, self.next_round, device, work),
            codec=self._codec(device, work, compute_s),
            **terms,
        )
        assignment = Assignment(device, order, setting, now, allowed_s)
        self.roster.send(assignment)
        if work in UPLOADING:
            self._link_used[device] = self.next_round
        return assignment

    def _codec(self, device: str, work: Work, compute_s: float) -> Codec:
        if work == "check link" or self.spec.codec == "none":
            return "none"
        if work == "evaluate":
            return "16bit"  # the score must be that of the model which is saved
        if self.spec.codec != "auto":
            return self.spec.codec
        return lightest_codec(self.state.devices[device], self.model_bytes, compute_s)

    def check_collapsed_links(self, idle: Iterable[str], now: float) -> None:
        """A device shunned for its link would otherwise never be seen to recover."""
        for id in idle:
            due = self.next_round - self._link_used.get(id, 0) >= LINK_CHECK_ROUNDS
            if due and link_collapsed(self.state.devices[id]):
                self.order(id, "check link", float("inf"), now)  # no round waits for it

    def verdict(self) -> TaskStatus | None:
        """How the task has ended, going by its committed rounds. None if it has not."""
        progress, spec = self.progress, self.spec
        if progress.validation and spec.reached(progress.validation):
            return "completed"
        if progress.rounds >= spec.max_rounds:
            return "target_missed" if spec.has_target else "completed"
        return None

    def summary(self) -> TaskSummary:
        progress = self.progress
        return TaskSummary(
            status=progress.status,
            rounds=progress.rounds,
            started_s=progress.started_s,
            finished_s=progress.finished_s,
            **figures(progress.validation, progress.test),
            metric="error" if self.spec.regression else self.spec.metric,
            target_accuracy=self.spec.target_accuracy,
            target_error=self.spec.target_error,
            max_rounds=self.spec.max_rounds,
            cluster=progress.cluster,
            assigned_by=progress.assigned_by,
        )
