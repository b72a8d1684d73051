"""One order to one device, from when it is sent until its outcome is recorded."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from fedflock_common.models.training import WorkMetrics
from fedflock_common.wire.orders import Report
from fedflock_server.selection.base import Candidate, Choice, Participation
from fedflock_server.state.commands import Send
from fedflock_server.state.records import DeviceRecord, Outcome
from fedflock_server.state.run_state import RunState


@dataclass
class Assignment:
    """The coordinator's record of one order to one device: its time limit and its outcome."""

    command: Send
    setting: int
    """The index of the task's training setting that the order uses."""
    sent_s: float
    allowed_s: float
    silence_s: float = math.inf
    """A device that trains is given up after this long without a sign of life."""
    outcome: Outcome | None = None
    """Set once, by `end`. Until then the round is waiting for the device."""
    ended_s: float = 0.0
    report: Report | None = None
    unresponsive: bool = False
    """The device fell silent, so no task counts on it until it reports."""
    cohort_outcomes: Counter[Outcome] | None = None
    """Shared by a round's assignments, so that the round need not count them at each event."""
    fetch_limit_s: float = 0.0
    """Up to this much time for downloading frozen tensors is added to `allowed_s`."""
    _fetched_s: float = 0.0

    def __post_init__(self) -> None:
        self.device, self.order = self.command.device, self.command.order

    @property
    def metrics(self) -> WorkMetrics:
        """What the device measured. Empty unless its work was accepted."""
        return self.report.metrics if self.report and self.outcome == "accepted" else WorkMetrics()

    def allow_for_fetching(self, now: float) -> None:
        fetched_s = min(now - self.sent_s, self.fetch_limit_s)
        self.allowed_s += fetched_s - self._fetched_s
        self._fetched_s = fetched_s

    def end(self, outcome: Outcome, now: float) -> None:
        self.outcome, self.ended_s = outcome, now
        if self.cohort_outcomes is not None:
            self.cohort_outcomes[outcome] += 1

    def reject(self, reason: str) -> None:
        """The guards have dropped an update that had been accepted, after its round closed."""
        assert self.report
        self.outcome = "rejected"
        self.report = replace(self.report, reason=f"its update was dropped: {reason}")

    def lose(self, reason: str) -> None:
        """An update that had been accepted did not reach the server."""
        assert self.report
        self.outcome, self.report = "lost", replace(self.report, reason=reason)

    def participation(self, appraisals: Mapping[str, Sequence[float]]) -> Participation:
        """The result as the selector sees it."""
        metrics = self.metrics
        return Participation(
            id=self.device,
            counted=self.outcome == "accepted",
            latency_s=self.ended_s - self.sent_s,
            compute_s=metrics.compute_s,
            samples_seen=metrics.samples_seen,
            loss=metrics.loss,
            rms_loss=metrics.rms_loss,
            loss_before=metrics.loss_before,
            appraisal=appraisals.get(self.device, ()),
        )

    def record(self, candidate: Candidate, choice: Choice, state: RunState) -> DeviceRecord:
        """The result as `rounds.jsonl` holds it."""
        report = self.report
        download, upload = (report.download, report.upload) if report else (None, None)
        return DeviceRecord(
            id=self.device,
            outcome=self.outcome or "lost",
            reason=choice.reasons[self.device],
            problem=report.reason if report and report.reason else None,
            samples=candidate.samples,
            setting=self.setting,
            codec=self.order.codec,
            loss=self.metrics.loss,
            compute_s=report.metrics.compute_s if report else None,
            download_s=download.seconds if download else None,
            upload_s=upload.seconds if upload else None,
            bytes_down=download.size if download else 0,
            bytes_up=upload.size if upload else 0,
            started_s=state.elapsed(self.sent_s),
            finished_s=state.elapsed(self.ended_s),
        )
