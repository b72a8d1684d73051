"""Which devices are connected, and what each is working on.

A device has at most one assignment. It keeps it until it reports, leaves, or rejoins without it,
even if the round has given up on it. So a frozen device is not chosen a second time.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from fedflock_common.privacy.steps import Spending
from fedflock_common.wire.orders import MASKING, Order, Report
from fedflock_server.fleet import measurements
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.fleet.backoffs import FAILURES_BEFORE_BACKOFF, Backoffs
from fedflock_server.fleet.crashes import CRASHES_BEFORE_BACKOFF, Crashes
from fedflock_server.fleet.fixed_work import NO_EXAMPLES, FixedWork
from fedflock_server.fleet.sites import Sites
from fedflock_server.state.commands import Cancel, Command, Notice, Send
from fedflock_server.state.events import Joined
from fedflock_server.state.records import Outcome
from fedflock_server.state.run_state import DeviceProfile, RunState
from fedflock_server.state.screening import is_set_aside, set_aside
from fedflock_server.state.warnings import Warnings

SILENCE_S = 10.0
"""A device that has work and gives no sign of life for this long counts as unresponsive."""

_OUTCOMES: dict[str, Outcome] = {
    "done": "accepted",
    "failed": "failed",
    "rejected": "rejected",
    "stopped": "failed",
    "declined": "declined",
}


class Roster:
    """Tracks which devices are connected or working, and takes their reports."""

    def __init__(
        self, state: RunState, outbox: list[Command], features: Mapping[str, frozenset[str]]
    ) -> None:
        """`features` are those that each task requires of a device."""
        self.connected: set[str] = set()
        self.heard_s: dict[str, float] = {}
        self.assignments: dict[str, Assignment] = {}
        self.stopping: dict[str, None] = {}
        """Devices whose round was cancelled, and that have not yet reported."""
        self.lending: set[str] = set()
        """Tasks whose cohort is training, so that other tasks may borrow their idle devices."""
        self.backoffs = Backoffs(state.devices, outbox)
        self.fixed_work = FixedWork()
        self.sites = Sites(state.devices)
        self.spending: dict[str, dict[str, Spending]] = defaultdict(dict)
        self.out_of_budget: dict[str, set[str]] = defaultdict(set)
        """By task, what each device's privacy ledger last showed, and those with nothing left."""
        self._state, self._devices = state, state.devices
        self._outbox, self._features = outbox, features
        self._holders: dict[str, list[str]] = {}
        """By task, the connected devices that have data for it, until one joins or leaves."""
        self._delivered: dict[str, int] = {}
        """Each device's last order whose update was accepted."""
        self._interrupted: dict[str, Assignment] = {}
        """What each device was working on when it left."""
        self._crashes = Crashes(state, Warnings(state, outbox))

    def is_usable(self, id: str, task: str, now: float) -> bool:
        """A device that the guards have set aside is usable only if no other device is there."""
        if not self.can_work(id, task, now):
            return False
        return not is_set_aside(self._state, task, id) or not any(
            self.can_work(other, task, now) and not is_set_aside(self._state, task, other)
            for other in self.connected
        )

    def can_work(self, id: str, task: str, now: float) -> bool:
        """Whether a connected device has data for the task, responds, and is not in backoff."""
        assignment, failure = self.assignments.get(id), self.backoffs.failures[task].get(id)
        return (
            task in self._devices[id].shards
            and id not in self.out_of_budget[task]
            and not (assignment and assignment.unresponsive)
            and not (failure and failure.backoff_until_s > now)
        )

    def is_unstable(self, id: str) -> bool:
        """It has crashed recently, so rounds do not wait for it to come back."""
        return self._crashes.is_unstable(id, self.connected)

    def usable(self, task: str, now: float) -> list[str]:
        if task not in self._holders:
            holders = (id for id in self.connected if task in self._devices[id].shards)
            self._holders[task] = sorted(holders)
        doubtful = {id for id, each in self.assignments.items() if each.unresponsive}
        doubtful.update(self.out_of_budget[task], self.backoffs.failures[task])
        doubtful.update(set_aside(self._state, task))
        holding = self._holders[task]
        return [id for id in holding if id not in doubtful or self.is_usable(id, task, now)]

    def absent(self) -> list[Assignment]:
        """The assignments of devices that have left and not returned."""
        ids = sorted(id for id in self._interrupted if id in self.assignments)
        return [self.assignments[id] for id in ids]

    def join(self, event: Joined, now: float) -> None:
        id = event.device
        device, shards = self._devices.setdefault(id, DeviceProfile({})), {}
        for task, shard in event.shards.items():
            if missing := ", ".join(sorted(self._features[task] - event.features)):
                text = f"{task}: {id} gets no work, because it does not support {missing}"
                self._outbox.append(Notice(f"{text}; upgrade fedflock on the device", warning=True))
                continue
            # Whole rounds measure its speed better than the few steps that it tries on starting.
            speeds = device.shards.get(task, shard).seconds_per_sample
            shards[task] = replace(shard, seconds_per_sample=speeds)
            if task in self.fixed_work.tasks:  # only a fit tells its size
                shards[task] = device.shards.get(task, shard)
        device.shards, device.features, device.connected = shards, event.features, True
        self._state.mark("devices", id)
        self.connected.add(id)
        self._holders.clear()
        self.sites.join(id, event.gateway)
        self.heard_s[id] = now

        assignment = self.assignments.get(id)
        lost = self._interrupted.pop(id, assignment)
        restarted = event.order is None and not event.reconnecting
        if restarted:
            self.fixed_work.forget(id)
        paused = lost and restarted and self._record_crash(id, lost.order.task, now)
        if assignment and (paused or assignment.outcome or assignment.order.task not in shards):
            self._drop(assignment, now)
            assignment = None
        if assignment and event.order != assignment.order.id:
            self._outbox.append(assignment.command)  # it restarted, or never got the order
        elif not assignment and event.order is not None and event.order != self._delivered.get(id):
            # If it only missed our reply, `Cancel` would discard an update that counts.
            self._outbox.append(Cancel(id, event.order))

    def leave(self, id: str, now: float) -> None:
        self.connected.discard(id)
        self._holders.clear()
        self._devices[id].connected = False
        self._state.mark("devices", id)
        if not (assignment := self.assignments.get(id)):
            return
        self._interrupted[id] = assignment
        # Training is worth waiting for: the device may be back before its deadline.
        is_awaited = assignment.order.work == "train" or assignment.order.masking
        if assignment.outcome or not is_awaited or self.is_unstable(id):
            self._drop(assignment, now)

    def send(self, assignment: Assignment) -> None:
        self.assignments[assignment.device] = assignment
        self.heard_s[assignment.device] = assignment.sent_s  # silence while idle does not count
        self._outbox.append(assignment.command)

    def amend(self, assignments: Sequence[Assignment], orders: Sequence[Order]) -> None:
        """Replace the orders of assignments whose commands have not yet been handed out."""
        amended: dict[int, Command] = {}
        for each, order in zip(assignments, orders, strict=True):
            amended[order.id] = each.command = replace(each.command, order=order)
            each.order = order
        for index, command in enumerate(self._outbox):
            if isinstance(command, Send):
                self._outbox[index] = amended.get(command.order.id, command)

    def take_report(self, id: str, report: Report, now: float) -> None:
        assignment = self.assignments.get(id)
        if assignment is None or assignment.order.id != report.order:
            return  # a duplicate, or from before a restart
        self._release(id)
        self._interrupted.pop(id, None)
        device, order = self._devices[id], assignment.order
        report, trained = measurements.bounded(report), order.work == "train"
        self._measure(assignment, report)
        self._take_spending(assignment, report, now)
        if assignment.outcome:
            if (trained or order.masking) and report.status == "done":
                self._outbox.append(Cancel(id, order.id))  # the update crossed the first `Cancel`
            return
        needs_loss = order.work == "probe" and MASKING not in self._features[order.task]
        if needs_loss and report.status == "done" and report.metrics.loss_before is None:
            report = replace(report, status="rejected", reason="its loss is not a number")
        is_fit = trained and report.status == "done" and order.task in self.fixed_work.tasks
        if is_fit and not report.metrics.samples_seen:  # it has no weight, and is no fault
            assignment.report = replace(report, reason=NO_EXAMPLES)
            assignment.end("declined", now)
            self._outbox.append(Cancel(id, order.id))
            return
        assignment.report = report
        assignment.end(_OUTCOMES[report.status], now)
        if report.status == "declined":
            self.backoffs.record_decline(id, report.reason, now)
        elif report.status != "done":
            self.backoffs.record_failure(id, order.task, report.reason or "it stopped unasked", now)
        elif trained:
            device.times_late, self._delivered[id] = 0, order.id
            self._crashes.record_update(id, now)
        elif order.masking:
            self._delivered[id] = order.id

    def _take_spending(self, assignment: Assignment, report: Report, now: float) -> None:
        """A device that has no budget left declines the order, and is not asked again."""
        id, order = assignment.device, assignment.order
        if not ((order.private or order.scoring) and (spending := report.metrics.spending)):
            return
        self.spending[order.task][id] = spending
        if spending.exhausted:
            self.out_of_budget[order.task].add(id)
            self._outbox.append(Notice(f"{order.task}: {id} has spent its privacy budget"))
        if spending.exhausted and not assignment.outcome:
            assignment.report = replace(report, reason="its privacy budget is spent")
            assignment.end("declined", now)

    def _measure(self, assignment: Assignment, report: Report) -> None:
        id, order, setting = assignment.device, assignment.order, assignment.setting
        device, is_fixed = self._devices[id], order.task in self.fixed_work.tasks
        paced = order.work == "train" and not is_fixed
        measurements.record(device, report, order, setting if paced else None)
        if is_fixed:
            self.fixed_work.record(id, device, order, report.metrics)
        elif order.work == "probe" and assignment.allowed_s == math.inf:  # a background probe
            measurements.record_recovery(device, report, order, setting)
        self._state.mark("devices", id)

    def give_up(self, assignment: Assignment, outcome: Outcome, now: float) -> None:
        """Stop waiting for the device, and tell it to stop."""
        id = assignment.device
        assignment.end(outcome, now)
        assignment.unresponsive = outcome == "lost"
        self._outbox.append(Cancel(id, assignment.order.id))
        if outcome == "late":
            self._devices[id].times_late += 1
            self._state.mark("devices", id)
        if id not in self.connected:
            self._release(id)

    def silence_limits(self, ids: Iterable[str]) -> Iterator[tuple[Assignment, float]]:
        """These devices' assignments that have no deadline, and when each becomes unresponsive."""
        for id in ids:
            each = self.assignments.get(id)
            if each and not each.unresponsive and (each.outcome or each.order.work != "train"):
                yield each, self.heard_s[id] + SILENCE_S

    def give_up_on_silent(self, ids: Iterable[str], now: float) -> bool:
        """Returns whether any of these devices has just become unresponsive."""
        silent = [each for each, limit_s in self.silence_limits(ids) if now >= limit_s]
        for assignment in silent:
            if not assignment.outcome:
                self.give_up(assignment, "lost", now)
            assignment.unresponsive = True
        return bool(silent)

    def _record_crash(self, id: str, task: str, now: float) -> bool:
        """Returns whether the device is now in backoff."""
        excess = self._crashes.record_crash(id, task, now) - CRASHES_BEFORE_BACKOFF
        self._devices[id].times_late = 0  # or its deadlines would double with each crash
        if excess < 0 or not self.is_unstable(id):
            return False
        self.backoffs.record_restart(id, excess, now)
        return True

    def failure_on_every_device(self, task: str) -> str | None:
        """The reason, if every device that ever had data for the task keeps failing at it."""
        failures = self.backoffs.failures[task]
        failing = {id for id, each in failures.items() if each.count >= FAILURES_BEFORE_BACKOFF}
        spent = self.out_of_budget[task]
        holders = (id for id, d in self._devices.items() if task in d.shards and id not in spent)
        if failing and all(id in failing or is_set_aside(self._state, task, id) for id in holders):
            return failures[min(failing)].reason
        return None

    def _drop(self, assignment: Assignment, now: float) -> None:
        if not assignment.outcome:
            self.give_up(assignment, "lost", now)
        self._release(assignment.device)

    def _release(self, id: str) -> None:
        self.assignments.pop(id, None)
        self.stopping.pop(id, None)
