"""Who is here, and what each is doing.

A device has at most one job. It stays busy with it until it reports, leaves, or rejoins without
it, even if the round has given the job up. So a frozen device is not chosen a second time.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fedflock_common.models.training import Effort
from fedflock_common.wire.orders import Order, Report
from fedflock_server.fleet import measurements
from fedflock_server.state.commands import Cancel, Command, Notice, Send
from fedflock_server.state.events import Joined
from fedflock_server.state.records import Outcome
from fedflock_server.state.run_state import Device, State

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
class Job:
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
    def effort(self) -> Effort:
        """Empty unless its work counts."""
        return self.report.effort if self.report and self.outcome == "accepted" else Effort()


@dataclass
class Trouble:
    """One device's failures in a row, at one task."""

    failures: int = 0
    reason: str = ""
    rests_until_s: float = 0.0


class Roster:
    def __init__(self, state: State, outbox: list[Command], order_ids: Iterator[int]) -> None:
        self.devices = state.devices
        self.order_ids = order_ids
        self.connected: set[str] = set()
        self.heard_s: dict[str, float] = {}
        self.jobs: dict[str, Job] = {}
        self.troubles: dict[str, dict[str, Trouble]] = defaultdict(dict)
        """By task, then by device."""
        self._outbox = outbox
        self._delivered: dict[str, int] = {}
        """Each device's last order whose update was accepted."""

    def holders(self, task: str) -> list[str]:
        """Connected devices with data for the task, in order of id."""
        return sorted(id for id in self.connected if task in self.devices[id].holdings)

    def usable(self, task: str, now: float) -> list[str]:
        """Holders that are neither resting nor stuck."""
        resting = {id for id, t in self.troubles[task].items() if t.rests_until_s > now}
        stuck = {id for id, job in self.jobs.items() if job.stuck}
        return [id for id in self.holders(task) if id not in resting and id not in stuck]

    def join(self, event: Joined, now: float) -> None:
        id = event.device
        device = self.devices.setdefault(id, Device({}))
        holdings = dict(event.holdings)
        for task in holdings.keys() & device.holdings.keys():
            # Whole rounds measure better than the few steps that it tried when it started.
            speeds = device.holdings[task].seconds_per_sample
            holdings[task] = replace(holdings[task], seconds_per_sample=speeds)
        device.holdings, device.connected = holdings, True
        self.connected.add(id)
        self.heard_s[id] = now

        job = self.jobs.get(id)
        if job and (job.outcome or job.order.task not in holdings):
            self._drop(job, now)
            job = None
        if job and event.order != job.order.id:
            self._outbox.append(Send(id, job.order))  # it restarted, or never got the order
        elif not job and event.order is not None and event.order != self._delivered.get(id):
            # Not if it merely missed our reply: `Cancel` would drop an update that counts.
            self._outbox.append(Cancel(id, event.order))

    def leave(self, id: str, now: float) -> None:
        self.connected.discard(id)
        if id in self.devices:
            self.devices[id].connected = False
        job = self.jobs.get(id)
        # Training is worth waiting for: the device may be back before its deadline.
        if job and (job.outcome or job.order.work != "train"):
            self._drop(job, now)

    def send(self, job: Job) -> None:
        self.jobs[job.device] = job
        self.heard_s[job.device] = job.sent_s  # an idle device owes us no word
        self._outbox.append(Send(job.device, job.order))

    def take_report(self, id: str, report: Report, now: float) -> None:
        job = self.jobs.get(id)
        if job is None or job.order.id != report.order:
            return  # a duplicate, or from before a restart
        del self.jobs[id]
        device, order = self.devices[id], job.order
        report, trained = measurements.bounded(report), order.work == "train"
        measurements.record(device, report, order.task, job.setting if trained else None)
        if job.outcome:
            if trained and report.status == "done":
                self._outbox.append(Cancel(id, order.id))  # its update crossed the first one
            return
        if order.work == "probe" and report.status == "done" and report.effort.loss_before is None:
            report = replace(report, status="rejected", reason="its loss is not a number")
        job.outcome, job.ended_s, job.report = _OUTCOMES[report.status], now, report
        if report.status == "declined":
            self._excuse(id, report.reason, now)
        elif report.status != "done":
            self.blame(id, order.task, report.reason or "it stopped unasked", now)
        elif trained:
            device.times_late, self._delivered[id] = 0, order.id

    def give_up(self, job: Job, outcome: Outcome, now: float) -> None:
        job.outcome, job.ended_s, job.stuck = outcome, now, outcome == "lost"
        self._outbox.append(Cancel(job.device, job.order.id))
        if outcome == "late":
            self.devices[job.device].times_late += 1
        if job.device not in self.connected:
            del self.jobs[job.device]

    def silences(self, ids: Iterable[str]) -> Iterator[tuple[Job, float]]:
        """These devices' jobs that no deadline watches, and when each is taken to be frozen."""
        for id in ids:
            job = self.jobs.get(id)
            if job and not job.stuck and (job.outcome or job.order.work != "train"):
                yield job, self.heard_s[id] + SILENCE_S

    def write_off_silent(self, ids: Iterable[str], now: float) -> bool:
        """Whether there were any."""
        silent = [job for job, frozen_s in self.silences(ids) if now >= frozen_s]
        for job in silent:
            if not job.outcome:
                self.give_up(job, "lost", now)
            job.stuck = True
        return bool(silent)

    def blame(self, id: str, task: str, reason: str, now: float) -> None:
        trouble = self.troubles[task].setdefault(id, Trouble())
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
        for task in self.devices[id].holdings:
            trouble = self.troubles[task].setdefault(id, Trouble())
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
        if failing and all(id in failing for id, d in self.devices.items() if task in d.holdings):
            return troubles[min(failing)].reason
        return None

    def rest_ends(self) -> Iterator[float]:
        for troubles in self.troubles.values():
            yield from (trouble.rests_until_s for trouble in troubles.values())

    def _drop(self, job: Job, now: float) -> None:
        if not job.outcome:
            self.give_up(job, "lost", now)
        self.jobs.pop(job.device, None)
