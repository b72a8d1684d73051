"""Before a task on users' own data can have a model, the fleet must agree on that data's layout.

Devices describe what they hold and wait. The survey closes by the rule that otherwise starts
training: the whole fleet is there, or `min_devices` and no newcomer for `join_wait_s`. A task
that it leaves without a layout gets another survey when a device with data for it comes.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping

import grpc

from fedflock_common.data.own_data import Description
from fedflock_common.errors import InputError
from fedflock_common.io.text import count
from fedflock_server.rpc.transport import Hangup
from fedflock_server.runtime.runtime import Driver
from fedflock_server.state import events

log = logging.getLogger("fedflock")


_SETTLED = Hangup(grpc.StatusCode.UNAVAILABLE, "a task has its layout now; ask again")


class LayoutNegotiation:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._run = driver, driver.run
        self._first = self._run.coordinator.state.origin_s is None
        self._met: set[str] = set()
        self._descriptions: dict[str, dict[str, Description]] = defaultdict(dict)
        self._closed = asyncio.Event()
        self._closing = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None

    async def take_part(self, id: str, descriptions: Mapping[str, Description]) -> None:
        """Returns when the survey has closed."""
        workflow = self._run.workflow
        async with self._closing:
            wanted = descriptions.keys() & workflow.tasks.keys() - self._run.models.keys()
            if not (self._first or wanted):
                return
            for task in wanted:
                self._descriptions[task][id] = descriptions[task]
            closed = self._closed
            if id not in self._met:
                self._met.add(id)
                log.info("%s described its data (%s so far)", id, count(len(self._met), "device"))
                if not self._first or len(self._met) >= workflow.min_devices:
                    self._close_in(0 if self._complete else workflow.join_wait_s)
        await closed.wait()

    @property
    def _complete(self) -> bool:
        return self._first and len(self._met) >= self._run.workflow.fleet.devices

    def _close_in(self, wait_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(wait_s, lambda: self._driver.begin(self._close()))

    async def _close(self) -> None:
        async with self._closing:
            for task in list(self._descriptions):
                await self._settle(task)
            if self._first:
                self._driver.tell(events.Expected(frozenset(self._met)))
            self._closed.set()
            self._closed, self._first, self._met = asyncio.Event(), False, set()

    async def _settle(self, task: str) -> None:
        try:
            await asyncio.to_thread(self._run.agree, task, self._descriptions[task])
        except InputError as error:
            if self._complete:  # nothing has run yet, and no other device is expected
                raise
            log.warning("%s. It waits for more devices", error)
            return
        for id in self._descriptions.pop(task).keys() - self._met:
            if peer := self._driver.peers.get(id):  # it joined while the task had no layout
                peer.send(_SETTLED)
