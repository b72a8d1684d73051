"""The devices that train in one synchronous round, with its quorum and their deadlines."""

import heapq
import math
from collections import Counter

from fedflock_server.fleet.assignment import Assignment
from fedflock_server.fleet.roster import Roster
from fedflock_server.state.records import Outcome

SHORTEST_DEADLINE_S = 10.0
SHORTEST_UNSTABLE_DEADLINE_S = 3.0
"""For a device that has crashed recently. A board that loses power closes no connection."""
MOST_DEADLINES = 10


class Cohort:
    """The devices that train in one round, with the round's quorum and their deadlines.

    It is consulted at every event, so it keeps counts and a heap, and does not scan the devices.
    """

    def __init__(
        self,
        assignments: list[Assignment],
        roster: Roster,
        quorum: float,
        enough: int | None,
        absent_until_s: float = math.inf,
    ) -> None:
        """From `absent_until_s` on, a round with a quorum waits for no disconnected device."""
        self._absent_until_s, self._waits_for_absent = absent_until_s, True
        self.assignments, self.outcomes = assignments, Counter[Outcome]()
        self.outcomes.update(each.outcome for each in assignments if each.outcome)
        for assignment in assignments:
            assignment.cohort_outcomes = self.outcomes
        self._roster, self._quorum, self._enough = roster, quorum, enough
        self._deadlines: list[tuple[float, int]] = []
        """A heap of times and indices. A time may be out of date, but is never too late."""
        self._had_quorum: bool | None = None

    @property
    def closed(self) -> bool:
        return self.outcomes.total() == len(self.assignments)

    @property
    def has_quorum(self) -> bool:
        return self.outcomes["accepted"] / self._wanted >= self._quorum

    @property
    def spare(self) -> int:
        """How many of the accepted updates the quorum can do without."""
        accepted, wanted = self.outcomes["accepted"], self._wanted
        return sum(fewer / wanted >= self._quorum for fewer in range(1, accepted))

    @property
    def _wanted(self) -> int:
        willing = len(self.assignments) - self.outcomes["declined"]
        return max(1, min(self._enough or willing, willing))

    def accepted(self) -> list[Assignment]:
        return [each for each in self.assignments if each.outcome == "accepted"]

    def give_up_overdue(self, now: float) -> None:
        """Give up on devices past their deadline, and on all once enough updates have arrived."""
        roster, overdue = self._roster, []
        if not self.closed and self.outcomes["accepted"] >= self._wanted:
            for assignment in self.assignments:
                if not assignment.outcome:
                    roster.give_up(assignment, "surplus", now)
        self._waits_for_absent = now < self._absent_until_s
        if self.has_quorum and not self._waits_for_absent:
            self._give_up_absent(now)
        while (deadline_s := self._next_deadline_s()) is not None and deadline_s <= now:
            overdue.append(heapq.heappop(self._deadlines)[1])
        for assignment in (self.assignments[index] for index in sorted(overdue)):
            heard = now - roster.heard_s[assignment.device] < SHORTEST_DEADLINE_S / 2
            alive = heard and assignment.device in roster.connected
            roster.give_up(assignment, "late" if alive else "lost", now)

    @property
    def wake_s(self) -> float | None:
        deadline_s = self._next_deadline_s()
        if deadline_s is not None and self._waits_for_absent:
            return min(deadline_s, self._absent_until_s)
        return deadline_s

    def _give_up_absent(self, now: float) -> None:
        for assignment in self._roster.absent():
            if assignment.cohort_outcomes is self.outcomes and not assignment.outcome:
                self._roster.give_up(assignment, "lost", now)

    def _next_deadline_s(self) -> float | None:
        if self._had_quorum != self.has_quorum:  # reaching the quorum brings deadlines forward
            self._had_quorum = self.has_quorum
            self._deadlines = sorted(
                (self._deadline_s(each), index) for index, each in enumerate(self.assignments)
            )
        while self._deadlines:
            noted_s, index = self._deadlines[0]
            if self.assignments[index].outcome:
                heapq.heappop(self._deadlines)
            elif (deadline_s := self._deadline_s(self.assignments[index])) > noted_s:
                heapq.heapreplace(self._deadlines, (deadline_s, index))
            else:
                return deadline_s
        return None

    def _deadline_s(self, assignment: Assignment) -> float:
        heard_s = self._roster.heard_s[assignment.device]
        if self._had_quorum:
            return min(assignment.sent_s + assignment.allowed_s, heard_s + assignment.silence_s)
        silent_s = heard_s + min(assignment.allowed_s, assignment.silence_s)
        return min(silent_s, assignment.sent_s + MOST_DEADLINES * assignment.allowed_s)
