"""Which task runs where, and when. The rounds themselves are in `fedflock_server.rounds`.

1. It waits for devices: a new run for the fleet, a resumed run for the devices that it had.
2. It forms clusters, and has a policy trained if the scheduler has anything to decide.
3. The scheduler gives each task whose parents are complete a cluster of its own.
4. Each running task's `RoundProtocol` runs rounds until the task ends.
5. A task that misses its target or fails blocks its descendants, but not its siblings. A task whose
   cluster has no device left goes back to the scheduler. Clusters change only while no task runs.
6. When every task has ended, the devices score the last models and any that are deployed, and then
   the run ends.
"""

import itertools
from collections import Counter
from collections.abc import Mapping

from fedflock_common.io.text import count
from fedflock_server.coordinator.comparison import DeployedComparison
from fedflock_server.coordinator.final_evaluation import FinalEvaluation, unscored_devices
from fedflock_server.coordinator.forecast import fleet_labels, forecast
from fedflock_server.coordinator.task_summary import summarize
from fedflock_server.fleet.gathering import Gathering
from fedflock_server.fleet.roster import Roster
from fedflock_server.rounds.asynchronous import AsynchronousProtocol
from fedflock_server.rounds.masked import MaskedProtocol
from fedflock_server.rounds.protocol import RoundProtocol
from fedflock_server.rounds.synchronous import SynchronousProtocol
from fedflock_server.rounds.task import TaskRun, block_descendants
from fedflock_server.scheduling import Policy, assign, has_choice
from fedflock_server.selection.clustering import form_clusters, place_newcomer
from fedflock_server.state import events
from fedflock_server.state.commands import Command, Commit, Finish, Notice, TrainPolicy
from fedflock_server.state.records import ClockKind, RunStatus, Summary
from fedflock_server.state.run_state import RunState
from fedflock_server.state.warnings import Warnings
from fedflock_server.workflow import Workflow

SAVE_WARNINGS_S = 1.0
"""Changed warnings are committed on their own, unless a round's commit comes within this time."""


def _protocol(task: TaskRun) -> RoundProtocol:
    if task.spec.asynchronous:
        return AsynchronousProtocol(task)
    return MaskedProtocol(task) if task.spec.is_masked else SynchronousProtocol(task)


LARGE_FLEET, REPLAN_S = 1000, 1.0
"""Such a fleet is not gone through for each device that joins or leaves. A newcomer goes to the
smallest cluster whatever its labels, and tasks are scheduled again at most this often."""


