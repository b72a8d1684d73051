"""An operator's questions, answered in plain words from the measurements."""

from collections import Counter
from statistics import fmean

from fedflock_common.io.text import count, printable
from fedflock_server.state.records import Summary, TaskSummary
from fedflock_server.web.completion import CompletionEstimate
from fedflock_server.web.formatting import duration, listing
from fedflock_server.web.history import History, Tally
from fedflock_server.web.snapshot import FleetSnapshot
from fedflock_server.web.status import Finding, Tone

_OVERDUE_FACTOR, _OVERDUE_S = 3, 5.0
"""A round is overdue once it has taken this many times the usual, and this much more."""
_CAUSES = {
    "compute": "slow compute",
    "link": "a slow link",
    "missed": "unfinished work",
}
_ADVICE = {
    "compute": ("computing", "Fewer epochs or a smaller model would shorten a round."),
    "transfer": ("moving models", "Try codec: auto, or more epochs in a round."),
    "waiting": ("waiting for slower devices", "Try selector: adaptive, or a deadline_s."),
    "other": ("overhead", "More epochs in a round would spread it."),
}
_ADVICE_WITH_ADAPTIVE = {
    "transfer": "Try more epochs in a round, or a smaller model.",
    "waiting": "Try a deadline_s.",
}
"""It brings `codec: auto` with it."""


def diagnose(
    summary: Summary,
    snapshot: FleetSnapshot,
    history: History,
    outlook: CompletionEstimate,
    live: bool,
) -> list[Finding]:
    tone, headline, detail = _progress(summary, snapshot, history, live)
    findings = [
        Finding(topic="progress", tone=tone, headline=headline, detail=detail),
        _finish(summary, snapshot, history, outlook),
        _holdup(snapshot, history),
        _time(snapshot, history),
        _unused(summary, snapshot, history),
        _classes(snapshot),
    ]
    return [finding for finding in findings if finding]


def _progress(
    summary: Summary, snapshot: FleetSnapshot, history: History, live: bool
) -> tuple[Tone, str, str]:
    tasks = summary.tasks
    if summary.status != "running":
        return _verdict(summary, snapshot)
    done = f"{sum(t.status == 'completed' for t in tasks.values())} of {count(len(tasks), 'task')}"
    if snapshot.stopped:
        return "bad", "Stopped early", f"{printable(snapshot.stopped)}. {done} completed."
    if not live and summary.clock == "wall":
        return "warning", "No server answers", f"At its last commit, {done} had completed."
    here = sum(device.state != "away" for device in snapshot.devices)
    if snapshot.elapsed_s is None:
        return "plain", "Waiting for devices", f"{here:,} of {snapshot.expected:,} have joined."
    fleet = f"{here:,} of {count(len(snapshot.devices), 'device')} connected; {done} completed."
    if snapshot.devices and not here:
        return "bad", "No device is connected", fleet
    tone, headline, cause = _training(summary, snapshot, history)
    return tone, headline, f"{cause} {fleet}".strip()


def _training(summary: Summary, snapshot: FleetSnapshot, history: History) -> tuple[Tone, str, str]:
    states = {name: task.status for name, task in summary.tasks.items()}
    for name, task in snapshot.tasks.items():
        ready = all(states[parent] == "completed" for parent in task.after)
        if not (ready and states[name] in ("waiting", "running")):
            continue
        if task.problem:
            return "warning", f"A device failed at {name}", f"{printable(task.problem, 200)}."
        if task.starved:
            return "warning", f"{name} has no device", "None that holds its data is fit to work."
    running = [name for name, state in states.items() if state == "running"]
    if not running:
        return "plain", "Planning", "It trains the scheduler, or gives devices time to rejoin."
    if overdue := [name for name in running if _overdue(name, snapshot, history)]:
        return "warning", f"A round of {listing(overdue)} is overdue", ""
    return "good", f"Training {listing(running, 3)}", ""


def _verdict(summary: Summary, snapshot: FleetSnapshot) -> tuple[Tone, str, str]:
    tasks = summary.tasks
    if summary.status == "completed":
        scores = [f"{name} {_score(task, task.standing[0])}" for name, task in tasks.items()]
        return "good", "Every task completed", f"On validation data: {listing(scores, 5)}."
    notes = []
    for name, task in tasks.items():
        if task.status == "failed":
            problem = printable(snapshot.tasks[name].problem or "see the server's log", 200)
            notes.append(f"{name} failed on every device: {problem}.")
        elif task.status == "target_missed":
            reached, target = (_score(task, each) for each in task.standing[:2])
            notes.append(
                f"{name} reached {reached}, not {target}, in {count(task.rounds, 'round')}."
            )
    blocked = [name for name, task in tasks.items() if task.status == "blocked"]
    detail = " ".join([*notes[:3], *[f"That blocked {listing(blocked)}."] * bool(blocked)])
    if summary.status == "failed":
        return "bad", "A task failed", detail
    return "warning", "A target was missed", detail


def _score(task: TaskSummary, value: float | None) -> str:
    return f"error {value or 0:.4g}" if task.metric == "error" else f"{value or 0:.1%}"


def _overdue(task: str, snapshot: FleetSnapshot, history: History) -> bool:
    if not (curve := history.curves.get(task)):
        return False
    usual_s = fmean(curve.durations_s[-10:])
    return (snapshot.elapsed_s or 0) - curve.times_s[-1] > _OVERDUE_FACTOR * usual_s + _OVERDUE_S


