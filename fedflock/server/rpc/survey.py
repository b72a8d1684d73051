"""Before a task on users' own data can have a model, the fleet must agree on that data's layout.

Devices describe what they hold and wait. The survey closes by the rule that otherwise starts
training: the whole fleet is there, or `min_devices` and no newcomer for `join_wait_s`.
"""

import asyncio
import logging
from collections import defaultdict
from collections.abc import Mapping

from fedflock.common.own_data import Description
from fedflock.common.text import count
from fedflock.server.coordinator import events
from fedflock.server.rpc.driver import Driver

log = logging.getLogger("fedflock")


class Survey:
    def __init__(self, driver: Driver) -> None:
        self._driver, self._run = driver, driver.run
        self._met: set[str] = set()
        self._descriptions: dict[str, dict[str, Description]] = defaultdict(dict)
        self._closed = asyncio.Event()
        self._closing = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None

    async def take_part(self, id: str, descriptions: Mapping[str, Description]) -> None:
        """Returns when the tasks that it described have their layouts."""
        workflow = self._run.workflow
        started = self._run.coordinator.state.origin_s is not None
        async with self._closing:
            wanted = descriptions.keys() & workflow.tasks.keys() - self._run.models.keys()
            if started and not wanted:
                return
            for task in wanted:
                self._descriptions[task][id] = descriptions[task]
            closed, newcomer = self._closed, id not in self._met
            self._met.add(id)
            if newcomer:
                log.info("%s described its data (%s so far)", id, count(len(self._met), "device"))
            if (newcomer or not self._timer) and (
                started or len(self._met) >= workflow.min_devices
            ):
                self._close_in(workflow.join_wait_s * (len(self._met) < workflow.fleet.devices))
        await closed.wait()

    def _close_in(self, wait_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(wait_s, lambda: self._driver.begin(self._close()))

    async def _close(self) -> None:
        async with self._closing:
            while self._descriptions:
                await asyncio.to_thread(self._run.agree, *self._descriptions.popitem())
            self._driver.tell(events.Expected(frozenset(self._met)))
            self._closed.set()
            self._closed, self._timer = asyncio.Event(), None
