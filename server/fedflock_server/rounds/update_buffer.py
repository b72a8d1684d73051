"""The training orders of a task with asynchronous rounds, from when they are sent until they count.

- An order is *on time* until its `due_s`, while its device is connected. It then holds a seat.
- After that it is *overdue*. No round waits for it and another device gets its seat, but its update
  counts if it comes within `max_staleness` steps of the model.
- An order that is on time is never dropped for staleness: the round waits for it instead.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace

from pydantic import TypeAdapter

from fedflock_common.wire.orders import Order
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds.cohort import Cohort
from fedflock_server.rounds.task import LINK_CHECK_ROUNDS, TaskRun
from fedflock_server.selection.base import Candidate
from fedflock_server.state.buffer import SavedBuffer, SavedOrder
from fedflock_server.state.commands import Cancel, Send
from fedflock_server.workflow.asynchronous import Asynchronous

MOST_ORDERS_A_SEAT = 2
"""With the overdue ones, at most this many times `devices_per_round` orders are out."""
_ORDER = TypeAdapter(Order)


@dataclass(frozen=True)
class PendingOrder:
    """A training order that no round has recorded yet, with what its selector said of it."""

    assignment: Assignment
    candidate: Candidate
    reason: str
    weight: float
    due_s: float
    arrived_s: float | None = None
    """When its update arrived, if that was before a restart."""

    @property
    def was_on_time(self) -> bool:
        return (self.arrived_s or self.assignment.ended_s) <= self.due_s

    @property
    def version(self) -> int:
        return self.assignment.command.version


class UpdateBuffer:
    """One task's pending orders, at most one for each device, and the updates that have arrived.

    It is consulted at every event, so it keeps counts and sorted lists, and scans once in a round.
    """

    def __init__(self, task: TaskRun, settings: Asynchronous) -> None:
        self._task, self._roster, self._settings = task, task.roster, settings
        self._pending: dict[str, PendingOrder] = {}
        self.concurrency = task.spec.devices_per_round
        """How many devices train at a time: fewer than the seats, in a small fleet."""
        self._restored_s = self._resumes_s = 0.0
        """When the saved orders were sent again, and when their commit had been made."""
        self._index()

    def __contains__(self, device: object) -> bool:
        """Whether the device's update is waiting here."""
        found = self._pending.get(device) if isinstance(device, str) else None
        return found is not None and found.assignment.outcome == "accepted"

    @property
    def assignments(self) -> dict[str, Assignment]:
        """Those whose updates are waiting here, by device."""
        return {id: each.assignment for id, each in self._pending.items() if id in self}

    @property
    def updates(self) -> int:
        return self._cohort.outcomes["accepted"]

    @property
    def is_empty(self) -> bool:
        """No update is here, and none can still come."""
        return self._cohort.closed and not self.updates

    def wake_s(self, now: float) -> float | None:
        """When an order is next given up, or a reason to wait ends."""
        lasts = (self._last_due_s(each, now) for each in (self._on_time, self._required))
        times = [self._cohort.wake_s, *lasts, self._resumes_s if self._resumes_s > now else None]
        return min((at for at in times if at is not None), default=None)

    def give_up_overdue(self, now: float) -> None:
        self._cohort.give_up_overdue(now)

    def awaits_updates(self, now: float) -> bool:
        return self._last_due_s(self._on_time, now) is not None

    def is_ready(self, now: float) -> bool:
        """Whether the round may close."""
        if now < self._resumes_s or self._last_due_s(self._required, now) is not None:
            return False
        size = self._settings.buffer_size(self.concurrency)
        return self.updates >= (size if self.awaits_updates(now) else 1)

    def free_seats(self, now: float) -> int:
        seats = self._task.spec.devices_per_round
        live = [p for p in self._pending.values() if p.assignment.outcome in (None, "accepted")]
        taken = sum(now < p.due_s and p.assignment.device in self._roster.connected for p in live)
        return min(seats - taken, MOST_ORDERS_A_SEAT * seats - len(live))

    def add(self, orders: Iterable[PendingOrder]) -> None:
        for each in orders:
            self._pending.pop(each.assignment.device, None)  # an order that has failed
            self._pending[each.assignment.device] = each
        self._index()

    def take(self, now: float) -> list[PendingOrder]:
        """End the round: remove the orders that have ended, and return them by device."""
        for each in self._pending.values():
            if not each.assignment.outcome and self._is_last_chance(each):
                is_there = each.assignment.device in self._roster.connected
                self._roster.give_up(each.assignment, "late" if is_there else "lost", now)
        ended = sorted(id for id, each in self._pending.items() if each.assignment.outcome)
        taken = [self._pending.pop(id) for id in ended]
        self._index()
        return taken

    def cancel(self, now: float, from_version: int = 0) -> None:
        """Stop the orders that were sent with this model or a later one, and drop their updates."""
        for id, each in list(self._pending.items()):
            if each.version < from_version:
                continue
            assignment = self._pending.pop(id).assignment
            if assignment.outcome == "accepted":
                self._task.outbox.append(Cancel(id, assignment.order.id))
            elif not assignment.outcome:
                if now < each.due_s:  # the next round waits for it to stop
                    self._roster.stopping[id] = None
                self._roster.give_up(assignment, "surplus", now)
        self._index()

    def save(self, round: int, now: float) -> None:
        """Have the commit of `round` store the orders that were sent before it closed."""
        task = self._task
        orders = [
            _saved(each)
            for each in self._pending.values()
            if each.version < round and each.assignment.outcome in (None, "accepted")
        ]
        used = {id: n for id, n in task.link_used.items() if 0 <= round - n < LINK_CHECK_ROUNDS}
        task.progress.buffer = SavedBuffer(orders, now, used)
        task.state.mark("tasks", task.name, "buffer")

    def restore(self, saved: SavedBuffer, now: float) -> None:
        """Send the saved orders again, to those of their devices that are idle."""
        task, idle = self._task, {id for ids in self._task.idle_devices(now) for id in ids}
        kept = [each for each in saved.orders if each.device in idle]
        self._restored_s, self._resumes_s = now, saved.committed_s
        candidates = task.candidates((each.device for each in kept), {})
        self.add([self._send_again(*pair, now) for pair in zip(kept, candidates, strict=True)])
        task.link_used |= saved.link_used

    def _send_again(self, saved: SavedOrder, candidate: Candidate, now: float) -> PendingOrder:
        """If time has passed since the commit, as on a real clock, its time starts anew."""
        task = self._task
        sent_s = now if now > self._resumes_s else saved.sent_s
        order = replace(_ORDER.validate_python(saved.order), id=next(task.order_ids))
        command = Send(saved.device, order, saved.version)
        assignment = Assignment(command, saved.setting, sent_s, saved.allowed_s + now - sent_s)
        self._roster.send(assignment)
        self._roster.heard_s[saved.device] = now
        # The assignment keeps the plain command, for a device that rejoins and starts again.
        task.outbox[-1] = replace(command, first_sent_s=sent_s)
        delay_s = sent_s - saved.sent_s
        times = saved.due_s + delay_s, saved.arrived_s and saved.arrived_s + delay_s
        return PendingOrder(assignment, candidate, saved.reason, saved.weight, *times)

    def start_round(self, now: float) -> None:
        task = self._task
        usable = len(task.roster.usable(task.name, now))
        self.concurrency = max(1, min(task.spec.devices_per_round, usable))
        self._index()

    def _is_last_chance(self, order: PendingOrder) -> bool:
        return self._task.next_round - 1 - order.version >= self._settings.max_staleness

    def _index(self) -> None:
        pending = list(self._pending.values())
        # It never has a quorum, so it gives up only on silent devices and after many deadlines.
        self._cohort = Cohort([each.assignment for each in pending], self._roster, math.inf, None)
        self._on_time = sorted(pending, key=lambda each: each.due_s)
        required = [each for each in pending if self._is_last_chance(each)]
        required += [  # these had arrived before the restart, so the round would have had them
            replace(each, due_s=each.due_s + self._restored_s - each.assignment.sent_s)
            for each in pending
            if each.arrived_s is not None
        ]
        self._required = sorted(required, key=lambda each: each.due_s)
        """The round does not close while one of these is on time."""

    def _last_due_s(self, orders: list[PendingOrder], now: float) -> float | None:
        """When the last of them becomes overdue, or None if none is on time. Shortens the list."""
        while orders and orders[-1].due_s > now:
            assignment = orders[-1].assignment
            if not assignment.outcome and assignment.device in self._roster.connected:
                return orders[-1].due_s
            orders.pop()
        return None


def _saved(pending: PendingOrder) -> SavedOrder:
    assignment = pending.assignment
    return SavedOrder(
        device=assignment.device,
        order=_ORDER.dump_python(assignment.order, mode="json"),
        version=pending.version,
        setting=assignment.setting,
        sent_s=assignment.sent_s,
        due_s=pending.due_s,
        allowed_s=assignment.allowed_s,
        reason=pending.reason,
        weight=pending.weight,
        arrived_s=pending.arrived_s or (assignment.ended_s if assignment.outcome else None),
    )
