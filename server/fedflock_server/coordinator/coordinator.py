"""The life of a run.

1. It gathers devices: a new run waits for the fleet, a resumed one for those that it had.
2. It forms clusters, and has a policy trained if the scheduler has anything to decide.
3. The scheduler gives each task whose parents are complete a cluster of its own.
4. Each running task runs one round after another, and commits those that succeed.
5. A task that misses its target or fails blocks its descendants, but not its siblings. One whose
   cluster has died goes back to the scheduler. Clusters are formed anew only when no task runs.
"""

import itertools
from collections.abc import Mapping
from functools import partial

from fedflock_common.io.text import count
from fedflock_server.coordinator.forecast import fleet_labels, forecast
from fedflock_server.fleet.clustering import form_clusters, place_newcomer
from fedflock_server.fleet.roster import Roster
from fedflock_server.rounds.synchronous import Pools, SynchronousRound
from fedflock_server.rounds.task import TaskRun
from fedflock_server.scheduling import Policy, assign, has_choice
from fedflock_server.state import commands, events
from fedflock_server.state.commands import Command, Notice
from fedflock_server.state.records import Clock, RoundRecord, RunStatus, Summary
from fedflock_server.state.run_state import STATE_JSON, RunState, TaskProgress
from fedflock_server.workflow import Workflow


