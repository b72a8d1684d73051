"""Feeds the coordinator with real time, and carries out its commands off the event loop."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from fedflock_common.wire.messages import write_order
from fedflock_common.wire.orders import Order, Report
from fedflock_common.wire.v1.fleet_pb2 import Finish, SessionResponse
from fedflock_server.jobs.model_version import CachedModel, EncodedModel
from fedflock_server.jobs.run import Run, announce
from fedflock_server.rpc.transport import DeviceSession, Errand
from fedflock_server.rpc.upload_buffer import BufferFiles, UploadBuffer
from fedflock_server.scheduling import Problem
from fedflock_server.scheduling.training_process import PolicyTrainer
from fedflock_server.state import commands, events
from fedflock_server.state.records import Summary


class Driver:
    def __init__(self, run: Run) -> None:
        self.run = run
        self.peers: dict[str, DeviceSession] = {}
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[Summary] = self._loop.create_future()
        self.summary: Summary | None = None
        """Set once the end is on disk."""
        self._zero_s = time.monotonic() - run.coordinator.state.clock_s
        self._updates: dict[str, dict[str, UploadBuffer]] = defaultdict(dict)
        """Checked, and waiting for their round to close. By task, then by device."""
        self._files = defaultdict[str, BufferFiles](partial(BufferFiles, run.store.state_folder))
        self._alarm: asyncio.TimerHandle | None = None
        self._chores: set[asyncio.Future[None]] = set()
        self._disk = ThreadPoolExecutor(1)  # one thread, so commits keep their order
        self._written: asyncio.Future[None] | None = None
        self._planner: PolicyTrainer | None = None
        self.tell(events.TimePassed())  # the folder may hold a finished run
        plans = run.workflow.scheduler == "ppo" and run.workflow.cluster_count > 1
        if plans and self.running and not run.store.settings():
            self._planner = PolicyTrainer(run.store.state_folder)

    @property
    def running(self) -> bool:
        return self.run.coordinator.summary().status == "running"

    def now(self) -> float:
        """On the coordinator's clock, which goes on from the last commit."""
        return time.monotonic() - self._zero_s

    def tell(self, event: events.Event) -> None:
        if self.ended.done():
            return
        try:
            issued = self.run.coordinator.handle(event, self.now())
            for command in issued:
                self._obey(command)
            if issued or not isinstance(event, events.Heard):  # a sign of life only puts it off
                self._set_alarm()
        except Exception as error:
            self.fail(error)

    def hear(self, device: str, bytes_up: int = 0, bytes_down: int = 0) -> None:
        self.peers[device].heard_s = time.monotonic()
        self.tell(events.Heard(device, bytes_up, bytes_down))

    def conclude(self, device: str, errand: Errand, report: Report) -> None:
        """End an errand that has been taken from its device."""
        if errand.spool and errand.order.work == "train" and report.status == "done":
            self._updates[errand.order.task][device] = errand.spool
        held = self.peers[device].held
        frozen = held.get(task := errand.order.task, CachedModel()).frozen
        frozen = errand.version.frozen_digest if report.status == "done" else frozen
        held[task] = CachedModel(frozen, report.model_tag)
        self.tell(events.Reported(device, report))

    def fail(self, error: BaseException) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)

    def close(self) -> None:
        """Commits that are under way are finished first."""
        self.ended.cancel()
        for pending in (self._alarm, *self._chores):
            if pending:
                pending.cancel()
        if self._planner:
            self._planner.close()
        self._disk.shutdown()

    def _set_alarm(self) -> None:
        if self._alarm:
            self._alarm.cancel()
        if (wake_s := self.run.coordinator.wake_s) is not None:
            self._alarm = self._loop.call_later(wake_s - self.now(), self.tell, events.TimePassed())

    def _obey(self, command: commands.Command) -> None:
        match command:
            case commands.Send(device, order):
                self._send(self.peers[device], order)
            case commands.Cancel(device, order):
                self._cancel(self.peers[device], order)
            case commands.Aggregate():
                self.begin(self._aggregate(command, self._updates.pop(command.task)))
            case commands.Commit():
                self._write(self.run.prepare_commit(command))
                self._free_disk(command.summary)
            case commands.TrainPolicy(problem):
                self.begin(self._train_policy(problem))
            case commands.Notice():
                announce(command)
            case commands.Finish(summary):
                self.begin(self._finish(summary))

    def _send(self, peer: DeviceSession, order: Order) -> None:
        version = self.run.model_to_send(order.task).version
        peer.take_errand()
        peer.errand = errand = Errand(order, version, self._files[order.task])
        wrap = partial(version.encode_for, order.codec, peer.held.get(order.task, CachedModel()))

        def dispatch(encoded: EncodedModel) -> None:
            if peer.errand is not errand:
                return
            errand.model, errand.sent_s = encoded.data, time.monotonic()
            names = {"edition": encoded.model_tag, "reference": encoded.reference}
            message = write_order(
                order, encoded.described, frozen_digest=version.frozen_digest, **names
            )
            message.whole_bytes = len(version.whole.data)
            if errand.inline:
                message.model.content = encoded.data
            peer.send(SessionResponse(order=message))  # if cancelled by now, it must still report

        async def wrap_first() -> None:
            dispatch(await asyncio.to_thread(wrap))

        if order.codec == "none":
            dispatch(wrap())
        else:
            self.begin(wrap_first())

    def _cancel(self, peer: DeviceSession, order: int) -> None:
        peer.send(SessionResponse(cancel=order))
        if peer.errand and peer.errand.order.id == order:
            peer.errand.wanted = False  # it is kept for the report of how far it came
            peer.errand.stop_transfer()
            if not peer.outbox:
                peer.take_errand()

    def _free_disk(self, summary: Summary) -> None:
        for name, task in summary.tasks.items():
            if task.finished_s is not None:
                self._updates.pop(name, None)  # of a round that was called off
                self._files.pop(name, None)

    def begin(self, work: Awaitable[None]) -> None:
        """Do `work` in the background. If it fails, so does the run."""
        chore = asyncio.ensure_future(work)
        self._chores.add(chore)
        chore.add_done_callback(self._settle)

    def _settle(self, chore: asyncio.Future[None]) -> None:
        self._chores.discard(chore)
        if not chore.cancelled() and (error := chore.exception()):
            self.fail(error)

    def _write(self, write: Callable[[], None]) -> None:
        self._written = self._loop.run_in_executor(self._disk, write)
        self._written.add_done_callback(self._settle)

    async def _all_written(self) -> None:
        if self._written:
            await asyncio.shield(self._written)

    async def _aggregate(
        self, command: commands.Aggregate, spools: dict[str, UploadBuffer]
    ) -> None:
        model = self.run.models[command.task]
        by_order = {part.order: spools[part.device] for part in command.contributions}

        def on_averaged() -> None:
            if not self.ended.done():  # or else the loop may be closed
                self._loop.call_soon_threadsafe(self.tell, events.Averaged(command.task))

        scores = await asyncio.to_thread(
            model.aggregate, command, lambda id: by_order[id].read(), on_averaged
        )
        await self._all_written()  # on a slow disk, rounds wait rather than pile up in memory
        self.tell(scores)

    async def _train_policy(self, problem: Problem) -> None:
        stored = partial(self.run.stored_policy, problem)
        policy = await self._loop.run_in_executor(self._disk, stored)
        if policy is None:
            self._planner = self._planner or PolicyTrainer(self.run.store.state_folder)
            policy = await self._planner.train(problem, self.run.workflow.seed)
            self._write(partial(self.run.store_policy, problem, policy))
        self.tell(events.PolicyTrained(policy))

    async def _finish(self, summary: Summary) -> None:
        await self._all_written()
        for peer in self.peers.values():
            peer.send(SessionResponse(finish=Finish(status=summary.status)))
        self.summary = summary
        self.ended.set_result(summary)
