"""A runtime for tests: scripted devices, a virtual clock, no training, and each command audited.

A device's round takes `samples * sample_s` seconds, 1 by default. A task's accuracy is a tenth of
its round's number.
"""

import heapq
import itertools
import math
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from fedflock_common.models.score import Score
from fedflock_common.models.training import WorkMetrics
from fedflock_common.wire.orders import (
    BASE_FEATURES,
    HEARTBEAT_S,
    UPLOADING,
    Order,
    Report,
    ShardSummary,
    Transfer,
)
from fedflock_server.coordinator import Coordinator
from fedflock_server.scheduling.episodes import FEATURES
from fedflock_server.state import commands, events
from fedflock_server.state.run_state import RunState, restore_state
from fedflock_server.workflow import Workflow
from tests.server.coordinator.audit import Audit

MODEL_BYTES = 100_000
TASK = {"dataset": "iris", "model": "mlp", "selector": "random", "max_rounds": 3}


def workflow(tasks=None, *, devices=4, folder=None, **keys):
    tasks = {name: TASK | task for name, task in (tasks or {"a": {}}).items()}
    data = {"tasks": tasks, "fleet": {"devices": devices}, "scheduler": "heft", **keys}
    return Workflow.model_validate(data, context={"folder": folder})


def saved_state(commits):
    return restore_state(change for commit in commits for change in commit.changes)


def untrained_policy(problem):
    tasks, clusters = problem.seconds.shape
    rng = np.random.default_rng(tasks)
    context = 2 * tasks + 2 * clusters + 1
    layers = {"features": (4, FEATURES), "context": (4, context), "hidden": (4, 4), "score": (1, 4)}
    policy = {"pair.weight": rng.normal(size=(tasks * clusters, 4))}
    for name, shape in layers.items():
        policy |= {f"{name}.weight": rng.normal(size=shape), f"{name}.bias": np.zeros(shape[0])}
    return policy


@dataclass
class Device:
    id: str
    tasks: list[str]
    samples: int = 100
    sample_s: float = 0.01
    link_s: float = 0.01
    loss: float = 1.0
    error: str | None = None
    objection: str | None = None
    score: Score = field(default_factory=lambda: Score(10, 1.0, (10,), (5,)))
    features: frozenset = BASE_FEATURES
    connected: bool = False
    has_joined: bool = False
    frozen: bool = False
    order: Order | None = None
    began_s: float = 0.0
    unconfirmed: Report | None = None
    """Its last report, if it does not know that the server has it."""
    inbox: list = field(default_factory=list)


