"""Who is here, and what each is doing.

A device has at most one job. It stays busy with it until it reports, leaves, or rejoins without
it, even if the round has given the job up. So a frozen device is not chosen a second time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fedflock_common.models.training import WorkMetrics
from fedflock_common.wire.orders import Order, Report
from fedflock_server.fleet import measurements
from fedflock_server.state.commands import Cancel, Command, Notice, Send
from fedflock_server.state.events import Joined
from fedflock_server.state.records import Outcome
from fedflock_server.state.run_state import DeviceProfile, RunState

FAILURES_BEFORE_REST = 3
FIRST_REST_S = 30
LONGEST_REST_S = 900
DECLINED_REST_S = 60
SILENCE_S = 10.0
"""A device that has work and gives no sign of life for this long is taken to be frozen."""

_OUTCOMES: dict[str, Outcome] = {
    "done": "accepted",
    "failed": "failed",
    "rejected": "rejected",
    "stopped": "failed",
    "declined": "declined",
}


@dataclass
class Assignment:
    device: str
    order: Order
    setting: int
    sent_s: float
    allowed_s: float
    outcome: Outcome | None = None
    """Set once. Until then the job is wanted."""
    ended_s: float = 0.0
    report: Report | None = None
    stuck: bool = False
    """Its device fell silent over it, so no task counts on that device until it reports."""
    called_off: bool = False
    """With its whole round. Its cluster's next round waits for the device to stop."""

    @property
    def metrics(self) -> WorkMetrics:
        """Empty unless its work counts."""
        return self.report.metrics if self.report and self.outcome == "accepted" else WorkMetrics()


@dataclass
class FailureRecord:
    """One device's failures in a row, at one task."""

    failures: int = 0
    reason: str = ""
    rests_until_s: float = 0.0


