"""Feeds events to the coordinator and carries out its commands."""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import TypeVar

from fedflock_common.wire.orders import FROZEN_BASE, UPLOADING, Report
from fedflock_common.wire.transfer import describe
from fedflock_server.jobs.global_model import ReadUpdate
from fedflock_server.jobs.held_updates import HeldUpdate
from fedflock_server.jobs.model_version import CachedModelIds, EncodedModel
from fedflock_server.jobs.noised_sums import noised
from fedflock_server.jobs.run import Run, log_notice
from fedflock_server.jobs.screened_updates import ScreenedUpdates, screen
from fedflock_server.jobs.stale_updates import discounted, rebased
from fedflock_server.runtime.commit_queue import CommitQueue
from fedflock_server.runtime.gathered_sums import Gathered, GatherSums
from fedflock_server.runtime.interfaces import Clock, Dispatch, RecurringWork, Transport
from fedflock_server.runtime.masked_uploads import MaskedUploads, OpenedSum
from fedflock_server.scheduling import Policy, SchedulingProblem
from fedflock_server.state import commands, events
from fedflock_server.state.records import Summary

T = TypeVar("T")


class Runtime:
    """Executes the coordinator's commands: sends orders, aggregates updates and writes commits.

    Its methods run on one thread. An error in any of them ends the run, through `ended`.
    """

    def __init__(
        self,
        run: Run,
        clock: Clock,
        transport: Transport,
        train_policy: Callable[[SchedulingProblem, int], Policy],
        commit_interval_s: float = 0.0,
    ) -> None:
        self.run, self.clock, self.transport = run, clock, transport
        self.ended: Future[Summary] = Future()
        """Set once the last commit is on disk."""
        self._coordinator, self._train_policy = run.coordinator, train_policy
        self._dispatches: dict[str, Dispatch] = {}
        self._cached: dict[str, dict[str, CachedModelIds]] = defaultdict(dict)
        """What each device holds of each task's model."""
        self._updates: dict[int, ReadUpdate] = {}
        """Checked updates that are waiting for their round to close, by order."""
        self._masked = MaskedUploads(run, self._updates)
        self.gather_sums: GatherSums | None = None
        """Set by a transport that reports a `HeldUpdate`."""
        self._alarm_s: float | None = None
        in_serial = partial(self._in_background, serial=True)
        self.commits = CommitQueue(run, clock, in_serial, commit_interval_s)
        self._queued: deque[commands.Command] = deque()
        self._loading = False
        """While a task takes its parent's weights, commands wait in `_queued`, in order."""

    def tell(self, event: events.Event) -> None:
        self._guard(self._handle, event)

    def join(self, event: events.Joined, cached: Mapping[str, CachedModelIds]) -> None:
        self._cached[event.device] = dict(cached)
        self.tell(event)

    def leave(self, device: str) -> None:
        if (dispatch := self._dispatches.get(device)) and dispatch.cancelled:
            self._release(device)
        self.tell(events.Left(device))

    def report(self, dispatch: Dispatch, report: Report, update: ReadUpdate | None = None) -> None:
        """End a dispatch. `update` reads what the device uploaded, which has passed the checks."""
        device, order = dispatch.device, dispatch.order
        if self._dispatches.get(device) is not dispatch:
            return
        self._release(device)
        if report.status == "done" and (order.work in UPLOADING or order.masking) and not update:
            report = replace(report, status="failed", reason="it sent no update")
        has_failed = report.status in ("failed", "rejected") and not order.deployed
        if has_failed and (app := self.run.checks[order.task].app):
            app.note_failed_work(device, order, report.reason)
        frozen = self._cached[device].get(order.task, CachedModelIds()).frozen_digest
        if report.status == "done":
            frozen = dispatch.version.frozen_digest
            if update and order.work != "check link" and not dispatch.cancelled:
                self._updates[order.id] = update
        self._cached[device][order.task] = CachedModelIds(frozen, report.model_tag)
        self.tell(events.Reported(device, report))

    def fail(self, error: BaseException) -> None:
        if not self.ended.done():
            self.ended.set_exception(error)

    def _guard(self, action: Callable[[T], None], argument: T) -> None:
        if not self.ended.done():
            try:
                action(argument)
            except Exception as error:
                self.fail(error)

    def _handle(self, event: events.Event) -> None:
        while self.run.pending_warnings:
            self._handle_one(self.run.pending_warnings.popleft())
        self._handle_one(event)

    def _handle_one(self, event: events.Event) -> None:
        try:
            issued = self._coordinator.handle(event, self.clock.now())
        except Exception:  # a selector that fails in one round must not lose the round before
            for command in (*self._queued, *self._coordinator.take_commands()):
                if isinstance(command, commands.Commit):
                    self._commit(command)
            raise
        self._queued += issued
        self._execute_queued()
        if issued or not isinstance(event, events.Heartbeat):  # that only postpones deadlines
            self._set_alarm()

    def _set_alarm(self) -> None:
        """An alarm that is too early stays set, since replacing it at each event costs more."""
        wake_s = self._coordinator.wake_s
        if wake_s is not None and (self._alarm_s is None or wake_s < self._alarm_s):
            self._alarm_s = wake_s
            self.clock.call_at(wake_s, partial(self._guard, self._on_alarm, wake_s))

    def _on_alarm(self, alarm_s: float) -> None:
        if alarm_s == self._alarm_s:
            self._alarm_s, wake_s = None, self._coordinator.wake_s
            if wake_s is not None and wake_s <= self.clock.now():
                self._handle(events.TimePassed())
            self._set_alarm()

    def _execute_queued(self) -> None:
        def on_loaded(_: object) -> None:
            self._loading = False
            self._execute_queued()

        while self._queued and not self._loading:
            command = self._queued[0]
            if isinstance(command, commands.Send) and self.run.builder.awaits_parent(
                command.order.task
            ):
                self._loading = True
                load = partial(self.run.builder.model_version, command.order.task, command.version)
                self._in_background(load, on_loaded)
            else:
                self._execute(self._queued.popleft())

    def _execute(self, command: commands.Command) -> None:
        match command:
            case commands.Send():
                self._send(command)
            case commands.Cancel(device, order):
                self._cancel(device, order)
            case commands.Ask(device):
                request = self._masked.request(command, self._dispatches.get(device))
                self.transport.ask(device, request)
            case commands.OpenSum():
                self._in_background(self._masked.opener(command), self._take_sum)
            case commands.Aggregate():
                self._aggregate(command)
            case commands.Commit():
                self._commit(command)
            case commands.TrainPolicy(problem):
                train = partial(self.run.load_or_train_policy, problem, self._train_policy)
                self._in_background(train, lambda policy: self._post(events.PolicyTrained(policy)))
            case commands.LoadDeployed(task):
                self._in_background(partial(self.run.load_deployed, task), self._post)
            case commands.Notice():
                log_notice(command)
            case commands.Finish(summary):
                self.commits.when_written(partial(self._finish, summary))

    def _send(self, command: commands.Send) -> None:
        device, order = command.device, command.order
        earlier = self._release(device)
        if earlier and earlier.order.id == order.id:  # the task may have moved on since then
            version = earlier.version
        elif order.deployed and (deployed := self.run.deployed[order.task].version):
            version = deployed
        else:
            version = self.run.builder.model_version(order.task, command.version)
            version = version if order.work == "evaluate" else version.for_training
        self._dispatches[device] = dispatch = Dispatch(device, order, version, version.trainable)
        dispatch.first_sent_s = command.first_sent_s
        if earlier and earlier.order.id == order.id:
            dispatch.masked_bytes = earlier.masked_bytes
        cached = self._cached[device].get(order.task, CachedModelIds())
        fetches = FROZEN_BASE in self._coordinator.state.devices[device].features
        if fetches and cached.frozen_digest != version.frozen_digest:
            dispatch.frozen = version.frozen
            cached = replace(cached, frozen_digest=version.frozen_digest)

        def deliver(model: EncodedModel) -> None:
            if self._dispatches.get(device) is dispatch:
                dispatch.model = model
                self.transport.send(dispatch)
                if dispatch.cancelled:  # during encoding; the device must still report
                    self.transport.cancel(device, order.id)

        reference = self._coordinator.roster.sites.reference(device, order, cached.model_tag)
        cached = replace(cached, model_tag=reference)
        if order.work == "sum again":  # the device has no use for the model
            dispatch.frozen = None
            deliver(EncodedModel(b"", describe(b"")))
        elif order.codec == "none":
            deliver(version.encode_for("none", cached))
        else:
            self._in_background(partial(version.encode_for, order.codec, cached), deliver)

    def _cancel(self, device: str, order: int) -> None:
        self._updates.pop(order, None)
        self.transport.cancel(device, order)
        if (dispatch := self._dispatches.get(device)) and dispatch.order.id == order:
            dispatch.cancelled = True
            if device not in self._coordinator.roster.connected:
                self._release(device)

    def _release(self, device: str) -> Dispatch | None:
        self.transport.release(device)
        return self._dispatches.pop(device, None)

    def _take_sum(self, opened: OpenedSum) -> None:
        self._updates.update(opened[1])
        self._post(opened[0])

    def _aggregate(self, command: commands.Aggregate) -> None:
        model = self.run.models[command.task]
        scored_before, selector = (
            model.samples_scored,
            self._coordinator.tasks[command.task].appraiser,
        )
        updates = {part.device: self._updates.pop(part.order) for part in command.contributions}
        kind = command.task, len(updates).bit_length()
        # Only some rounds score the test data, so earlier rounds do not tell how long that takes.
        has_large_test = len(model.data.test or ()) > 20 * len(model.data.validation or ())

        def aggregate() -> ScreenedUpdates:
            prepare = partial(noised, self.run.store) if command.ledger else screen
            screened = discounted(model, prepare(model, command, rebased(model, command, updates)))
            model.aggregate(screened.command, screened.updates)
            return screened

        def on_aggregated(screened: ScreenedUpdates) -> None:
            verdicts = screened.verdicts
            if model.data.validation:
                self._post(events.Aggregated(command.task, verdicts))
                verdicts = {}
            evaluate = partial(model.evaluate, screened.command, screened.updates, selector)
            work = evaluate if has_large_test else RecurringWork((*kind, "score"), evaluate)
            self._in_background(work, lambda e: on_evaluated(replace(e, verdicts=verdicts)))

        def on_evaluated(scores: events.Evaluated) -> None:
            delay_s = self.clock.scoring_s(model.samples_scored - scored_before)
            self.commits.when_there_is_room(partial(self._post, scores, delay_s))

        def on_gathered(result: Callable[[], Gathered]) -> None:
            screened, lost = result()
            if lost:
                self._post(events.UpdatesLost(command.task, lost, goes_on=bool(screened)))
            if screened:
                combine = partial(model.aggregate, screened.command, screened.updates)
                self._in_background(combine, lambda _: on_aggregated(screened))

        gather = self.gather_sums
        if gather and any(isinstance(each, HeldUpdate) for each in updates.values()):
            then = partial(self._guard, on_gathered)
            judge = partial(screen, model, command, updates)
            self._in_background(judge, lambda screened: gather(screened, updates, then))
        else:
            self._in_background(RecurringWork(kind, aggregate), on_aggregated)

    def _commit(self, commit: commands.Commit) -> None:
        self.commits.add(commit)
        for name, task in commit.summary.tasks.items():
            if task.finished_s is not None:
                self.transport.end_task(name)

    def _finish(self, summary: Summary) -> None:
        self.transport.finish(summary.status)
        self.ended.set_result(summary)

    def _post(self, event: events.Event, delay_s: float = 0.0) -> None:
        """Tell the coordinator later, after the commands that are being executed now."""
        self.clock.call_at(self.clock.now() + delay_s, partial(self.tell, event))

    def _in_background(
        self, work: Callable[[], T], then: Callable[[T], None], serial: bool = False
    ) -> None:
        def resume(result: Callable[[], T]) -> None:
            then(result())

        self.clock.run_in_background(work, partial(self._guard, resume), serial)
