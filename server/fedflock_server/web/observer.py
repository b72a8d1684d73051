"""Takes a scene from a run in progress.

It may do so from any thread while the coordinator goes on, since it changes nothing and walks only
copies of what can grow.
"""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from fedflock_common.io.text import printable
from fedflock_server.coordinator import Coordinator
from fedflock_server.fleet.roster import Assignment
from fedflock_server.rounds.selection_record import SelectionRecord
from fedflock_server.web.history import Bar, RoundTimeline, slowest
from fedflock_server.web.snapshot import Awaited, FleetSnapshot, Selection, Verdict, snapshot_of
from fedflock_server.web.status import DeviceState, DeviceStatus
from fedflock_server.workflow import Workflow

if TYPE_CHECKING:
    from fedflock_server.rpc.transport import DeviceSession

_UNFIT = ("away", "resting", "silent")
_LISTED_CHOSEN, _LISTED = 10, 3
"""A selection lists some devices of each verdict. The fleet's table has every device's."""


def observe(
    workflow: Workflow,
    coordinator: Coordinator,
    classes: Mapping[str, Sequence[str]],
    peers: Mapping[str, "DeviceSession"],
    now: float,
) -> FleetSnapshot:
    """`now` is on the coordinator's clock. A simulation has no peers."""
    state, roster = coordinator.state, coordinator.roster
    snapshot = snapshot_of(workflow.model_dump(mode="json"), state, classes)
    snapshot.elapsed_s = None if state.origin_s is None else state.elapsed(now)
    assignments = roster.assignments.copy()
    troubles = {task: each.copy() for task, each in roster.troubles.copy().items()}
    resting = {id for each in troubles.values() for id, t in each.items() if t.rests_until_s > now}
    for device in snapshot.devices:
        id, peer = device.id, peers.get(device.id)
        if id not in roster.connected:
            device.state = "away"
        elif id in assignments:
            device.state = _doing(assignments[id], peer)
        else:
            device.state = "resting" if id in resting else "idle"
        if peer:
            _sense(device, peer)
        elif id in roster.heard_s:
            device.silent_s = round(max(0, now - roster.heard_s[id]), 1)
    states = {device.id: device.state or "idle" for device in snapshot.devices}
    for assignment in sorted(assignments.values(), key=lambda assignment: assignment.sent_s):
        if not assignment.outcome and 0 < assignment.allowed_s < math.inf:
            doing, for_s = states.get(assignment.device, "idle"), max(0, now - assignment.sent_s)
            awaited = Awaited(id=assignment.device, doing=doing, for_s=for_s)
            snapshot.tasks[assignment.order.task].awaited.append(awaited)
    fit = [state.devices[id] for id, doing in states.items() if doing not in _UNFIT]
    for name, progress in state.tasks.items():
        snapshot.tasks[name].starved = not any(name in device.shards for device in fit)
        if progress.status == "failed" or not progress.rounds:
            failures = (t.reason for t in troubles.get(name, {}).values() if t.failures)
            snapshot.tasks[name].problem = next(failures, None)
    _explain(snapshot, coordinator, states, now)
    return snapshot


def _doing(assignment: Assignment, peer: "DeviceSession | None") -> DeviceState:
    if assignment.stuck:
        return "silent"
    errand = peer.errand if peer else None
    if errand and errand.spool:
        return "uploading"
    return "downloading" if errand and errand.transfer else "computing"


def _sense(device: DeviceStatus, peer: "DeviceSession") -> None:
    device.silent_s = round(time.monotonic() - peer.heard_s, 1)
    readings = peer.readings
    if readings and readings.HasField("temperature_c") and math.isfinite(readings.temperature_c):
        device.temperature_c = round(readings.temperature_c, 1)


def _explain(
    snapshot: FleetSnapshot, coordinator: Coordinator, states: Mapping[str, str], now: float
) -> None:
    state = coordinator.state
    decisions = sorted(state.decisions.copy().values(), key=lambda each: -each.made_s)
    if not decisions:
        return
    current = [d for d in decisions if state.tasks[d.task].status == "running"] or decisions
    for device in snapshot.devices:
        own = (d for d in current if device.id in d.reasons or d.cluster == device.cluster)
        decision = next(own, current[0])
        verdict, facts = decision.explain(device.id, state.devices[device.id])
        when = f"{decision.task}, round {decision.number}"
        device.why = f"{verdict} ({when}): {printable(facts, 200)}"
    for decision in decisions:
        counts: Counter[str] = Counter()
        listed = []
        for device in snapshot.devices:
            verdict, facts = decision.explain(device.id, state.devices[device.id])
            counts[verdict] += 1
            if counts[verdict] <= (_LISTED_CHOSEN if verdict == "chosen" else _LISTED):
                listed.append(Verdict(id=device.id, verdict=verdict, facts=printable(facts, 200)))
        snapshot.tasks[decision.task].selection = Selection(
            round=decision.number, cluster=decision.cluster, counts=counts, devices=listed
        )
        progress = state.tasks[decision.task]
        if progress.status == "running" and decision.number > progress.rounds:
            snapshot.under_way.append(_lap(decision, states, now, state.origin_s or 0.0))


def _lap(
    decision: SelectionRecord, states: Mapping[str, str], now: float, origin_s: float
) -> RoundTimeline:
    def bar(assignment: Assignment) -> Bar:
        start_s, end_s = (
            assignment.sent_s - origin_s,
            (assignment.ended_s if assignment.outcome else now) - origin_s,
        )
        if not (report := assignment.report):
            return (
                assignment.device,
                assignment.outcome or states.get(assignment.device, ""),
                start_s,
                0,
                0,
                0,
                end_s,
            )
        down, up = (part.seconds if part else 0 for part in (report.download, report.upload))
        return (
            assignment.device,
            assignment.outcome or "",
            start_s,
            down,
            report.metrics.compute_s,
            up,
            end_s,
        )

    return RoundTimeline(
        task=decision.task,
        round=decision.number,
        started_s=decision.started_s - origin_s,
        finished_s=now - origin_s,
        chosen=len(decision.assignments),
        bars=slowest(map(bar, decision.assignments)),
        under_way=True,
    )
