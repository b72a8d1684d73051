"""Before a selector chooses, the devices that it asks for report their loss on the model."""

from collections.abc import Collection, Mapping
from statistics import median

from fedflock_server.fleet.roster import Assignment
from fedflock_server.rounds.task import MARGIN, TaskRun
from fedflock_server.selection.base import Candidate, Probe

SHORTEST_WINDOW_S = 2.0


class Probing:
    def __init__(
        self, task: TaskRun, probe: Probe, offered: Mapping[str, Candidate], now: float
    ) -> None:
        self._task = task
        self.assignments = self._send(probe, offered, now) if probe.devices else []
        self._awaited = sorted(self.assignments, key=lambda assignment: assignment.allowed_s)

    def closes_s(self) -> float | None:
        """When the last open probe's window does, if any is open. Every event asks for it."""
        while self._awaited and self._awaited[-1].outcome:
            self._awaited.pop()
        return self._awaited[-1].sent_s + self._awaited[-1].allowed_s if self._awaited else None

    def losses(self) -> dict[str, float]:
        return {
            assignment.device: loss
            for assignment in self.assignments
            if (loss := assignment.metrics.loss_before) is not None
        }

    def stretch(self, devices: Collection[str], now: float) -> bool:
        """Wait a little longer for these, but not for the dead. Whether any may yet answer."""
        waiting = [
            assignment
            for assignment in self.assignments
            if not assignment.outcome and assignment.device in devices
        ]
        self._task.roster.write_off_silent([assignment.device for assignment in waiting], now)
        for assignment in waiting:
            assignment.allowed_s = now + SHORTEST_WINDOW_S / 10 - assignment.sent_s
        self._awaited.sort(key=lambda assignment: assignment.allowed_s)
        return not all(assignment.outcome for assignment in waiting)

    def _send(self, probe: Probe, offered: Mapping[str, Candidate], now: float) -> list[Assignment]:
        task, transfers = self._task, self._task.transfer_times()

        def expected_s(device: Candidate) -> float:
            batch_size = task.spec.training[task.setting(device.id)].batch_size
            scoring_s = device.seconds_per_sample * min(device.samples, probe.batches * batch_size)
            return transfers.download_s(task.state.devices[device.id]) + scoring_s

        expected = {id: expected_s(offered[id]) for id in probe.devices}
        usual_s = median(expected.values())
        window_s = task.spec.report_window_s or max(SHORTEST_WINDOW_S, MARGIN * usual_s)
        # One that cannot make the window is still asked, which measures it, but not waited for.
        allowed = {id: window_s if seconds <= window_s else 0 for id, seconds in expected.items()}
        return [
            task.order(id, "probe", seconds, now, probe_batches=probe.batches)
            for id, seconds in allowed.items()
        ]