class Coordinator:
    def __init__(
        self,
        workflow: Workflow,
        state: RunState,
        *,
        model_bytes: Mapping[str, int],
        clock: Clock,
        first_order: int = 1,
    ) -> None:
        self.state = state
        self._workflow, self._clock = workflow, clock
        self._outbox: list[Command] = []
        self.roster = Roster(state, self._outbox, itertools.count(first_order))
        self.tasks = {
            name: TaskRun(name, spec, workflow.seed, model_bytes[name], state, self.roster)
            for name, spec in workflow.tasks.items()
        }
        self._attempts: dict[str, SynchronousRound] = {}
        self._overtaken: dict[str, SynchronousRound] = {}
        """Rounds that are being scored while the next trains."""
        self._now = self._last_join_s = state.clock_s
        self._awaited = {id for id, device in state.devices.items() if device.connected}
        self._met: set[str] = set()
        self._gathering, self._finished = True, False
        self._policy: Policy | None = None
        self._policy_asked = False
        self._replan = True
        self._clustered = set(self._awaited)
        self._stalled: set[str] = set()
        self._reopen_tasks()

    def handle(self, event: events.Event, now: float) -> list[Command]:
        if self._finished:
            return []
        woken = any(self._now < end <= now for end in self.roster.rest_ends())
        self._replan |= woken
        self._now = now
        self._apply(event)
        if woken or not isinstance(event, events.Heard):
            self._advance()
        issued = self._outbox.copy()
        self._outbox.clear()
        return issued

    @property
    def wake_s(self) -> float | None:
        """When `TimePassed` is next due, if nothing else happens."""
        if self._finished:
            return None
        if self._gathering:
            return self._gathered_s()
        rests = (end for end in self.roster.rest_ends() if end > self._now)
        alarms = (attempt.alarms() for attempt in self._attempts.values())
        silences = (
            frozen_s
            for name, task in self.tasks.items()
            if task.progress.status == "running" and not (name in self._attempts or task.unscored)
            for _, frozen_s in self.roster.silences(self._members(task))
        )
        return min(itertools.chain(rests, silences, *alarms), default=None)

    def summary(self) -> Summary:
        tasks = self.state.tasks.values()
        status: RunStatus = "running"
        if all(task.ended for task in tasks):
            found = {task.status for task in tasks}
            status = "completed" if found == {"completed"} else "target_missed"
            status = "failed" if "failed" in found else status
        return Summary(
            status=status,
            clock=self._clock,
            completion_s=None if status == "running" else max(t.finished_s or 0 for t in tasks),
            bytes_up=self.state.bytes_up,
            bytes_down=self.state.bytes_down,
            tasks={name: task.summary() for name, task in self.tasks.items()},
        )

    def _reopen_tasks(self) -> None:
        """Judge each task anew, since its target or its round limit may have been raised."""
        for name, task in self.tasks.items():
            progress = self.state.tasks.setdefault(name, TaskProgress())
            if verdict := task.verdict():
                progress.status = verdict
            elif progress.status != "running" or not self._parents_complete(task):
                progress.status, progress.finished_s = "waiting", None
        self._block_descendants()

    def _parents_complete(self, task: TaskRun) -> bool:
        return all(self.state.tasks[name].status == "completed" for name in task.spec.after)

    def _ready(self, task: TaskRun) -> bool:
        layer = self._workflow.layer_of
        held = self._workflow.layers and any(
            layer[name] < layer[task.name] and not progress.ended
            for name, progress in self.state.tasks.items()
        )
        return task.progress.status == "waiting" and self._parents_complete(task) and not held

    def _block_descendants(self) -> None:
        for task in self.tasks.values():  # parents come first
            parents = (self.state.tasks[name] for name in task.spec.after)
            if not task.progress.ended and any(
                p.ended and p.status != "completed" for p in parents
            ):
                task.progress.status = "blocked"

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Expected(devices) if self.state.origin_s is None:
                self._awaited = set(devices)
            case events.Joined():
                self._join(event)
            case events.Left(device) if device in self.roster.connected:
                self.roster.leave(device, self._now)
                self._replan = True
                self._outbox.append(Notice(f"{device} left", warning=True))
            case events.Heard(device, bytes_up, bytes_down):
                self.roster.heard_s[device] = self._now
                self.state.bytes_up += bytes_up
                self.state.bytes_down += bytes_down
            case events.Reported(device, report):
                self.roster.take_report(device, report, self._now)
                self._replan |= bool(self._stalled)
            case events.Averaged(name) if self._attempts[name].yield_to_next(self._now):
                self._overtaken[name] = self._attempts.pop(name)
                if self._pools(self.tasks[name])[0]:
                    self._start_attempt(self.tasks[name])
            case events.Evaluated():
                self._take_scores(self.tasks[event.task], event)
            case events.PolicyTrained(policy):
                self._policy, self._replan = policy, True

    def _take_scores(self, task: TaskRun, scores: events.Evaluated) -> None:
        attempt = self._overtaken.pop(task.name, None) or self._attempts.pop(task.name)
        attempt.take_scores(scores, self._now)
        if attempt.stage == "polling":
            self._attempts[task.name] = attempt
            return
        self._conclude(task, attempt)
        void = attempt.stage == "abandoned" or task.progress.ended
        if void and (ahead := self._attempts.pop(task.name, None)):
            ahead.call_off(self._now)

    def _join(self, event: events.Joined) -> None:
        state, id = self.state, event.device
        if id not in self._met:  # one that keeps reconnecting must not put off the start for ever
            self._met.add(id)
            self._last_join_s = self._now
        self.roster.join(event, self._now)
        self._replan = True
        if state.clusters and id not in state.clusters:
            labels = fleet_labels(state, [*state.clusters, id])
            state.clusters[id] = place_newcomer(labels, state.clusters, state.cluster_count, id)
        present = count(len(self.roster.connected), "device")
        self._outbox.append(Notice(f"{id} joined ({present} connected)"))

    def _gathered_s(self) -> float | None:
        """When training may start, unless another device joins first."""
        workflow, connected = self._workflow, self.roster.connected
        if self.state.origin_s is None:
            enough = workflow.min_devices
            complete = len(connected) >= max(workflow.fleet.devices, enough)
            complete |= bool(self._awaited) and self._awaited <= connected
        else:
            enough, complete = 1, self._awaited <= connected
        if len(connected) < enough:
            return None
        return self._last_join_s + (0 if complete else workflow.join_wait_s)

    def _advance(self) -> None:
        if self._gathering and (start_s := self._gathered_s()) is not None and self._now >= start_s:
            self._gathering = False
            for id, device in self.state.devices.items():
                device.connected = id in self.roster.connected
            if self.state.origin_s is None:
                self.state.origin_s = self._now
        while not self._gathering:
            if self._replan:
                self._replan = False
                self._schedule()
            for task in self.tasks.values():
                if task.progress.status == "running":
                    self._drive(task)
            if not self._replan:
                break
        if all(progress.ended for progress in self.state.tasks.values()):
            self._finished = True
            self._commit(None)
            self._outbox.append(commands.Finish(self.summary()))

    def _schedule(self) -> None:
        tasks = list(self.tasks.values())
        ready = [task for task in tasks if self._ready(task)]
        running = sum(task.progress.status == "running" for task in tasks)
        if not ready or (running and running >= self.state.cluster_count):
            return
        if not running:
            self._form_clusters()
        if self.state.cluster_count:
            self._assign(tasks)
        for task in ready:
            if task.progress.status == "waiting" and not self.roster.usable(task.name, self._now):
                self._stall(task)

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

    def _assign(self, tasks: list[TaskRun]) -> None:
        problem, situation = forecast(tasks, self._workflow.layers, self._now)
        if self._workflow.scheduler == "ppo" and has_choice(problem) and self._policy is None:
            if not self._policy_asked:
                self._policy_asked = True
                self._outbox += [Notice("training the scheduler"), commands.TrainPolicy(problem)]
            return
        for assignment in assign(problem, situation, self._policy):
            task = tasks[assignment.task]
            if not self._ready(task):
                continue  # the plan passes over an earlier layer's task that no device can run
            progress = task.progress
            progress.status, progress.cluster = "running", assignment.cluster
            progress.assigned_by = assignment.by if has_choice(problem) else None
            if progress.started_s is None:
                progress.started_s = self.state.elapsed(self._now)
            size = sum(self.state.clusters[id] == progress.cluster for id in self.roster.connected)
            text = f"{task.name}: runs on cluster {progress.cluster} ({count(size, 'device')})"
            by = f", assigned by {progress.assigned_by}" if progress.assigned_by else ""
            self._outbox.append(Notice(text + by))

    def _drive(self, task: TaskRun) -> None:
        """Take the task as far as it can go without another event."""
        while attempt := self._attempts.get(task.name) or self._begin_attempt(task):
            attempt.advance(self._now)
            if attempt.stage == "polling" and self._fail_if_hopeless(task):
                del self._attempts[task.name]
            if attempt.stage not in ("scored", "abandoned"):
                return
            self._conclude(task, self._attempts.pop(task.name))

    def _fail_if_hopeless(self, task: TaskRun) -> bool:
        if reason := self.roster.hopeless(task.name):
            task.progress.status = "failed"
            self._end(task, f"failed on every device: {reason}")
        return bool(reason)

    def _begin_attempt(self, task: TaskRun) -> SynchronousRound | None:
        if task.progress.ended or task.unscored or self._fail_if_hopeless(task):
            return None
        if not self._pools(task)[0] or self._stopping(task):
            self._replan |= self.roster.write_off_silent(self._members(task), self._now)
            if self._members(task):
                return None  # they are busy, and will report
            task.progress.status, self._replan = "waiting", True
            self._outbox.append(Notice(f"{task.name}: its cluster has no device left", True))
            return None
        self._stalled.discard(task.name)
        return self._start_attempt(task)

    def _stopping(self, task: TaskRun) -> bool:
        """Without this wait, the first device to stop would have the next round to itself."""
        stopping = {
            id for id, assignment in self.roster.assignments.items() if assignment.called_off
        }
        return bool(stopping) and not stopping.isdisjoint(self._members(task))

    def _start_attempt(self, task: TaskRun) -> SynchronousRound:
        attempt = SynchronousRound(task, partial(self._pools, task), self._outbox, self._now)
        self._attempts[task.name] = attempt
        return attempt

    def _members(self, task: TaskRun) -> list[str]:
        usable = self.roster.usable(task.name, self._now)
        return [id for id in usable if self.state.clusters[id] == task.progress.cluster]

    def _pools(self, task: TaskRun) -> Pools:
        """A cluster's own task has first call: it lends devices only once it has chosen."""
        choosing = {
            other.progress.cluster
            for name, other in self.tasks.items()
            if other.progress.status == "running"
            and not (name in self._attempts and self._attempts[name].stage == "training")
        }
        clusters, own = self.state.clusters, task.progress.cluster
        idle = [
            id
            for id in self.roster.usable(task.name, self._now)
            if id not in self.roster.assignments
        ]
        members = [id for id in idle if clusters[id] == own]
        return members, [id for id in idle if clusters[id] != own and clusters[id] not in choosing]

    def _stall(self, task: TaskRun) -> None:
        if task.name not in self._stalled:
            self._stalled.add(task.name)
            text = f"{task.name}: waiting for a device that has data for it"
            self._outbox.append(Notice(text, warning=True))

    def _conclude(self, task: TaskRun, attempt: SynchronousRound) -> None:
        if attempt.stage == "abandoned":
            return
        record, metric = attempt.conclude(self._now), task.summary().metric
        figure = f"{metric.replace('_', ' ')} {getattr(record, f'validation_{metric}'):.3f}"
        counted = sum(device.outcome == "accepted" for device in record.devices)
        self._outbox.append(
            Notice(
                f"{task.name}: round {record.round}, {figure}, "
                f"{counted} of {count(len(record.devices), 'device')}, "
                f"{record.finished_s - record.started_s:.2f} s"
            )
        )
        if verdict := task.verdict():
            task.progress.status = verdict
            self._end(task, f"{verdict.replace('_', ' ')} after {count(record.round, 'round')}")
        self._commit(record)

    def _end(self, task: TaskRun, text: str) -> None:
        task.progress.finished_s = self.state.elapsed(self._now)
        self._block_descendants()
        self._replan = True
        self._outbox.append(Notice(f"{task.name}: {text}", task.progress.status != "completed"))

    def _commit(self, record: RoundRecord | None) -> None:
        self.state.clock_s = self._now
        state = STATE_JSON.dump_json(self.state)
        self._outbox.append(commands.Commit(state=state, summary=self.summary(), round=record))