class Coordinator:
    """Makes every decision of a run, without I/O: takes an event and the time, returns commands."""

    def __init__(
        self,
        workflow: Workflow,
        state: RunState,
        *,
        model_bytes: Mapping[str, int],
        clock: ClockKind,
        first_order: int = 1,
        deployed_versions: Mapping[str, int] | None = None,
    ) -> None:
        self.state = state
        self._workflow, self._clock = workflow, clock
        self._outbox: list[Command] = []
        features = {name: spec.required_features for name, spec in workflow.tasks.items()}
        self.roster = Roster(state, self._outbox, features)
        self._warnings = Warnings(state, self._outbox)
        shared = workflow, state, self.roster, self._outbox, itertools.count(first_order)
        self.tasks = {
            name: TaskRun(name, *shared, self.summary, model_bytes[name]) for name in workflow.tasks
        }
        self._protocols = {name: _protocol(task) for name, task in self.tasks.items()}
        self._now, resumed = state.clock_s, state.origin_s is not None
        self._clustered = {id for id, device in state.devices.items() if device.connected}
        self._gathering: Gathering | None = Gathering(workflow, resumed, self._now)
        self._gathering.expected = self._clustered if resumed else None
        self._policy: Policy | None = None
        self._policy_asked, self._replan, self._finished = False, True, False
        self._without_devices: set[str] = set()
        self._final_evaluation: FinalEvaluation | None = None
        self._comparison = DeployedComparison(self.tasks.values(), deployed_versions or {})
        self._save_warnings_s: float | None = None
        self._replan_s: float | None = None
        self._reopen_tasks()

    def handle(self, event: events.Event, now: float) -> list[Command]:
        if self._finished:
            return []
        backoff_ended = self.roster.backoffs.end_due(now)
        self._replan |= backoff_ended
        self._now = now
        if isinstance(event, events.DeployedLoaded):
            self._comparison.receive(event)
        self._apply(event)
        if backoff_ended or not isinstance(event, events.Heartbeat | events.WarningEvent):
            self._advance()
        self._save_warnings()
        return self.take_commands()

    def take_commands(self) -> list[Command]:
        """If `handle` has raised an error, these are the commands that it issued before that."""
        issued = self._outbox.copy()
        self._outbox.clear()
        return issued

    @property
    def wake_s(self) -> float | None:
        """When `TimePassed` is next due, if nothing else happens."""
        if self._finished:
            return None
        times = [self._save_warnings_s, self._replan_s, self._comparison.wake_s]
        if self._final_evaluation:
            times.append(self._final_evaluation.wake_s)
        elif self._gathering:
            times.append(self._gathering.ends_s(self.roster.connected))
        else:
            times += [self._protocols[task.name].wake_s for task in self._running()]
            times += self.roster.backoffs.ends_s[:1]
        return min((time_s for time_s in times if time_s is not None), default=None)

    def summary(self) -> Summary:
        tasks = self.state.tasks.values()
        status: RunStatus = "running"
        if all(task.ended for task in tasks) and not self._devices_have_yet_to_score():
            found = {task.status for task in tasks}
            status = "completed" if found == {"completed"} else "target_missed"
            status = "failed" if "failed" in found else status
        return Summary(
            status=status,
            clock=self._clock,
            completion_s=None if status == "running" else max(t.finished_s or 0 for t in tasks),
            bytes_up=self.state.bytes_up,
            bytes_down=self.state.bytes_down,
            final_evaluation_bytes=self.state.final_bytes,
            tasks={name: summarize(task) for name, task in self.tasks.items()},
            warnings=list(self.state.warnings.values()),
        )

    def _devices_have_yet_to_score(self) -> bool:
        """The run counts as running until then, so that no reader misses its last warnings."""
        if self._finished or self._final_evaluation:
            return not self._finished
        unscored = any(unscored_devices(task, self._now) for task in self.tasks.values())
        return unscored or bool(self._comparison.pending)

    def _save_warnings(self) -> None:
        """A run that cannot finish a round must still say why in its files."""
        if not self.state.is_marked("warnings"):
            self._save_warnings_s = None
        elif self._save_warnings_s is None:
            self._save_warnings_s = self._now + SAVE_WARNINGS_S
        elif self._now >= self._save_warnings_s:
            self._save_warnings_s, changes = None, [self.state.take_change("warnings")]
            self._outbox.append(Commit(changes=changes, summary=self.summary(), round=None))

    def _running(self) -> list[TaskRun]:
        return [task for task in self.tasks.values() if task.progress.status == "running"]

    def _reopen_tasks(self) -> None:
        """Work out each task's status again, since its target or round limit may be higher now."""
        for task in self.tasks.values():
            if status := task.final_status():
                task.progress.status = status
            elif task.progress.status != "running" or not self._parents_complete(task):
                task.progress.status, task.progress.finished_s = "waiting", None
        block_descendants(self._workflow, self.state)

    def _parents_complete(self, task: TaskRun) -> bool:
        return all(self.state.tasks[name].status == "completed" for name in task.spec.after)

    def _ready(self, task: TaskRun) -> bool:
        layer = self._workflow.layer_of
        held = self._workflow.layers and any(
            layer[name] < layer[task.name] and not progress.ended
            for name, progress in self.state.tasks.items()
        )
        return task.progress.status == "waiting" and self._parents_complete(task) and not held

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.DevicesExpected(devices) if self._gathering and self.state.origin_s is None:
                self._gathering.expected = devices
            case events.Joined():
                self._join(event)
            case events.Left(device) if device in self.roster.connected:
                self.roster.leave(device, self._now)
                self._note_fleet_change()
                self._outbox.append(Notice(f"{device} left", warning=True))
            case events.Heartbeat():
                self._hear(event)
            case events.Reported(device, report):
                self.roster.take_report(device, report, self._now)
                self._replan |= bool(self._without_devices)
            case events.MaskingReplied() | events.SumOpened():
                self._pass_on_to_sum(event)
            case events.UpdatesLost() | events.Aggregated() | events.Evaluated():
                self._protocols[event.task].receive(event, self._now)
                self._replan |= self.state.tasks[event.task].ended
            case events.FailedEverywhere(task, cause) if self.state.tasks[task].status == "waiting":
                self.tasks[task].end("failed", f"on every device: {cause}", self._now)
                self._replan = True
            case events.Warned(warning):
                self._warnings.add(warning)
            case events.WarningCleared(task, kind, device):
                self._warnings.clear(task, kind, device)
            case events.PolicyTrained(policy):
                self._policy, self._replan = policy, True

    def _hear(self, event: events.Heartbeat) -> None:
        self.roster.heard_s[event.device] = self._now
        if event.fetching and (assignment := self.roster.assignments.get(event.device)):
            assignment.allow_for_fetching(self._now)
        self._count_bytes(event.bytes_up, event.bytes_down)

    def _pass_on_to_sum(self, event: events.MaskingReplied | events.SumOpened) -> None:
        """A reply names no task, and each sum takes only those about its own orders."""
        for name, task in self.tasks.items():
            if isinstance(event, events.MaskingReplied) or name == event.task:
                task.masking.receive(event, self._now)

    def _count_bytes(self, up: int, down: int) -> None:
        if self._final_evaluation or self._comparison.has_begun:
            self.state.final_bytes += up + down
        else:
            self.state.bytes_up += up
            self.state.bytes_down += down

    def _join(self, event: events.Joined) -> None:
        state, id = self.state, event.device
        if self._gathering:
            self._gathering.arrive(id, self._now)
        self.roster.join(event, self._now)
        self._note_fleet_change()
        if state.clusters and id not in state.clusters:
            state.clusters[id] = self._cluster_for(id)
            state.mark("clusters", id)
        present = count(len(self.roster.connected), "device")
        self._outbox.append(Notice(f"{id} joined ({present} connected)"))

    def _cluster_for(self, newcomer: str) -> int:
        state = self.state
        if len(state.clusters) >= LARGE_FLEET:
            return min(range(state.cluster_count), key=Counter(state.clusters.values()).__getitem__)
        labels = fleet_labels(state, [*state.clusters, newcomer])
        return place_newcomer(labels, state.clusters, state.cluster_count, newcomer)

    def _note_fleet_change(self) -> None:
        if len(self.roster.connected) < LARGE_FLEET:
            self._replan = True
        elif self._replan_s is None:
            self._replan_s = self._now + REPLAN_S

    def _advance(self) -> None:
        if self._replan_s is not None and self._now >= self._replan_s:
            self._replan, self._replan_s = True, None
        start_s = self._gathering.ends_s(self.roster.connected) if self._gathering else None
        if start_s is not None and self._now >= start_s:
            self._start()
        while not self._gathering:
            if self._replan:
                self._replan = False
                self._schedule()
            for task in self._running():
                self._replan |= self._protocols[task.name].advance(self._now)
                if task.progress.status == "running":
                    self._without_devices.discard(task.name)
            if not self._replan:
                break
        if all(progress.ended for progress in self.state.tasks.values()):
            self._finish()

    def _finish(self) -> None:
        if not self._comparison.advance(self._now, bool(self._gathering)):
            return
        evaluation = self._final_evaluation or FinalEvaluation(self.tasks.values(), self._now)
        self._final_evaluation = evaluation
        if evaluation.advance(self._now):
            self._finished = True
            # If the run is continued later, its clock leaves out the evaluation.
            changes, summary = self.state.take_changes(evaluation.started_s), self.summary()
            self._outbox += [Commit(changes=changes, summary=summary, round=None), Finish(summary)]

    def _start(self) -> None:
        self._gathering = None
        for id in self._clustered - self.roster.connected:  # they did not return after a restart
            self.roster.leave(id, self._now)
        if self.state.origin_s is None:
            self.state.origin_s = self._now

    def _schedule(self) -> None:
        ready = [task for task in self.tasks.values() if self._ready(task)]
        if any(task.end_if_budget_is_spent(self._now) for task in ready):
            self._replan = True  # its descendants may be ready now
            return
        running = len(self._running())
        if not ready or (running and running >= self.state.cluster_count):
            return
        if not running:
            self._form_clusters()
        if self.state.cluster_count:
            self._place_tasks()
        for task in ready:
            waiting = task.progress.status == "waiting" and task.name not in self._without_devices
            if waiting and not self.roster.usable(task.name, self._now):
                self._without_devices.add(task.name)
                task.notify("waiting for a device that has data for it", warning=True)

    def _form_clusters(self) -> None:
        state, connected = self.state, self.roster.connected
        if not connected or (state.clusters and connected == self._clustered):
            return
        self._clustered = set(connected)
        # A policy is trained for a number of clusters, so that number stays once there is one.
        wanted = state.cluster_count if self._policy_asked else self._workflow.cluster_count
        formed = min(wanted, len(connected))
        labels = fleet_labels(state, sorted(connected))
        state.clusters = form_clusters(labels, formed, self._workflow.clustering)
        state.cluster_count = wanted if self._policy_asked else formed
        state.mark("clusters")

    def _place_tasks(self) -> None:
        tasks = list(self.tasks.values())
        problem, situation = forecast(tasks, self._workflow.layers, self._now)
        if self._workflow.scheduler == "ppo" and has_choice(problem) and self._policy is None:
            if not self._policy_asked:
                self._policy_asked = True
                self._outbox += [Notice("training the scheduler"), TrainPolicy(problem)]
            return
        for placement in assign(problem, situation, self._policy):
            task = tasks[placement.task]
            if not self._ready(task):
                continue  # the plan skips an earlier layer's task that no device can run
            progress = task.progress
            progress.status, progress.cluster = "running", placement.cluster
            progress.assigned_by = placement.by if has_choice(problem) else None
            if progress.started_s is None:
                progress.started_s = self.state.elapsed(self._now)
            size = sum(self.state.clusters[id] == progress.cluster for id in self.roster.connected)
            by = f", assigned by {progress.assigned_by}" if progress.assigned_by else ""
            task.notify(f"runs on cluster {progress.cluster} ({count(size, 'device')}){by}")