class Roster:
    def __init__(self, state: RunState, outbox: list[Command], order_ids: Iterator[int]) -> None:
        self.devices = state.devices
        self.order_ids = order_ids
        self.connected: set[str] = set()
        self.heard_s: dict[str, float] = {}
        self.assignments: dict[str, Assignment] = {}
        self.troubles: dict[str, dict[str, FailureRecord]] = defaultdict(dict)
        """By task, then by device."""
        self._outbox = outbox
        self._delivered: dict[str, int] = {}
        """Each device's last order whose update was accepted."""

    def holders(self, task: str) -> list[str]:
        """Connected devices with data for the task, in order of id."""
        return sorted(id for id in self.connected if task in self.devices[id].shards)

    def usable(self, task: str, now: float) -> list[str]:
        """Holders that are neither resting nor stuck."""
        resting = {id for id, t in self.troubles[task].items() if t.rests_until_s > now}
        stuck = {id for id, assignment in self.assignments.items() if assignment.stuck}
        return [id for id in self.holders(task) if id not in resting and id not in stuck]

    def join(self, event: Joined, now: float) -> None:
        id = event.device
        device = self.devices.setdefault(id, DeviceProfile({}))
        shards = dict(event.shards)
        for task in shards.keys() & device.shards.keys():
            # Whole rounds measure better than the few steps that it tried when it started.
            speeds = device.shards[task].seconds_per_sample
            shards[task] = replace(shards[task], seconds_per_sample=speeds)
        device.shards, device.connected = shards, True
        self.connected.add(id)
        self.heard_s[id] = now

        assignment = self.assignments.get(id)
        if assignment and (assignment.outcome or assignment.order.task not in shards):
            self._drop(assignment, now)
            assignment = None
        if assignment and event.order != assignment.order.id:
            self._outbox.append(Send(id, assignment.order))  # it restarted, or never got the order
        elif not assignment and event.order is not None and event.order != self._delivered.get(id):
            # Not if it merely missed our reply: `Cancel` would drop an update that counts.
            self._outbox.append(Cancel(id, event.order))

    def leave(self, id: str, now: float) -> None:
        self.connected.discard(id)
        if id in self.devices:
            self.devices[id].connected = False
        assignment = self.assignments.get(id)
        # Training is worth waiting for: the device may be back before its deadline.
        if assignment and (assignment.outcome or assignment.order.work != "train"):
            self._drop(assignment, now)

    def send(self, assignment: Assignment) -> None:
        self.assignments[assignment.device] = assignment
        self.heard_s[assignment.device] = assignment.sent_s  # an idle device owes us no word
        self._outbox.append(Send(assignment.device, assignment.order))

    def take_report(self, id: str, report: Report, now: float) -> None:
        assignment = self.assignments.get(id)
        if assignment is None or assignment.order.id != report.order:
            return  # a duplicate, or from before a restart
        del self.assignments[id]
        device, order = self.devices[id], assignment.order
        report, trained = measurements.bounded(report), order.work == "train"
        measurements.record(device, report, order.task, assignment.setting if trained else None)
        if assignment.outcome:
            if trained and report.status == "done":
                self._outbox.append(Cancel(id, order.id))  # its update crossed the first one
            return
        if order.work == "probe" and report.status == "done" and report.metrics.loss_before is None:
            report = replace(report, status="rejected", reason="its loss is not a number")
        assignment.outcome, assignment.ended_s, assignment.report = (
            _OUTCOMES[report.status],
            now,
            report,
        )
        if report.status == "declined":
            self._excuse(id, report.reason, now)
        elif report.status != "done":
            self.blame(id, order.task, report.reason or "it stopped unasked", now)
        elif trained:
            device.times_late, self._delivered[id] = 0, order.id

    def give_up(self, assignment: Assignment, outcome: Outcome, now: float) -> None:
        assignment.outcome, assignment.ended_s, assignment.stuck = outcome, now, outcome == "lost"
        self._outbox.append(Cancel(assignment.device, assignment.order.id))
        if outcome == "late":
            self.devices[assignment.device].times_late += 1
        if assignment.device not in self.connected:
            del self.assignments[assignment.device]

    def silences(self, ids: Iterable[str]) -> Iterator[tuple[Assignment, float]]:
        """These devices' jobs that no deadline watches, and when each is taken to be frozen."""
        for id in ids:
            assignment = self.assignments.get(id)
            if (
                assignment
                and not assignment.stuck
                and (assignment.outcome or assignment.order.work != "train")
            ):
                yield assignment, self.heard_s[id] + SILENCE_S

    def write_off_silent(self, ids: Iterable[str], now: float) -> bool:
        """Whether there were any."""
        silent = [assignment for assignment, frozen_s in self.silences(ids) if now >= frozen_s]
        for assignment in silent:
            if not assignment.outcome:
                self.give_up(assignment, "lost", now)
            assignment.stuck = True
        return bool(silent)

    def blame(self, id: str, task: str, reason: str, now: float) -> None:
        trouble = self.troubles[task].setdefault(id, FailureRecord())
        trouble.failures += 1
        trouble.reason = reason
        text = f"{task}: {id} failed: {reason}"
        if (excess := trouble.failures - FAILURES_BEFORE_REST) >= 0:
            rest_s = min(FIRST_REST_S * 2 ** min(excess, 10), LONGEST_REST_S)
            trouble.rests_until_s = now + rest_s
            text += f"; after {trouble.failures} failures in a row it rests for {rest_s} s"
        self._outbox.append(Notice(text, warning=True))

    def _excuse(self, id: str, reason: str, now: float) -> None:
        """It is no failure, and concerns every task."""
        for task in self.devices[id].shards:
            trouble = self.troubles[task].setdefault(id, FailureRecord())
            trouble.rests_until_s = max(trouble.rests_until_s, now + DECLINED_REST_S)
        text = f"{id} declines work, and is asked again in {DECLINED_REST_S} s: {reason}"
        self._outbox.append(Notice(text, warning=True))

    def forgive(self, id: str, task: str) -> None:
        """Its failures. One that has declined other work since its update goes on resting."""
        if (trouble := self.troubles[task].get(id)) and trouble.failures:
            del self.troubles[task][id]

    def hopeless(self, task: str) -> str | None:
        """The reason, if every device that ever had data for the task keeps failing at it."""
        troubles = self.troubles[task]
        failing = {id for id, t in troubles.items() if t.failures >= FAILURES_BEFORE_REST}
        if failing and all(id in failing for id, d in self.devices.items() if task in d.shards):
            return troubles[min(failing)].reason
        return None

    def rest_ends(self) -> Iterator[float]:
        for troubles in self.troubles.values():
            yield from (trouble.rests_until_s for trouble in troubles.values())

    def _drop(self, assignment: Assignment, now: float) -> None:
        if not assignment.outcome:
            self.give_up(assignment, "lost", now)
        self.assignments.pop(assignment.device, None)
