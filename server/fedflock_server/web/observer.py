"""Takes a snapshot of a run in progress.

It may run on any thread while the coordinator works, since it changes nothing and iterates only
over copies of what can grow.
"""

import math
from collections import Counter
from collections.abc import Mapping

from fedflock_common.io.text import printable
from fedflock_server.coordinator import Coordinator
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds.selection_record import SelectionRecord
from fedflock_server.runtime.runtime import Runtime
from fedflock_server.web.history import Bar, RoundTimeline, slowest
from fedflock_server.web.snapshot import (
    AwaitedDevice,
    FleetSnapshot,
    SelectionReason,
    SelectionSummary,
    snapshot_of,
)

_UNAVAILABLE = ("away", "resting", "silent")
_LISTED_CHOSEN, _LISTED = 10, 3
"""A selection lists some devices of each verdict. The fleet's table has every device's."""


def observe(runtime: Runtime) -> FleetSnapshot:
    run, now = runtime.run, runtime.clock.now()
    state, roster = run.coordinator.state, run.coordinator.roster
    classes = {name: model.data.classes for name, model in run.models.copy().items()}
    snapshot = snapshot_of(run.workflow.model_dump(mode="json"), state, classes)
    snapshot.elapsed_s = None if state.origin_s is None else state.elapsed(now)
    assignments = roster.assignments.copy()
    failures = {task: each.copy() for task, each in roster.backoffs.failures.copy().items()}
    resting = {id for each in failures.values() for id in each if each[id].backoff_until_s > now}
    for device in snapshot.devices:
        id, activity = device.id, runtime.transport.activity(device.id)
        if id not in roster.connected:
            device.state = "away"
        elif id in assignments:
            phase = activity.phase if activity else "computing"
            device.state = "silent" if assignments[id].unresponsive else phase
        else:
            device.state = "resting" if id in resting else "idle"
        if activity:
            device.silent_s = round(activity.silent_s, 1)
            device.temperature_c = activity.temperature_c and round(activity.temperature_c, 1)
        elif id in roster.heard_s:
            device.silent_s = round(max(0, now - roster.heard_s[id]), 1)
    states = {device.id: device.state or "idle" for device in snapshot.devices}
    for each in sorted(assignments.values(), key=lambda each: each.sent_s):
        if not each.outcome and 0 < each.allowed_s < math.inf:
            doing, for_s = states.get(each.device, "idle"), max(0, now - each.sent_s)
            awaited = AwaitedDevice(id=each.device, doing=doing, for_s=for_s)
            snapshot.tasks[each.order.task].awaited.append(awaited)
    available = [state.devices[id] for id, doing in states.items() if doing not in _UNAVAILABLE]
    for name, progress in state.tasks.items():
        snapshot.tasks[name].starved = not any(name in device.shards for device in available)
        if progress.status == "failed" or not progress.rounds:
            reasons = (f.reason for f in failures.get(name, {}).values() if f.count)
            snapshot.tasks[name].problem = next(reasons, None)
    _explain_selections(snapshot, run.coordinator, states, now)
    return snapshot


def _explain_selections(
    snapshot: FleetSnapshot, coordinator: Coordinator, states: Mapping[str, str], now: float
) -> None:
    state = coordinator.state
    found = filter(None, (task.last_selection for task in coordinator.tasks.values()))
    if not (selections := sorted(found, key=lambda each: -each.made_s)):
        return
    current = [s for s in selections if state.tasks[s.task].status == "running"] or selections
    for device in snapshot.devices:
        own = (s for s in current if device.id in s.reasons or s.cluster == device.cluster)
        selection = next(own, current[0])
        verdict, facts = selection.explain(device.id, state.devices[device.id])
        when = f"{selection.task}, round {selection.number}"
        device.why = f"{verdict} ({when}): {printable(facts, 200)}"
    for selection in selections:
        counts: Counter[str] = Counter()
        listed = []
        for id in states:
            verdict, facts = selection.explain(id, state.devices[id])
            counts[verdict] += 1
            if counts[verdict] <= (_LISTED_CHOSEN if verdict == "chosen" else _LISTED):
                listed.append(SelectionReason(id=id, verdict=verdict, facts=printable(facts, 200)))
        snapshot.tasks[selection.task].selection = SelectionSummary(
            round=selection.number, cluster=selection.cluster, counts=counts, devices=listed
        )
        progress = state.tasks[selection.task]
        if progress.status == "running" and selection.number > progress.rounds:
            snapshot.under_way.append(_timeline(selection, states, now, state.origin_s or 0.0))


def _timeline(
    selection: SelectionRecord, states: Mapping[str, str], now: float, origin_s: float
) -> RoundTimeline:
    def bar(each: Assignment) -> Bar:
        id, start_s = each.device, each.sent_s - origin_s
        end_s = (each.ended_s if each.outcome else now) - origin_s
        if not (report := each.report):
            return id, each.outcome or states.get(id, ""), start_s, 0, 0, 0, end_s
        down, up = (part.seconds if part else 0 for part in (report.download, report.upload))
        return id, each.outcome or "", start_s, down, report.metrics.compute_s, up, end_s

    return RoundTimeline(
        task=selection.task,
        round=selection.number,
        started_s=selection.started_s - origin_s,
        finished_s=now - origin_s,
        chosen=len(selection.assignments),
        bars=slowest(map(bar, selection.assignments)),
        under_way=True,
    )
