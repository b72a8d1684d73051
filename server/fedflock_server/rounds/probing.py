"""Before a selector chooses, the devices that it asks for report their loss on the model."""

from collections.abc import Collection, Mapping
from statistics import median

from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds.evaluation import expected_seconds
from fedflock_server.rounds.task import TIMEOUT_FACTOR, TaskRun
from fedflock_server.selection.base import Candidate, Probe

SHORTEST_WINDOW_S = 2.0


class Probing:
    """The step before selection in which some devices report their loss on the current model."""

    def __init__(
        self, task: TaskRun, probe: Probe, candidates: Mapping[str, Candidate], now: float
    ) -> None:
        self._task = task
        self.assignments = self._send(probe, candidates, now) if probe.devices else []
        self._awaited = sorted(self.assignments, key=lambda each: each.allowed_s)

    def closes_s(self) -> float | None:
        """When the window of the last unanswered probe closes. None if all have ended."""
        while self._awaited and self._awaited[-1].outcome:
            self._awaited.pop()
        return self._awaited[-1].sent_s + self._awaited[-1].allowed_s if self._awaited else None

    def losses(self) -> dict[str, float]:
        losses = ((each.device, each.metrics.loss_before) for each in self.assignments)
        return {id: loss for id, loss in losses if loss is not None}

    def extend(self, devices: Collection[str], now: float) -> bool:
        """Wait a little longer for these devices. Returns whether any of them may still answer."""
        waiting = [each for each in self.assignments if not each.outcome and each.device in devices]
        self._task.roster.give_up_on_silent([each.device for each in waiting], now)
        for each in waiting:
            each.allowed_s = now + SHORTEST_WINDOW_S / 10 - each.sent_s
        self._awaited.sort(key=lambda each: each.allowed_s)
        return not all(each.outcome for each in waiting)

    def _send(
        self, probe: Probe, candidates: Mapping[str, Candidate], now: float
    ) -> list[Assignment]:
        task, transfers = self._task, self._task.transfer_times()

        def expected_s(device: Candidate) -> float:
            batch_size = task.spec.training[task.setting(device.id)].batch_size
            scoring_s = device.seconds_per_sample * min(device.samples, probe.batches * batch_size)
            return transfers.download_s(task.state.devices[device.id]) + scoring_s

        expected = {id: expected_s(candidates[id]) for id in probe.devices}
        if task.fixed_work:  # a probe is a whole evaluation
            expected = expected_seconds(task, probe.devices)
        usual_s = median(expected.values())
        window_s = task.spec.report_window_s or max(SHORTEST_WINDOW_S, TIMEOUT_FACTOR * usual_s)
        # A device too slow for the window is still asked, which measures it, but is not awaited.
        allowed = {id: window_s if seconds <= window_s else 0 for id, seconds in expected.items()}
        return [
            task.send(id, "probe", seconds, now, probe_batches=probe.batches)
            for id, seconds in allowed.items()
        ]
