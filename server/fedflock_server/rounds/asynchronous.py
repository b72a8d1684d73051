"""Buffered asynchronous rounds, as in FedBuff (Nguyen et al., arXiv 2106.06639).

A round is one step of the model. It has the stages of a synchronous round, with these differences:

- Its selector fills only the seats that are free. Earlier rounds' devices go on training.
- It closes when the buffer is full, whichever rounds sent those orders, or when the buffer has an
  update and no order is on time. With no update and no order on time, it selects again.
- A device whose update is in the buffer gets no training until the model has taken its step.
- A commit saves the orders that outlast its round, and a resumed run sends them again.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds.cohort import Cohort
from fedflock_server.rounds.evaluation import Evaluation
from fedflock_server.rounds.rolling_evaluation import LatestScores, RollingEvaluation
from fedflock_server.rounds.synchronous import SynchronousProtocol
from fedflock_server.rounds.synchronous_round import SynchronousRound
from fedflock_server.rounds.task import TaskRun
from fedflock_server.rounds.update_buffer import PendingOrder, UpdateBuffer
from fedflock_server.selection.base import Candidate, Choice, Probe
from fedflock_server.state.commands import Contribution
from fedflock_server.state.events import Aggregated, Evaluated, UpdatesLost
from fedflock_server.state.records import DeviceRecord

OVERDUE_FACTOR = 1.25
"""An order is overdue after this many times its predicted time, and `_JITTER_S`."""
_JITTER_S = 0.05
_UNMEASURED_LINK_S = 1.0


class AsynchronousProtocol(SynchronousProtocol):
    """Runs the rounds of a task with `asynchronous`."""

    def __init__(self, task: TaskRun) -> None:
        super().__init__(task)
        assert task.spec.asynchronous
        task.buffered = self._buffer = UpdateBuffer(task, task.spec.asynchronous)
        self._has_started = False
        self._scores = LatestScores(task)
        self._last: AsynchronousRound | None = None
        self._now = 0.0

    @property
    def wake_s(self) -> float | None:
        times = super().wake_s, self._buffer.wake_s(self._now)
        return min((at for at in times if at is not None), default=None)

    def advance(self, now: float) -> bool:
        self._now = now
        if not self._has_started and (saved := self._task.progress.buffer):
            self._buffer.restore(saved, now)
        self._has_started = True
        self._buffer.give_up_overdue(now)
        should_plan = super().advance(now)
        if self._task.progress.ended:
            self._buffer.cancel(now)
        return should_plan

    def receive(self, event: UpdatesLost | Aggregated | Evaluated, now: float) -> None:
        super().receive(event, now)
        if self._task.progress.ended:
            self._buffer.cancel(now)

    def _new_round(self, now: float) -> SynchronousRound:
        earlier = self._last.choice if self._last else Choice({})
        self._last = AsynchronousRound(self._task, self._buffer, self._scores, earlier, now)
        return self._last

    def _may_start(self, now: float) -> bool:
        if self._buffer.is_empty:
            return super()._may_start(now)
        self._awaited = []
        return not (self._task.progress.ended or self._scoring or self._failed_on_every_device(now))


class AsynchronousRound(SynchronousRound):
    """One attempt at one step: fills the free seats, and aggregates what the buffer then holds."""

    def __init__(
        self, task: TaskRun, buffer: UpdateBuffer, scores: LatestScores, earlier: Choice, now: float
    ) -> None:
        """The server's rate and momentum are those of `earlier`, unless this round selects."""
        self._buffer, self._latest_scores, self._earlier = buffer, scores, earlier
        self._punctual: set[str] = set()
        """The devices whose updates came on time."""
        buffer.start_round(now)
        super().__init__(task, now)

    @property
    def choice(self) -> Choice:
        return self._choice

    def _describe_candidates(
        self,
        members: Sequence[str],
        outsiders: Sequence[str],
        losses: dict[str, float],
        step: str,
        now: float,
    ) -> None:
        super()._describe_candidates(members, outsiders, losses, step, now)
        seats = max(self._buffer.free_seats(now), 1)
        self._round = replace(self._round, seats=seats, asynchronous=True)

    def _allowed_s(self, usual_s: float) -> float:
        """`deadline_s` says when an order is overdue, and does not end it."""
        return max(usual_s, self._task.spec.deadline_s or 0)

    def _wanted_probe(self) -> Probe:
        return super()._wanted_probe() if self._round.members else Probe()

    def _end_probing(self, now: float) -> None:
        super()._end_probing(now)
        if self.stage == "abandoned" and not self._buffer.is_empty:  # nobody answered the probe
            self._go_on_without_selecting()

    def _start_training(self, silent: set[str], now: float) -> None:
        if not self._round.members:
            self._go_on_without_selecting()
            return
        super()._start_training(silent, now)
        sent, self._cohort = self._cohort.assignments, self._cohort_of([])
        self._buffer.add(map(self._pending, sent))
        self._earlier = self._choice
        if record := self._task.last_selection:
            busy = {**record.busy, **self._buffer.assignments}
            self._task.last_selection = replace(record, busy=busy)

    def _go_on_without_selecting(self) -> None:
        self._choice, self.stage = replace(self._earlier, notes={}), "training"

    def _pending(self, assignment: Assignment) -> PendingOrder:
        id, choice = assignment.device, self._choice
        candidate = replace(self._candidates[id], probe_loss=None)
        weight = choice.weights.get(id, candidate.samples)
        due_s = assignment.sent_s + self._patience_s(assignment, candidate)
        return PendingOrder(assignment, candidate, choice.reasons[id], weight, due_s)

    def _patience_s(self, assignment: Assignment, device: Candidate) -> float:
        """It doubles each time in a row that the device's update was too stale to count."""
        task, order = self._task, assignment.order
        if task.spec.deadline_s:
            return task.spec.deadline_s
        if task.fixed_work and task.roster.fixed_work.fit_s(device.id, task.name) is None:
            return assignment.allowed_s
        profile = task.state.devices[device.id]
        transfer_s = device.transfer_s + (0 if profile.up.last else _UNMEASURED_LINK_S)
        expected_s = self._compute_s(device, order.samples) + transfer_s
        return (OVERDUE_FACTOR * expected_s + _JITTER_S) * 2.0 ** min(profile.times_late, 6)

    def _end_training(self, now: float) -> None:
        task, buffer = self._task, self._buffer
        if task.unscored:
            return
        if buffer.is_ready(now):
            self._roster.lending.discard(task.name)
            self._close(buffer.take(now))
        elif buffer.is_empty:
            self._roster.lending.discard(task.name)
            self._record_empty_fits([each.assignment for each in buffer.take(now)], now)
            self._abandon("no update came in")
        elif self._needs_devices(now):
            self._begin(now)
            self.advance(now)

    def _needs_devices(self, now: float) -> bool:
        buffer = self._buffer
        if buffer.updates or buffer.awaits_updates(now) or buffer.free_seats(now) < 1:
            return False
        return bool(self._task.idle_devices(now)[0])

    def _close(self, ended: list[PendingOrder]) -> None:
        """From here on, the round's cohort is the devices whose orders it has taken."""
        by_id = {each.assignment.device: each for each in ended}
        others = [each.candidate for id, each in by_id.items() if id not in self._candidates]
        members, outsiders = [*self._round.members], [*self._round.outsiders]
        for each in others:
            is_member = each.cluster == self._task.progress.cluster or not self._round.members
            (members if is_member else outsiders).append(each)
        members, outsiders = (sorted(group, key=lambda c: c.id) for group in (members, outsiders))
        self._round = replace(self._round, members=members, outsiders=outsiders)
        self._candidates = self._candidates | {each.id: each for each in others}
        self._cohort = self._cohort_of([each.assignment for each in ended])
        self._punctual = {id for id, each in by_id.items() if each.was_on_time}
        staleness = fmean(map(self._staleness, self._cohort.accepted()))
        self._choice = replace(
            self._choice,
            reasons={id: each.reason for id, each in by_id.items()},
            weights={id: each.weight for id, each in by_id.items()},
            notes={**self._choice.notes, "staleness": staleness},
        )
        self._aggregate()

    def _cohort_of(self, assignments: list[Assignment]) -> Cohort:
        return Cohort(assignments, self._roster, self._task.spec.quorum, None)

    def _staleness(self, assignment: Assignment) -> int:
        return self._round.number - 1 - assignment.command.version

    def _contribution(self, assignment: Assignment, weight: float) -> Contribution:
        settings, staleness = self._task.spec.asynchronous, self._staleness(assignment)
        assert settings
        discount = settings.discount(staleness)
        if assignment.device in self._punctual:  # it is slow, and must not lose its share for that
            weight /= max(discount, (1 + staleness) ** -0.5)
        # Several buffers' updates are computed at the same time, and their steps add up.
        discount *= math.sqrt(min(1, self._cohort.outcomes["accepted"] / self._buffer.concurrency))
        fresh = super()._contribution(assignment, weight)
        return replace(fresh, staleness=staleness, discount=discount)

    def _device_record(self, assignment: Assignment) -> DeviceRecord:
        record = super()._device_record(assignment)
        record.staleness = self._staleness(assignment)
        return record

    def take_scores(self, scores: Evaluated, now: float) -> None:
        super().take_scores(scores, now)
        if self.stage == "abandoned":
            self._cancel_own_orders(now)

    def _new_evaluation(self, now: float) -> Evaluation:
        return RollingEvaluation(self._task, self._latest_scores, self._test_due, now)

    def _commit(self, now: float) -> None:
        self._buffer.save(self._round.number, now)
        super()._commit(now)

    def cancel(self, now: float) -> None:
        self._cancel_own_orders(now)
        super().cancel(now)

    def _cancel_own_orders(self, now: float) -> None:
        """The selector forgets a round that is not committed, so its orders must not outlast it."""
        self._buffer.cancel(now, from_version=self._round.number - 1)
