"""Starts a task's synchronous rounds, one after another.

If the selector allows overlap, the next round trains while this one is scored. That round is not
aggregated until then, and is cancelled if the score ends the task or rejects the model.
"""

from fedflock_server.rounds.synchronous_round import SynchronousRound
from fedflock_server.rounds.task import TaskRun
from fedflock_server.state.events import Aggregated, Evaluated, UpdatesLost


class SynchronousProtocol:
    """Runs a task's rounds one after another, each waiting for its whole cohort or its deadline."""

    def __init__(self, task: TaskRun) -> None:
        self._task = task
        self._current: SynchronousRound | None = None
        self._scoring: SynchronousRound | None = None
        """The round before the current one, while the two overlap."""
        self._awaited: list[str] = []
        """Busy devices for which the next round is waiting."""

    @property
    def wake_s(self) -> float | None:
        if self._current:
            return self._current.wake_s
        return min((at for _, at in self._task.roster.silence_limits(self._awaited)), default=None)

    def advance(self, now: float) -> bool:
        task = self._task
        while self._current or self._may_start(now):
            self._current = round = self._current or self._new_round(now)
            round.advance(now)
            if round.stage == "evaluating" and self._failed_on_every_device(now):
                self._current = None
            if round.stage not in ("committed", "abandoned"):
                break
            self._current = None
        lost_device = task.roster.give_up_on_silent(self._awaited, now)
        return lost_device or task.progress.status != "running"

    def receive(self, event: UpdatesLost | Aggregated | Evaluated, now: float) -> None:
        round = self._scoring or self._current
        assert round
        if isinstance(event, UpdatesLost):
            round.take_losses(event)
            return
        round.take_verdicts(event)
        if isinstance(event, Aggregated):
            if round.allow_overlap(now):
                members, _ = self._task.idle_devices(now)
                self._scoring = round
                self._current = self._new_round(now) if members and self._has_cohort(now) else None
            return
        round.take_scores(event, now)
        if self._scoring:
            self._scoring = None
            if self._current and (round.stage == "abandoned" or self._task.progress.ended):
                self._current.cancel(now)
                self._current = None
        elif round.stage != "evaluating":
            self._current = None

    def _new_round(self, now: float) -> SynchronousRound:
        return SynchronousRound(self._task, now)

    def _has_cohort(self, now: float) -> bool:
        """Whether enough devices are idle, given that one of the task's cluster is."""
        return True

    def _may_start(self, now: float) -> bool:
        task, roster, self._awaited = self._task, self._task.roster, []
        if task.progress.ended or self._scoring or self._failed_on_every_device(now):
            return False
        if task.end_if_budget_is_spent(now):
            return False
        # After a cancelled round, the first device to stop must not have the next one to itself.
        for id in roster.stopping:
            own = task.state.clusters[id] == task.progress.cluster
            if own and roster.is_usable(id, task.name, now):
                self._awaited = [id]
                return False
        members = task.members(now)
        if any(id not in roster.assignments for id in members) and self._has_cohort(now):
            return True
        self._awaited = members
        if not members:
            task.progress.status = "waiting"
            task.notify("its cluster has no device left", warning=True)
        return False

    def _failed_on_every_device(self, now: float) -> bool:
        if reason := self._task.roster.failure_on_every_device(self._task.name):
            self._task.end("failed", f"on every device: {reason}", now)
        return bool(reason)
