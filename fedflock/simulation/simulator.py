"""Drives the coordinator from a queue of future happenings, in place of sockets and a clock."""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path

from fedflock.simulation.device import Errand, VirtualDevice
from fedflock.simulation.fleet import make_devices
from fedflock.simulation.timing import Spell
from fedflock_common.errors import FedflockError, InputError, PeerError
from fedflock_common.tensors.codecs import read_update
from fedflock_common.tensors.weights import Weights, check_update
from fedflock_common.wire.orders import HEARTBEAT_S, Order, Report
from fedflock_server.jobs.run import Run, Watcher, announce, load_datasets, open_store
from fedflock_server.scheduling import Problem
from fedflock_server.state import commands, events
from fedflock_server.state.records import Summary
from fedflock_server.workflow import Workflow

MAX_FRUITLESS_ORDERS = 200
"""To one device for one round. A server waits for better times, but here none will come."""


def simulate(
    workflow: Workflow, out: Path, data: Path, watcher: Watcher | None = None, report: bool = True
) -> Summary:
    if workflow.min_devices > workflow.fleet.devices:
        raise InputError(
            f"min_devices is {workflow.min_devices}, "
            f"but the simulated fleet has only {workflow.fleet.devices} (fleet.devices)"
        )
    with closing(open_store(workflow, out, "virtual")) as store:
        datasets = load_datasets(workflow, data)
        run = Run(workflow, store, datasets, "virtual", watcher)
        devices = make_devices(run, datasets)
        del datasets  # the shards are copies
        with run.reported() if report else nullcontext():
            return _Simulator(run, devices).play()


class _Simulator:
    def __init__(self, run: Run, devices: list[VirtualDevice]) -> None:
        self._run, self._coordinator = run, run.coordinator
        self._settings = run.workflow.simulation
        self._devices = {device.id: device for device in devices}
        self._now = run.coordinator.state.clock_s
        run.now = lambda: self._now
        self._queue: list[tuple[float, int, Callable[[], None]]] = []
        self._tiebreak = itertools.count()
        self._updates: dict[int, Weights] = {}
        self._orders: Counter[tuple[str, str, int]] = Counter()
        self._summary: Summary | None = None

    def play(self) -> Summary:
        self._tell(events.TimePassed())
        for device in self._devices.values():
            self._follow(device, device.timing.spells())
        while self._summary is None:
            wake_s = self._coordinator.wake_s
            if wake_s is not None and (not self._queue or wake_s < self._queue[0][0]):
                self._now = max(self._now, wake_s)
                self._tell(events.TimePassed())
            elif self._queue:
                self._now, _, happen = heapq.heappop(self._queue)
                happen()
            else:
                raise FedflockError("no simulated device is left that could go on with the run")
        return self._summary

    def _at(self, time_s: float, happen: Callable[[], None]) -> None:
        heapq.heappush(self._queue, (time_s, next(self._tiebreak), happen))

    def _tell(self, event: events.Event) -> None:
        for command in self._coordinator.handle(event, self._now):
            self._obey(command)

    def _obey(self, command: commands.Command) -> None:
        match command:
            case commands.Send(id, order) if self._devices[id].present:
                self._check_headway(id, order)
                device = self._devices[id]
                errand = device.begin(order, self._run.model_to_send(order.task).version, self._now)
                self._at(errand.computed_s, partial(self._work, device, errand))
                self._at(self._now + HEARTBEAT_S, partial(self._beat, device, errand))
            case commands.Cancel(id, order):
                self._updates.pop(order, None)
                device = self._devices[id]
                if device.errand and device.errand.order.id == order:
                    self._stop(device, device.errand)
            case commands.Aggregate():
                self._aggregate(command)
            case commands.Commit():
                self._run.prepare_commit(command)()
            case commands.TrainPolicy(problem):
                self._at(self._now, partial(self._train_policy, problem))
            case commands.Notice():
                announce(command)
            case commands.Finish(summary):
                self._summary = summary

    def _check_headway(self, device: str, order: Order) -> None:
        key = (device, order.task, order.round)
        self._orders[key] += 1
        if self._orders[key] > MAX_FRUITLESS_ORDERS:
            raise FedflockError(
                f"{order.task}: round {order.round} keeps starting again, because too few updates "
                "come in; see deadline_s, quorum, fleet.links and simulation.dropout"
            )

    def _follow(self, device: VirtualDevice, spells: Iterator[Spell]) -> None:
        """Let it come and go. A resumed run skips the spells that are over."""
        arrives_s, leaves_s = next(spell for spell in spells if spell[1] > self._now)
        self._at(max(arrives_s, self._now), partial(self._arrive, device))
        if leaves_s < math.inf:
            self._at(leaves_s, partial(self._vanish, device))
            self._at(leaves_s, partial(self._follow, device, spells))

    def _arrive(self, device: VirtualDevice) -> None:
        device.present = True
        self._tell(events.Joined(device.id, device.shards()))

    def _vanish(self, device: VirtualDevice) -> None:
        if device.errand:
            self._count_bytes(device, device.stop(device.errand, self._now))
        device.present = False
        self._tell(events.Left(device.id))

    def _beat(self, device: VirtualDevice, errand: Errand) -> None:
        if device.errand is errand:
            self._tell(events.Heard(device.id))
            next_s = device.timing.message("up", self._now + HEARTBEAT_S)
            self._at(next_s, partial(self._beat, device, errand))

    def _work(self, device: VirtualDevice, errand: Errand) -> None:
        if device.errand is errand:
            device.work(errand)
            self._at(errand.reported_s, partial(self._finish, device, errand))

    def _finish(self, device: VirtualDevice, errand: Errand) -> None:
        if device.errand is not errand:
            return
        report, base = device.finish(errand), errand.version.weights
        if errand.update and errand.order.work == "train":
            try:
                check_update(update := read_update(errand.update, errand.order.codec, base), base)
                self._updates[report.order] = update
            except PeerError as error:
                report = replace(report, status="rejected", reason=str(error))
        self._report(device, report)

    def _stop(self, device: VirtualDevice, errand: Errand) -> None:
        told_s = device.timing.message("down", self._now)
        report = device.stop(errand, told_s)
        self._at(device.timing.message("up", told_s), partial(self._report, device, report))

    def _report(self, device: VirtualDevice, report: Report) -> None:
        self._count_bytes(device, report)
        self._tell(events.Reported(device.id, report))

    def _count_bytes(self, device: VirtualDevice, report: Report) -> None:
        up, down = (part.size if part else 0 for part in (report.upload, report.download))
        self._tell(events.Heard(device.id, up, down))

    def _aggregate(self, command: commands.Aggregate) -> None:
        model = self._run.models[command.task]
        scored_before = model.samples_scored
        averaged = partial(self._at, self._now, partial(self._tell, events.Averaged(command.task)))
        scores = model.aggregate(command, self._updates.__getitem__, averaged)
        for part in command.contributions:
            del self._updates[part.order]
        seconds = (model.samples_scored - scored_before) / self._settings.server_samples_per_second
        charged_s = 0.0 if self._settings.accounting == "paper" else seconds
        self._at(self._now + charged_s, partial(self._tell, scores))

    def _train_policy(self, problem: Problem) -> None:
        """It takes no virtual time, which would otherwise depend on this machine."""
        from fedflock_server.scheduling.training import train_policy  # slow to import

        policy = self._run.stored_policy(problem) or train_policy(problem, self._run.workflow.seed)
        self._run.store_policy(problem, policy)
        self._tell(events.PolicyTrained(policy))
