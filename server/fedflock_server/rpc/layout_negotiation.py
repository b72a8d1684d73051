"""A task on users' own data has no model until the fleet has agreed on that data's layout.

Devices describe their data and wait, for as long as `Gathering` says. If that leaves a task without
a layout, another negotiation starts when a device with data for the task arrives. A private task
needs its devices together, so they go on waiting instead.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping, Set

import grpc

from fedflock_common.data.own_data import Description
from fedflock_common.errors import InputError
from fedflock_common.io.text import count
from fedflock_common.wire.orders import (
    DIFFERENTIAL_PRIVACY,
    MASKING,
    READING_FEATURES,
    STABLE_SPLIT,
)
from fedflock_common.wire.v1.fleet_pb2 import DescribeResponse
from fedflock_common.wire.v1.statistics_pb2 import StatisticsReply
from fedflock_server.fleet.gathering import Gathering
from fedflock_server.rpc.statistics_calls import StatisticsCalls
from fedflock_server.rpc.transport import CloseSession, GrpcTransport
from fedflock_server.state.events import DevicesExpected

log = logging.getLogger("fedflock")

_DESCRIBING_FEATURES = READING_FEATURES | {MASKING, DIFFERENTIAL_PRIVACY}
_ASK_AGAIN = CloseSession(grpc.StatusCode.UNAVAILABLE, "a task has its layout now; ask again")


class LayoutNegotiation:
    """Collects devices' descriptions of their data, then fixes each task's classes and columns."""

    def __init__(self, transport: GrpcTransport) -> None:
        self._transport, self._runtime, self._run = (
            transport,
            transport.runtime,
            transport.runtime.run,
        )
        self._descriptions: dict[str, dict[str, Description]] = defaultdict(dict)
        self._expected: Set[str] | None = None
        self._older: set[str] = set()
        self._lock, self._calls = asyncio.Lock(), StatisticsCalls()
        self._is_measuring = False
        self._closers: set[asyncio.Task[None]] = set()
        self._open(first=self._run.coordinator.state.origin_s is None)

    async def take_part(
        self, id: str, descriptions: Mapping[str, Description], features: Set[str]
    ) -> DescribeResponse:
        """Returns when the negotiation has ended, or has a request for the device."""
        async with self._lock:
            wanted = descriptions.keys() & self._run.workflow.tasks.keys() - self._run.models.keys()
            if not (self._first or wanted):
                return DescribeResponse()
            self._older = self._older - {id} if STABLE_SPLIT in features else self._older | {id}
            for task in wanted:
                needed = self._run.workflow.tasks[task].required_features
                if lacking := sorted(_DESCRIBING_FEATURES & (needed - features)):
                    cause = f"its fedflock does not support {lacking[0]}, and needs an upgrade"
                    self._run.checks[task].note_findings(id, {"data_does_not_fit": cause})
                    continue  # it has misread its data, and will get no work
                self._descriptions[task][id] = descriptions[task]
            gathering, closed = self._gathering, self._closed
            if id not in gathering.arrived:
                gathering.arrive(id, self._runtime.clock.now())
                arrivals = count(len(gathering.arrived), "device")
                log.info("%s described its data (%s so far)", id, arrivals)
                self._set_closing_time()
            elif self._is_held:
                self._set_closing_time()
        return await self._calls.wait(id, {}, closed)

    async def take_replies(
        self, id: str, replies: Mapping[str, StatisticsReply]
    ) -> DescribeResponse:
        """Returns as `take_part` does."""
        if not (self._is_measuring or self._is_held):  # they have come too late
            return DescribeResponse()
        return await self._calls.wait(id, replies, self._closed)

    def expect(self, devices: Set[str]) -> None:
        """Wait for these devices and no others, here and before training starts."""
        self._gathering.expected = self._expected = devices
        self._set_closing_time()
        self._runtime.tell(DevicesExpected(frozenset(devices)))

    def _set_closing_time(self) -> None:
        gathering, arrivals = self._gathering, len(self._gathering.arrived)
        if (ends_s := gathering.ends_s(gathering.arrived)) is not None:
            self._runtime.clock.call_at(ends_s, lambda: self._start_closing(gathering, arrivals))

    def _open(self, first: bool) -> None:
        self._first, self._closed = first, asyncio.Event()
        self._is_held = False
        """A private task has too few devices, and they wait for more."""
        self._gathering = Gathering(self._run.workflow, not first, self._runtime.clock.now())
        self._gathering.expected = self._expected

    def _start_closing(self, gathering: Gathering, arrivals: int) -> None:
        if len(gathering.arrived) == arrivals:  # a later arrival has set a later time
            self._closers.add(closer := asyncio.create_task(self._close(gathering)))
            closer.add_done_callback(self._closers.discard)

    async def _close(self, gathering: Gathering) -> None:
        async with self._lock:
            if gathering is not self._gathering:
                return
            self._is_measuring, self._is_held = True, False
            try:
                for task in list(self._descriptions):
                    await self._agree(task)
            except Exception as error:
                self._runtime.fail(error)
                return
            finally:
                self._is_measuring = False
            if self._is_held:
                return
            if self._first:
                due = gathering.arrived & (self._expected or gathering.arrived)
                self._runtime.tell(DevicesExpected(frozenset(due)))
            self._closed.set()
            self._open(first=False)

    async def _agree(self, task: str) -> None:
        arrived, descriptions = self._gathering.arrived, self._descriptions[task]
        has_older = not self._older.isdisjoint(descriptions)
        try:
            ask = self._calls.asker(task)
            await asyncio.to_thread(
                self._run.builder.negotiate_layout, task, descriptions, has_older, ask
            )
        except InputError as error:
            if self._gathering.complete(arrived):  # no round has run, and no other device is due
                raise
            log.warning("%s. It waits for more devices", error)
            self._is_held |= self._run.workflow.tasks[task].privacy.enabled
            return
        for id in self._descriptions.pop(task).keys() - arrived:
            if session := self._transport.sessions.get(id):  # it joined before the layout existed
                session.send(_ASK_AGAIN)
