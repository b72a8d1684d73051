"""Federated evaluation: devices score a round's model on the samples that they held back.

Devices of every cluster are asked, each as soon as it is idle, since one cluster may lack whole
classes. The poll ends when all have answered, or when its window has closed on at least one answer.
"""

from statistics import median

from fedflock_common.config.seeds import derive_seed
from fedflock_common.models.score import Score, pool
from fedflock_server.fleet.roster import Assignment
from fedflock_server.rounds.task import MARGIN, TaskRun

MAX_POLLED = 50
"""Always the same ones, so that rounds can be compared."""
SHORTEST_WINDOW_S = 10.0
_SHARE_HELD_BACK = 0.15
"""Scoring what a device held back takes about as long as training on this share of the rest."""


class FederatedEvaluation:
    def __init__(self, task: TaskRun, now: float) -> None:
        self._task, self._roster = task, task.roster
        self._assignments: list[Assignment] = []
        self._unasked: list[str] = []
        self._now = self._closes_s = now
        self._open(now)

    def advance(self, now: float) -> tuple[Score, Score | None] | None:
        """The validation and test scores, once the poll has ended."""
        roster = self._roster
        waiting = [assignment for assignment in self._assignments if not assignment.outcome]
        roster.write_off_silent([assignment.device for assignment in waiting], now)
        answers = [
            assignment.report
            for assignment in self._assignments
            if assignment.outcome == "accepted" and assignment.report
        ]
        validation = pool([answer.metrics.validation for answer in answers])
        usable = set(roster.usable(self._task.name, now))
        self._unasked = [id for id in self._unasked if id in usable]
        settled = not self._unasked and all(assignment.outcome for assignment in self._assignments)
        if validation and (settled or now >= self._closes_s):
            for assignment in self._assignments:
                if not assignment.outcome:
                    roster.give_up(assignment, "surplus", now)
            return validation, pool([answer.metrics.test for answer in answers])
        if settled:
            for assignment in self._assignments:
                if assignment.outcome == "accepted":
                    roster.blame(
                        assignment.device, self._task.name, "too few samples to hold any back", now
                    )
            self._assignments = []
            self._open(now)
        roster.write_off_silent(self._unasked, now)
        for id in [id for id in self._unasked if id not in roster.assignments]:
            self._unasked.remove(id)
            self._assignments.append(self._task.order(id, "evaluate", self._closes_s - now, now))
        self._now = now
        return None

    def alarms(self) -> list[float]:
        watched = [
            *self._unasked,
            *(assignment.device for assignment in self._assignments if not assignment.outcome),
        ]
        alarms = [self._closes_s, *(frozen_s for _, frozen_s in self._roster.silences(watched))]
        return [alarm for alarm in alarms if alarm > self._now]

    def _open(self, now: float) -> None:
        task = self._task
        usable = task.roster.usable(task.name, now)
        polled = sorted(usable, key=lambda id: derive_seed(task.seed, id, "poll"))[:MAX_POLLED]
        transfers = task.transfer_times()
        expected = {
            each.id: transfers.download_s(task.state.devices[each.id])
            + _SHARE_HELD_BACK * each.samples * each.seconds_per_sample
            for each in task.candidates(sorted(polled), {})
        }
        usual_s = median(expected.values() or [0])
        window_s = task.spec.report_window_s or max(SHORTEST_WINDOW_S, MARGIN * usual_s)
        self._unasked = [
            id for id, seconds in expected.items() if seconds <= max(window_s, usual_s)
        ]
        self._now, self._closes_s = now, now + window_s
