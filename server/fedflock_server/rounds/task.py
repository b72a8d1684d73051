"""The steps that any round protocol needs: find candidates, send orders, and commit a round."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from pydantic_core import from_json, to_json

from fedflock_common.config.seeds import derive_rng, derive_seed
from fedflock_common.io.text import count
from fedflock_common.models.metrics import format_metric
from fedflock_common.models.score import Score
from fedflock_common.models.training import Training
from fedflock_common.tensors.codecs import Codec
from fedflock_common.wire.orders import UPLOADING, Order, Work
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.fleet.measurements import TransferTimes, choose_codec, link_collapsed
from fedflock_server.fleet.roster import Roster
from fedflock_server.rounds.class_weights import ClassWeights
from fedflock_server.rounds.differential_privacy import TaskPrivacy
from fedflock_server.rounds.fixed_work import with_usual_samples
from fedflock_server.rounds.masking_state import MaskingState
from fedflock_server.rounds.metric_progress import MetricProgress
from fedflock_server.rounds.model_health import ModelHealth
from fedflock_server.rounds.selection_record import SelectionRecord
from fedflock_server.selection.base import Candidate, Participation, Probe, Selector
from fedflock_server.state.commands import Command, Commit, Notice, Send
from fedflock_server.state.records import RoundRecord, RunWarning, Summary, TaskStatus
from fedflock_server.state.run_state import ParticipationHistory, RunState, TaskProgress
from fedflock_server.state.warnings import Warnings
from fedflock_server.workflow import Workflow

TIMEOUT_FACTOR = 3
"""Deadlines and report windows are this many times what the measurements predict."""
LINK_CHECK_ROUNDS = 5
LONGEST_FETCH_S = 600.0
"""A round waits this long for a device to download frozen tensors. A later order resumes that."""
_NO_HISTORY = ParticipationHistory()


@dataclass(frozen=True)
class SelectorUpdate:
    """What one round changes for selection: its devices' histories and the selector's memory."""

    history: dict[str, ParticipationHistory]
    memory: dict[str, Any]


@dataclass
class TaskRun:
    """One task during a run: describes its candidates, sends its orders and commits its rounds."""

    name: str
    workflow: Workflow
    state: RunState
    roster: Roster
    outbox: list[Command]
    order_ids: Iterator[int]
    summarize: Callable[[], Summary]
    model_bytes: int
    unscored: SelectorUpdate | None = None
    """From a round that is being scored while the next one trains. It is not yet committed."""
    last_selection: SelectionRecord | None = None
    device_scores: dict[str, Score] = field(default_factory=dict)
    """From the devices that have scored the model of the round that is about to be committed."""
    buffered: Container[str] = ()
    """With asynchronous rounds, the devices whose updates wait for the model's next step."""
    link_used: dict[str, int] = field(default_factory=dict)
    """The last round in which each device moved a model in both directions."""

    _background_probes: dict[str, Assignment] = field(default_factory=dict)
    _described: dict[str, tuple[object, Candidate]] = field(default_factory=dict)
    """Each device's last description, and what it was made from. Most outlast a round."""

    def __post_init__(self) -> None:
        self.spec, self.seed = self.workflow.tasks[self.name], self.workflow.seed
        self.progress = self.state.tasks.setdefault(self.name, TaskProgress())
        self.warnings = Warnings(self.state, self.outbox)
        self.health = ModelHealth(self.name, self.spec, self.state, self.warnings)
        self.metric = MetricProgress(self.name, self.spec, self.state, self.warnings)
        shared = self.name, self.spec, self.state, self.roster, self.warnings
        self.privacy = TaskPrivacy(*shared) if self.spec.privacy.epsilon else None
        self.masking = MaskingState()
        self.class_weights = ClassWeights(self.name, self.spec, self.state, self.warnings)
        self.appraiser = self.spec.selector.method
        """The selector of the round that is being aggregated. The runtime shows it the updates."""

    @property
    def next_round(self) -> int:
        return self.progress.rounds + (2 if self.unscored else 1)

    @property
    def fixed_work(self) -> bool:
        """Whether each device runs its own training loop, whose work the server cannot size."""
        return self.name in self.roster.fixed_work.tasks

    @property
    def device_clip_norm(self) -> float | None:
        return self.privacy.clip_norm if self.privacy else None

    def rng(self, step: str) -> np.random.Generator:
        return derive_rng(self.seed, self.name, self.next_round, step)

    def notify(self, text: str, warning: bool = False) -> None:
        self.outbox.append(Notice(f"{self.name}: {text}", warning))

    def warn(self, kind: str, text: str, device: str | None = None) -> None:
        self.warnings.add(RunWarning(kind=kind, text=text, task=self.name, device=device))

    def members(self, now: float) -> list[str]:
        """The usable devices of the task's cluster, busy or idle."""
        usable = self.roster.usable(self.name, now)
        return [id for id in usable if self.state.clusters[id] == self.progress.cluster]

    def is_idle(self, device: str) -> bool:
        return device not in self.roster.assignments and device not in self.buffered

    def idle_devices(self, now: float) -> tuple[list[str], list[str]]:
        """Those of its own cluster, and those of clusters whose own task does not need them now."""
        roster, clusters, own = self.roster, self.state.clusters, self.progress.cluster
        reserved = {own} | {
            other.cluster
            for name, other in self.state.tasks.items()
            if other.status == "running" and name not in roster.lending
        }
        idle = [id for id in roster.usable(self.name, now) if self.is_idle(id)]
        members = [id for id in idle if clusters[id] == own]
        others = idle if len(members) < len(idle) else ()
        return members, [id for id in others if clusters[id] not in reserved]

    def candidates(self, ids: Iterable[str], probe_losses: dict[str, float]) -> list[Candidate]:
        transfers = self.transfer_times()
        found = [self._candidate(id, transfers, probe_losses.get(id)) for id in ids]
        return with_usual_samples(found) if self.fixed_work else found

    def _candidate(self, id: str, transfers: TransferTimes, probe_loss: float | None) -> Candidate:
        device, setting = self.state.devices[id], self.setting(id)
        shard, history = device.shards[self.name], self._history(id)
        cluster, transfer_s = self.state.clusters[id], transfers.both_ways_s(device)
        facts = device.measurements, shard, history, setting, cluster, transfer_s, probe_loss
        if (known := self._described.get(id)) and known[0] == facts:
            return known[1]
        candidate = Candidate(
            id=id,
            cluster=cluster,
            samples=min(shard.samples, self.spec.max_samples),
            labels=shard.labels,
            seconds_per_sample=shard.seconds_per_sample[setting],
            epochs=self.spec.training[setting].epochs,
            training=self.spec.training[setting],
            transfer_s=transfer_s,
            measurements=device.measurements,
            probe_loss=probe_loss,
            **vars(history),
        )
        self._described[id] = facts, candidate
        return candidate

    def _history(self, device: str) -> ParticipationHistory:
        if self.unscored and device in self.unscored.history:
            return self.unscored.history[device]
        return self.progress.history.get(device, _NO_HISTORY)

    def setting(self, device: str) -> int:
        """Which training setting the device draws this round. It is the same for every selector."""
        if len(self.spec.training) == 1:
            return 0
        draw = derive_seed(self.seed, self.name, self.next_round, device, "setting")
        return draw % len(self.spec.training)

    def transfer_times(self) -> TransferTimes:
        spec, devices = self.spec, self.state.devices.values()
        masked = (0.07 if spec.privacy.sparse else 0.26) if spec.is_masked else None
        return TransferTimes(devices, self.model_bytes, spec.codec, masked)

    def load_selector(self) -> Selector:
        """A copy as of the last round, so that an abandoned round leaves no trace in it."""
        memory = self.unscored.memory if self.unscored else self.progress.selector_memory
        fresh = self.spec.selector.method
        if memory is None:
            return fresh.model_copy(deep=True)
        copy = from_json(to_json(memory))  # validation would not copy the values of a plain dict
        return fresh.model_copy(update={"memory": type(fresh.memory).model_validate(copy)})

    def send(
        self,
        device: str,
        work: Work,
        allowed_s: float,
        now: float,
        compute_s: float = 0.0,
        training: Training | None = None,
        round: int = 0,
        **fields: Any,
    ) -> Assignment:
        """Send an order with these `fields`. `compute_s` is how long the work should take.

        `round` labels it as another round's, and does not change the model that it is sent with.
        """
        setting = self.setting(device)
        number = self.progress.rounds if self.progress.ended else self.next_round
        training = training or self.spec.training[setting]
        if work == "train" and (schedule := self.spec.learning_rate_schedule):
            rate = training.learning_rate * schedule.at(number, self.spec.max_rounds)
            training = training.model_copy(update={"learning_rate": rate})
        if work == "train":
            fields["class_weights"] = self.class_weights.of_round(number, self.health.classes)
        order = Order(
            id=next(self.order_ids),
            work=work,
            task=self.name,
            round=round or number,
            training=training,
            seed=derive_seed(self.seed, self.name, number, device, work),
            codec=self._codec(device, work, compute_s),
            **fields,
        )
        version = number if work == "evaluate" else number - 1
        assignment = Assignment(Send(device, order, version), setting, now, allowed_s)
        if work == "train" and not self.spec.deadline_s:
            assignment.fetch_limit_s = LONGEST_FETCH_S
        self.roster.send(assignment)
        if work in UPLOADING:
            self.link_used[device] = number
        return assignment

    def _codec(self, device: str, work: Work, compute_s: float) -> Codec:
        if work in ("check link", "sum again") or self.spec.codec == "none":
            return "none"
        if work == "evaluate":
            return "16bit"  # the score must be that of the model which is saved
        if self.spec.codec != "auto":
            return self.spec.codec
        if device in (sites := self.roster.sites).gateway_of:
            return sites.codec(
                device, self.name, work, self.next_round, self.model_bytes, compute_s
            )
        return choose_codec(self.state.devices[device], self.model_bytes, compute_s)

    def check_collapsed_links(self, idle: Iterable[str], now: float) -> None:
        """Measure very slow links again, or their devices would never be seen to recover."""
        long_ago = self.next_round - LINK_CHECK_ROUNDS
        for id in idle:
            due = self.link_used.get(id, 0) <= long_ago
            if due and link_collapsed(self.state.devices[id]):
                self.send(id, "check link", float("inf"), now)  # no round waits for it

    def probe_in_background(self, ids: Iterable[str], now: float) -> None:
        for id in ids:
            if "probe" in self.state.devices[id].features:
                probe = self.send(id, "probe", float("inf"), now, probe_batches=Probe().batches)
                self._background_probes[id] = probe

    def take_background_losses(self) -> dict[str, float]:
        """The results of the background probes that have ended since the last call."""
        ended = [id for id, probe in self._background_probes.items() if probe.outcome]
        losses = {id: self._background_probes.pop(id).metrics.loss_before for id in ended}
        return {id: loss for id, loss in losses.items() if loss is not None}

    def selector_update(
        self, selector: Selector, results: Sequence[Participation]
    ) -> SelectorUpdate:
        history = {}
        for result in results:
            history[result.id] = past = replace(self._history(result.id))
            past.times_chosen += 1
            if result.counted:
                past.last_round, past.loss = self.next_round, result.loss
                past.rms_loss, past.loss_before = result.rms_loss, result.loss_before
        # An infinity is saved as text: as a number it would come back as null.
        memory = to_json(selector.memory.model_dump(mode="json"), inf_nan_mode="strings")
        return SelectorUpdate(history, from_json(memory))

    def commit(
        self,
        record: RoundRecord,
        duration_s: float,
        evaluation_s: float,
        scores: tuple[Score, Score | None],
        update: SelectorUpdate,
        next_round_s: float,
        now: float,
    ) -> None:
        """Add a round to the task's progress, end the task if it is done, and have both stored."""
        state, progress, path = self.state, self.progress, ("tasks", self.name)
        for name in ("accuracies", "durations_s"):
            state.mark(*path, name, progress.rounds)
        for name in ("validation", "test", "evaluation_s"):
            state.mark(*path, name)
        for id in update.history:
            state.mark(*path, "history", id)
        state.mark_differences((*path, "selector_memory"), progress.selector_memory, update.memory)
        progress.history.update(update.history)
        progress.selector_memory = update.memory
        progress.validation, progress.test = scores
        progress.accuracies.append(self.spec.selection_score(scores[0]))
        progress.durations_s.append(duration_s)
        progress.evaluation_s = evaluation_s
        if progress.rounds == 1 and not self.fixed_work:
            self.health.record_start(each.loss_before for each in update.history.values())
        self.health.record_round(self.device_scores)
        if self.privacy:
            self.privacy.record()
            record.epsilon = self.privacy.epsilon
        self.metric.record_round(self.device_scores)

        accepted = [device.id for device in record.devices if device.outcome == "accepted"]
        for id in accepted:
            self.roster.backoffs.clear_failures(id, self.name)
        goal = self.spec.goal
        spent = "" if record.epsilon is None else f"epsilon {record.epsilon:.2f}, "
        self.notify(
            f"round {record.round}, {spent}"
            f"{goal.metric.replace('_', ' ')} {format_metric(goal.value(scores[0]))}"
            f"{' when last scored' if 'score_repeated' in record.notes else ''}, "
            f"{len(accepted)} of {count(len(record.devices), 'device')}, "
            f"{record.finished_s - record.started_s:.2f} s"
        )
        if status := "failed" if self.metric.is_hopeless else self.final_status():
            early = ", stopped early" if self.metric.has_stopped_early else ""
            self.end(status, f"after {count(record.round, 'round')}{early}", now)
        else:
            self.health.review()
        saved_s, earlier = now, frozenset[int]()
        if progress.buffer:
            earlier = progress.buffer.versions
            if not progress.ended:  # a resumed run starts the next round when this run did
                saved_s = max(state.clock_s, next_round_s)
        changes, summary = state.take_changes(saved_s), self.summarize()
        self.outbox.append(
            Commit(changes=changes, summary=summary, round=record, earlier_versions=earlier)
        )

    def final_status(self) -> TaskStatus | None:
        """How the task has ended, going by its committed rounds. None if it has not."""
        progress, spec = self.progress, self.spec
        if progress.validation and spec.reached(progress.validation):
            return "completed"
        if progress.rounds >= spec.max_rounds or self.metric.has_stopped_early:
            if self.metric.is_missing:
                return "failed"
            return "target_missed" if spec.has_target else "completed"
        return None

    def end_if_budget_is_spent(self, now: float) -> bool:
        if not (self.privacy and (reason := self.privacy.why_spent())):
            return False
        status: TaskStatus = "target_missed" if self.spec.has_target else "completed"
        rounds = self.progress.rounds
        self.end(status if rounds else "failed", f"after {count(rounds, 'round')}: {reason}", now)
        return True

    def end(self, status: TaskStatus, detail: str, now: float) -> None:
        self.progress.status, self.progress.finished_s = status, self.state.elapsed(now)
        block_descendants(self.workflow, self.state)
        self.health.review(failure=detail if status == "failed" else "")
        self.notify(f"{status.replace('_', ' ')} {detail}", warning=status != "completed")


def block_descendants(workflow: Workflow, state: RunState) -> None:
    """Block every task that depends on one which has ended without completing."""
    for name, spec in workflow.tasks.items():  # parents come first
        parents = (state.tasks[parent] for parent in spec.after)
        if not state.tasks[name].ended and any(
            p.ended and p.status != "completed" for p in parents
        ):
            state.tasks[name].status = "blocked"
