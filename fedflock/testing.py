"""pytest fixtures that put a workflow, or any TCP service, on emulated links.

pytest loads this wherever fedflock is installed, so slow modules are imported on first use.
"""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Coroutine, Iterator, Mapping
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import pytest

from fedflock.remote.threads import close_loop
from fedflock_common.errors import FedflockError, InputError, require_server

if TYPE_CHECKING:
    from fedflock.testbed.launcher import LocalFleet
    from fedflock.testbed.relay import Relay
    from fedflock_common.links import Channel
    from fedflock_server.workflow import Workflow

__all__ = ["fedflock_fleet", "fedflock_relay"]

T = TypeVar("T")
Record = dict[str, Any]

_TIMEOUT_S = 300.0
_UNLIMITED = "10Gbit"


class RunningFleet:
    """A test's handle on a workflow that runs in the background with each device behind a relay."""

    def __init__(
        self, workflow: "Workflow", out: Path, data: Path, loop: asyncio.AbstractEventLoop
    ) -> None:
        self.out, self.devices = out, workflow.fleet.ids
        self._workflow, self._loop, self._stack = workflow, loop, AsyncExitStack()
        self._ended: Future[Any] = Future()
        try:
            self._fleet = self._submit(self._open(data)).result()
        except BaseException:
            self.stop()
            raise
        self._ended = self._submit(self._fleet.server.finish())

    def relay(self, device: str) -> "Relay":
        """Return the device's relay, which offers `cut`, `black_hole` and byte counts."""
        from fedflock_common.config.settings import unknown

        if device not in self._fleet.relays:
            raise InputError(unknown("device", device, self._fleet.relays))
        return self._fleet.relays[device]

    def set_link(self, device: str, link: object) -> None:
        """Replace the device's link. `link` has the same form as an entry of `fleet.links`."""
        self.relay(device).set_channel(_channel(link, self._workflow.seed, device))

    def rounds(self, task: str | None = None) -> list[Record]:
        """Return the records in `rounds.jsonl` so far, for one task or for all."""
        from fedflock_common.config.settings import unknown

        if task is not None and task not in self._workflow.tasks:
            raise InputError(unknown("task", task, self._workflow.tasks))
        *complete, _ = (self.out / "rounds.jsonl").read_bytes().split(b"\n")
        return [line for line in map(json.loads, complete) if task in (None, line["task"])]

    def summary(self) -> Record:
        summary: Record = json.loads((self.out / "summary.json").read_bytes())
        return summary

    def wait_for_round(self, task: str, number: int, timeout_s: float = _TIMEOUT_S) -> Record:
        """Wait until the round is committed, and return its record."""
        if number < 1:
            raise InputError("rounds count from 1")
        self._wait(lambda: len(self.rounds(task)) >= number, timeout_s)
        if len(rounds := self.rounds(task)) < number:
            raise FedflockError(f"the run ended before round {number} of {task}")
        return rounds[number - 1]

    def finish(self, timeout_s: float = _TIMEOUT_S) -> Record:
        """Wait until the run ends, and return its summary."""
        self._wait(lambda: False, timeout_s)
        return self.summary()

    def stop(self) -> None:
        """Stop the run and its processes. The fixture also does this at teardown."""
        self._ended.cancel()
        self._submit(self._stack.aclose()).result()

    def _wait(self, condition: Callable[[], bool], timeout_s: float) -> None:
        """Wait until `condition` holds or the run ends. If the run failed, raise its error."""
        deadline = time.monotonic() + timeout_s
        while not condition():
            if self._ended.done():
                if not self._ended.cancelled():
                    self._ended.result()
                return
            if time.monotonic() > deadline:
                raise TimeoutError(f"waited {timeout_s:g} s; {len(self.rounds())} rounds are done")
            time.sleep(0.02)

    def _submit(self, work: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    async def _open(self, data: Path) -> "LocalFleet":
        from fedflock.testbed.launcher import local_fleet
        from fedflock_server.jobs.run import open_run

        run = self._stack.enter_context(open_run(self._workflow, self.out, data))
        return await self._stack.enter_async_context(local_fleet(run, data))


@pytest.fixture
def fedflock_fleet(
    tmp_path_factory: pytest.TempPathFactory,
) -> Iterator[Callable[..., RunningFleet]]:
    """`fedflock_fleet(WORKFLOW, {KEY: VALUE}, data=DIR)` starts a run, and returns at once."""
    with _background_loop() as loop, ExitStack() as started:

        def start(
            workflow: str | Path,
            overrides: Mapping[str, Any] | None = None,
            data: str | Path | None = None,
        ) -> RunningFleet:
            settings = _read_workflow(Path(workflow), overrides or {})
            from fedflock_common.data.datasets import data_folder

            out = tmp_path_factory.mktemp("run")
            fleet = RunningFleet(settings, out, data_folder(data), loop)
            started.callback(fleet.stop)
            return fleet

        yield start


@pytest.fixture
def fedflock_relay() -> Iterator[Callable[..., "Relay"]]:
    """`fedflock_relay("HOST:PORT", LINK)` starts a relay. Connect to its `address`."""
    from fedflock.testbed.relay import Relay

    with ExitStack() as started:

        def start(
            target: str, link: object = _UNLIMITED, idle_timeout_s: float | None = None
        ) -> Relay:
            relay = Relay(target, _channel(link, 0, "relay"), idle_timeout_s=idle_timeout_s)
            return started.enter_context(relay)

        yield start


def _read_workflow(path: Path, overrides: Mapping[str, Any]) -> "Workflow":
    require_server()
    from fedflock.testbed.launcher import for_local_fleet
    from fedflock_server.workflow import load_workflow

    workflow = load_workflow(path, overrides)
    if not workflow.fleet.links:  # a device without a link would get no relay
        workflow = load_workflow(path, {**overrides, "fleet.links": _UNLIMITED})
    return for_local_fleet(workflow)


def _channel(link: object, seed: int, device: str) -> "Channel":
    from fedflock_common.links import Link

    return Link.model_validate(link).channel(seed, device)


@contextmanager
def _background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Run one event loop for all of a test's fleets, since gRPC's poller copes badly with more."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, name="fedflock-fleets", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        asyncio.run_coroutine_threadsafe(loop.shutdown_default_executor(), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        close_loop(loop)