def _finish(
    summary: Summary, snapshot: FleetSnapshot, history: History, outlook: CompletionEstimate
) -> Finding:
    tone: Tone = "plain"
    clock = " on the virtual clock" if summary.clock == "virtual" else ""
    if summary.completion_s is not None:
        headline = f"It took {duration(summary.completion_s)}{clock}"
        detail = (
            f"{count(history.rounds, 'round')}, with {summary.bytes_up / 1e6:,.1f} MB up "
            f"and {summary.bytes_down / 1e6:,.1f} MB down."
        )
    elif not outlook.remaining_s:
        headline, detail = "No estimate yet", "It needs one finished round."
    else:
        left_s = max(outlook.remaining_s.values())
        headline = f"About {duration(left_s)} {'were left' if snapshot.stopped else 'to go'}{clock}"
        detail = f"At this pace, {duration(outlook.longest_s)} if every task runs to max_rounds."
        if outlook.doubtful:
            tone = "warning"
            detail = f"At its present rate, {listing(outlook.doubtful)} will miss its target."
        elif left_s == outlook.longest_s:
            detail = "Going by the last rounds, with every task running to max_rounds."
    return Finding(topic="finish", tone=tone, headline=headline, detail=detail)


def _holdup(snapshot: FleetSnapshot, history: History) -> Finding | None:
    waits = [(each, name) for name, task in snapshot.tasks.items() for each in task.awaited[:1]]
    late = [wait for wait in waits if _overdue(wait[1], snapshot, history)]
    if late or (waits and not history.rounds):
        awaited, task = max(late or waits, key=lambda wait: wait[0].for_s)
        others = len(snapshot.tasks[task].awaited) - 1
        return Finding(
            topic="holdup",
            tone="warning" if late else "plain",
            headline=f"{task} is waiting for {awaited.id}" + f" and {others} more" * bool(others),
            detail=f"It got its order {duration(awaited.for_s)} ago, and is {awaited.doing}.",
        )
    return _usual_holdup(history)


def _usual_holdup(history: History) -> Finding | None:
    enders = [(id, tally) for id, tally in history.tallies.items() if tally.ended]
    if not enders:
        return None
    enders.sort(key=lambda pair: (-pair[1].ended, -pair[1].kept_waiting_s))
    named = [f"{id} ({tally.ended:,})" for id, tally in enders[:3]]
    id, worst = enders[0]
    if worst.ended < history.rounds / 5:
        return Finding(
            topic="holdup",
            headline=f"No single one: {len(enders):,} took turns",
            detail=f"Mostly through {_cause([tally for _, tally in enders])}. "
            f"Last most often, of {count(history.rounds, 'round')}: {listing(named)}.",
        )
    waited = f"; the others waited {duration(worst.kept_waiting_s)} for it"
    whole_s = sum(sum(curve.durations_s) for curve in history.curves.values())
    return Finding(
        topic="holdup",
        tone="warning" if worst.kept_waiting_s > whole_s / 4 else "plain",
        headline=f"{id} was last in {worst.ended:,} of {count(history.rounds, 'round')}",
        detail=f"Mostly through {_cause([worst])}{waited * bool(worst.kept_waiting_s)}."
        + f" Next: {listing(named[1:])}." * (len(named) > 1),
    )


def _cause(tallies: list[Tally]) -> str:
    return _CAUSES[max(_CAUSES, key=lambda kind: sum(each.causes.get(kind, 0) for each in tallies))]


def _time(snapshot: FleetSnapshot, history: History) -> Finding | None:
    if not (whole_s := sum(history.spent_s.values())):
        return None
    share = {part: seconds / whole_s for part, seconds in history.spent_s.items()}
    most = max(share, key=share.__getitem__)
    name, advice = _ADVICE[most]
    if all(task.selector == "adaptive" for task in snapshot.tasks.values()):
        advice = _ADVICE_WITH_ADAPTIVE.get(most, advice)
    return Finding(
        topic="time",
        headline=f"{share[most]:.0%} is {name}",
        detail=f"Chosen devices spend {share['compute']:.0%} on compute, "
        f"{share['transfer']:.0%} on transfer, {share['waiting']:.0%} waiting for others and "
        f"{share['other']:.0%} on probes, delay and scoring. {advice}",
    )


def _unused(summary: Summary, snapshot: FleetSnapshot, history: History) -> Finding | None:
    if not history.rounds:
        return None
    unused = [device.id for device in snapshot.devices if device.id not in history.tallies]
    missed = Counter(history.outcomes)
    counted = missed.pop("accepted", 0)
    detail = f"All {counted:,} updates counted."
    if missed:
        kinds = listing([f"{number:,} {kind}" for kind, number in missed.most_common()], 6)
        detail = f"Of {counted + missed.total():,} updates, {kinds}."
    if not unused:
        headline = "Every device has been chosen"
        return Finding(topic="unused", headline=headline, detail=detail)
    return Finding(
        topic="unused",
        tone="plain" if summary.status == "running" else "warning",
        headline=f"{len(unused):,} of {len(snapshot.devices):,} never chosen",
        detail=f"{listing(unused)}. {detail}",
    )


def _classes(snapshot: FleetSnapshot) -> Finding | None:
    scores = sorted(
        (accuracy, task, name)
        for task, shown in snapshot.tasks.items()
        for name, accuracy in shown.classes
    )
    if not scores:
        return None
    lowest, task, name = scores[0]
    rest = [accuracy for accuracy, other, _ in scores[1:] if other == task] or [lowest]
    return Finding(
        topic="classes",
        tone="warning" if lowest < fmean(rest) / 2 else "plain",
        headline=f'{lowest:.0%} on "{printable(name, 60)}" in {task}',
        detail=f"That task's other classes average {fmean(rest):.0%}, on validation data.",
    )