class World:
    def __init__(self, workflow):
        self.now = 0.0
        ids = (f"d{n}" for n in range(workflow.fleet.devices))
        self.devices = {id: Device(id, list(workflow.tasks)) for id in ids}
        self.log = []
        """Every command, with its time."""
        self.commits = []
        self.overflowing = False
        self.scoring_s = 0.0
        self.polling = False
        """The server has no validation data."""
        self.scores = {}
        """Validation scores by round, in place of the usual ones."""
        self._queue, self._ticks = [], itertools.count()
        self._boot(workflow, RunState())

    def _boot(self, workflow, state):
        self.workflow, self.summary = workflow, None
        self.audit = Audit(workflow, self.commits)
        self.coordinator = Coordinator(
            workflow,
            state,
            model_bytes=dict.fromkeys(workflow.tasks, MODEL_BYTES),
            clock="virtual",
            first_order=next(self._ticks) * 10**6,
        )
        self._downtime_s = self.now - state.clock_s
        self.tell(events.TimePassed())

    # What a test does.

    def start(self):
        for id in self.devices:
            self.join(id)
        return self

    def join(self, id):
        device = self.devices[id]
        device.connected = True
        shard_summary = ShardSummary(
            samples=device.samples, labels=(5, 1 + int(id[1:])), seconds_per_sample=(0.01,)
        )
        report = device.unconfirmed
        held = device.order.id if device.order else report.order if report else None
        shards, reconnecting = dict.fromkeys(device.tasks, shard_summary), device.has_joined
        device.has_joined = True
        self.tell(events.Joined(id, shards, held, device.features, reconnecting))
        if report and device.unconfirmed is report:
            self.after(0, self._deliver, id, report)

    def cut(self, id):
        device = self.devices[id]
        device.connected, device.inbox = False, []
        self.tell(events.Left(id))

    def kill(self, id):
        device = self.devices[id]
        device.order, device.unconfirmed, device.frozen = None, None, False
        device.has_joined = False
        self.cut(id)

    def freeze(self, id):
        self.devices[id].frozen = True

    def thaw(self, id):
        device = self.devices[id]
        device.frozen = False
        if device.order:
            self._begin(device, device.order)
        while device.inbox:
            self._receive(device, device.inbox.pop(0))

    def restart(self, workflow=None, *, unwritten=0):
        """Kill the server with its last commits `unwritten`. The devices have yet to rejoin."""
        del self.commits[max(0, len(self.commits) - unwritten) :]
        for device in self.devices.values():
            device.connected, device.inbox = False, []
        self._boot(workflow or self.workflow, saved_state(self.commits))
        return self

    def run(self, until=math.inf):
        """Until the run ends, or the time `until`, or the function `until` holds."""
        done, until_s = (until, math.inf) if callable(until) else (lambda: False, until)
        for _ in range(20_000):
            if self.summary or done():
                return self
            wake_s = self.coordinator.wake_s
            wake_at = math.inf if wake_s is None else wake_s + self._downtime_s
            next_s = min(wake_at, self._queue[0][0] if self._queue else math.inf)
            if next_s > until_s:
                self.now = until_s
                return self
            assert next_s < math.inf, f"nothing more will happen: {self.notices()[-3:]}"
            self.now = max(self.now, next_s)
            if next_s == wake_at:
                self.tell(events.TimePassed(), at_least=wake_s)
            else:
                heapq.heappop(self._queue)[2]()
        raise AssertionError(f"the run does not end: {self.notices()[-3:]}")

    def after(self, seconds, action, *arguments):
        entry = (self.now + seconds, next(self._ticks), partial(action, *arguments))
        heapq.heappush(self._queue, entry)

    # What a test looks at.

    def rounds(self, task=None):
        return [c.round for c in self.commits if c.round and task in (None, c.round.task)]

    def outcomes(self, round):
        return {device.id: device.outcome for device in self.rounds()[round - 1].devices}

    def issued(self, kind):
        return [command for _, command in self.log if isinstance(command, kind)]

    def orders(self, id, work="train"):
        """The times at which it was sent such work."""
        sends = ((at, c) for at, c in self.log if isinstance(c, commands.Send))
        return [at for at, send in sends if send.device == id and send.order.work == work]

    def notices(self):
        return [notice.text for notice in self.issued(commands.Notice)]

    def statuses(self):
        return {name: task.status for name, task in self.coordinator.summary().tasks.items()}

    # The server's side.

    def delays(self):
        """When the copies of a report arrive."""
        return [0.0]

    def confirms(self, id):
        return True

    def tell(self, event, at_least=0.0):
        self.audit.event(event)
        commits = len(self.commits)
        for command in self.coordinator.handle(event, max(self.now - self._downtime_s, at_least)):
            self.log.append((self.now, command))
            self.audit.command(command, self.coordinator)
            self._obey(command)
        if len(self.commits) > commits:
            self.audit.saved(self.coordinator.state)

    def _obey(self, command):
        match command:
            case commands.Send(id) | commands.Cancel(id) if self.devices[id].connected:
                self._receive(self.devices[id], command)
            case commands.Aggregate(task=task, version=round):
                loss = math.inf if self.overflowing else 1.0
                score = None if self.polling else Score(10, 10 * loss, (10,), (round,))
                scores = events.Evaluated(task=task, validation=self.scores.get(round, score))
                self._answer(*([scores] if self.polling else [events.Aggregated(task), scores]))
            case commands.TrainPolicy(problem):
                self._answer(events.PolicyTrained(untrained_policy(problem)))
            case commands.Commit():
                self.commits.append(command)
            case commands.Finish(summary):
                self.summary = summary

    def _answer(self, *answers):
        asker, delay = self.coordinator, 0.0
        for event in answers:
            delay += self.delays()[0] + isinstance(event, events.Evaluated) * self.scoring_s
            self.after(delay, lambda event=event: self.coordinator is asker and self.tell(event))

    # The devices' side.

    def _receive(self, device, command):
        if device.frozen:
            device.inbox.append(command)
        elif isinstance(command, commands.Send):
            self._begin(device, command.order)
        elif device.order and device.order.id == command.order:
            compute_s = self.now - device.began_s
            metrics = WorkMetrics(int(compute_s / device.sample_s), compute_s)
            self._report(device, Report(order=command.order, status="stopped", metrics=metrics))

    def _begin(self, device, order):
        device.order, device.began_s, device.unconfirmed = order, self.now, None
        samples = {"train": min(device.samples, 1000), "check link": 0}.get(order.work, 10)
        loss, transfer = device.loss, Transfer(MODEL_BYTES, device.link_s)
        report = Report(
            order=order.id,
            status="declined" if device.objection else "failed" if device.error else "done",
            reason=device.objection or device.error or "",
            metrics=WorkMetrics(
                samples, samples * device.sample_s, loss, loss, loss, device.score, device.score
            ),
            download=transfer,
            upload=transfer if order.work in UPLOADING else None,
        )
        self._work(device, order, self.now, report.metrics.compute_s + 2 * device.link_s, report)

    def _work(self, device, order, began_s, left_s, report):
        if device.frozen or device.order is not order or device.began_s != began_s:
            return
        if left_s <= 0:
            self._report(device, report)
            return
        if self.now > began_s and device.connected:
            self.tell(events.Heartbeat(device.id))
        step_s = min(left_s, HEARTBEAT_S)
        self.after(step_s, self._work, device, order, began_s, left_s - step_s, report)

    def _report(self, device, report):
        device.order, device.unconfirmed = None, report
        if device.connected:
            for delay in self.delays():
                self.after(delay, self._deliver, device.id, report)

    def _deliver(self, id, report):
        device = self.devices[id]
        if device.unconfirmed is report and device.connected and self.confirms(id):
            device.unconfirmed = None
        self.tell(events.Reported(id, report))
