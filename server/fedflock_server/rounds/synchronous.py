"""One attempt at one round: probing -> training -> aggregating -> scored, or abandoned.

- Probing ends when everyone has answered or the report window closes. The late sit the round out.
- A training job is given up at its deadline if the quorum is in. Short of a quorum it is kept for
  as long as the device shows signs of life, up to ten deadlines.
- Short of a quorum in the end, the attempt is abandoned and changes nothing.
- If the server has no validation data, a `FederatedEvaluation` of the devices follows aggregating.
- If the selector allows it, the next round trains while this one is scored. It is not averaged
  before then, and is called off if the score ends the task or voids the model.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from pydantic_core import from_json, to_json

from fedflock_common.models.score import Score
from fedflock_server.fleet.roster import Assignment
from fedflock_server.rounds.evaluation import FederatedEvaluation
from fedflock_server.rounds.probing import Probing
from fedflock_server.rounds.selection_record import SelectionRecord
from fedflock_server.rounds.task import MARGIN, Lesson, TaskRun
from fedflock_server.selection.base import Candidate, Choice, Participation, Round
from fedflock_server.selection.validation import checked_choice, checked_probe, guarded
from fedflock_server.state.commands import Aggregate, Cancel, Command, Contribution, Notice
from fedflock_server.state.events import Evaluated
from fedflock_server.state.records import DeviceRecord, RoundRecord, figures

SHORTEST_DEADLINE_S = 10.0
MOST_DEADLINES = 10

Stage = Literal["probing", "training", "aggregating", "polling", "scored", "abandoned"]
Pools = tuple[list[str], list[str]]
"""The idle members and outsiders."""


class SynchronousRound:
    def __init__(
        self, task: TaskRun, pools: Callable[[], Pools], outbox: list[Command], now: float
    ) -> None:
        self.stage: Stage = "probing"
        self._task, self._roster, self._pools, self._outbox = task, task.roster, pools, outbox
        self._started_s = now
        with guarded(task.name, task.spec.selector.name):
            self._selector = task.recall_selector()
        self._assignments: list[Assignment] = []
        self._choice = Choice({})
        self._scores = Evaluated(task=task.name, validation=None)
        self._poll: FederatedEvaluation | None = None
        self._averaged_s: float | None = None
        self._last_decision = task.state.decisions.get(task.name)
        self._offered: dict[str, Candidate] = {}
        self._round = self._view(*pools(), {}, "probe")
        with guarded(task.name, task.spec.selector.name):
            probe = checked_probe(self._selector.to_probe(self._round), self._offered)
        self._probing = Probing(task, probe, self._offered, now)

    def advance(self, now: float) -> None:
        if self.stage == "probing":
            self._end_probing(now)
        if self.stage == "training":
            self._end_training(now)
        if self.stage == "polling" and self._poll and (polled := self._poll.advance(now)):
            validation, test = polled[0], self._scores.test or polled[1]
            test = test if self._test_due(validation) else None
            self._scores = replace(self._scores, validation=validation, test=test)
            self.stage = "scored"

    def yield_to_next(self, now: float) -> bool:
        """The model is averaged. Whether the next round may begin."""
        if self._choice.overlap and self._round.number < self._task.spec.max_rounds:
            self._task.unscored, self._averaged_s = self._learn(), now
        return self._task.unscored is not None

    def call_off(self, now: float) -> None:
        """The round before this one has ended the task, or its model is void."""
        for assignment in (*self._probing.assignments, *self._assignments):
            if not assignment.outcome:
                assignment.called_off = True
                self._roster.give_up(assignment, "surplus", now)
        self._drop_updates()
        if self._last_decision:
            self._task.state.decisions[self._task.name] = self._last_decision

    def take_scores(self, scores: Evaluated, now: float) -> None:
        self._scores = scores
        if scores.validation is None:
            self.stage, self._poll = "polling", FederatedEvaluation(self._task, now)
        elif math.isfinite(scores.validation.loss):
            self.stage = "scored"
        else:
            reason = "the averaged model's loss overflows; lower learning_rate or set clip_norm"
            for assignment in self._accepted():
                self._roster.blame(assignment.device, self._task.name, reason, now)
            self._task.unscored = None
            self._abandon(reason)

    def alarms(self) -> Iterator[float]:
        if self.stage == "probing" and (closes_s := self._probing.closes_s()) is not None:
            yield closes_s  # only the last: an earlier one would wake the driver without end
        elif self.stage == "training":
            quorate = self._quorate()
            yield from (
                self._give_up_s(assignment, quorate)
                for assignment in self._assignments
                if not assignment.outcome
            )
        elif self.stage == "polling" and self._poll:
            yield from self._poll.alarms()

    def _view(
        self, members: Sequence[str], outsiders: Sequence[str], losses: dict[str, float], step: str
    ) -> Round:
        task = self._task
        candidates = task.candidates([*members, *outsiders], losses)
        self._offered = {candidate.id: candidate for candidate in candidates}
        return Round(
            number=task.next_round,
            seats=task.spec.devices_per_round,
            members=candidates[: len(members)],
            outsiders=candidates[len(members) :],
            accuracies=tuple(task.progress.accuracies),
            durations_s=tuple(task.progress.durations_s),
            target_accuracy=task.spec.target_accuracy,
            rng=task.rng(step),
        )

    def _end_probing(self, now: float) -> None:
        probing = self._probing
        if not probing.assignments:  # nothing has happened since the candidates were described
            self._round = replace(self._round, rng=self._task.rng("choose"))
            self._send_training(set(), now)
            return
        if (probing.closes_s() or now) > now:
            return
        losses = probing.losses()
        silent = {assignment.device for assignment in probing.assignments} - losses.keys()
        members, outsiders = ([id for id in pool if id not in silent] for pool in self._pools())
        if members:
            self._round = self._view(members, outsiders, losses, "choose")
            self._send_training(silent, now)
        elif not probing.stretch({member.id for member in self._round.members}, now):
            self.stage = "abandoned"

    def _send_training(self, silent: set[str], now: float) -> None:
        task = self._task
        with guarded(task.name, task.spec.selector.name):
            self._choice = checked_choice(self._selector.choose(self._round), self._offered)
        busy = self._roster.assignments.copy()
        for id in sorted(self._choice.reasons):
            device, samples = self._offered[id], self._choice.samples.get(id, 0)
            compute_s = (samples or device.samples * device.epochs) * device.seconds_per_sample
            allowed_s = max(SHORTEST_DEADLINE_S, MARGIN * (compute_s + device.transfer_s))
            allowed_s *= 2 ** min(task.state.devices[id].times_late, 6)
            allowed_s = task.spec.deadline_s or allowed_s
            self._assignments.append(
                task.order(id, "train", allowed_s, now, compute_s, samples=samples)
            )
        troubles = self._roster.troubles[task.name]
        task.state.decisions[task.name] = SelectionRecord(
            task=task.name,
            number=self._round.number,
            cluster=self._round.members[0].cluster,
            started_s=self._started_s,
            made_s=now,
            offered=self._offered,
            reasons=self._choice.reasons,
            assignments=self._assignments,
            connected=self._roster.connected.copy(),
            silent=silent,
            busy=busy,
            resting={id: t.reason for id, t in troubles.items() if t.rests_until_s > now},
        )
        task.check_collapsed_links(self._pools()[0], now)
        self.stage = "training"

    def _accepted(self) -> list[Assignment]:
        return [assignment for assignment in self._assignments if assignment.outcome == "accepted"]

    def _enough(self) -> int:
        willing = sum(assignment.outcome != "declined" for assignment in self._assignments)
        return max(1, min(self._choice.enough or willing, willing))

    def _quorate(self) -> bool:
        return len(self._accepted()) / self._enough() >= self._task.spec.quorum

    def _give_up_s(self, assignment: Assignment, quorate: bool) -> float:
        if quorate:
            return assignment.sent_s + assignment.allowed_s
        silent_s = self._roster.heard_s[assignment.device] + assignment.allowed_s
        return min(silent_s, assignment.sent_s + MOST_DEADLINES * assignment.allowed_s)

    def _end_training(self, now: float) -> None:
        accepted, quorate = self._accepted(), self._quorate()
        for assignment in self._assignments:
            if assignment.outcome:
                continue
            if len(accepted) >= self._enough():
                self._roster.give_up(assignment, "surplus", now)
            elif now >= self._give_up_s(assignment, quorate):
                self._roster.give_up(
                    assignment, "late" if self._alive(assignment, now) else "lost", now
                )
        if self._task.unscored or not all(assignment.outcome for assignment in self._assignments):
            return
        if quorate:
            self._aggregate(accepted)
            return
        self._drop_updates()
        rushed = self._task.spec.deadline_s and any(
            assignment.outcome == "late" for assignment in self._assignments
        )
        hint = "; raise deadline_s" if rushed else ""
        self._abandon(f"only {len(accepted)} of {len(self._assignments)} updates came in{hint}")

    def _drop_updates(self) -> None:
        self._outbox.extend(
            Cancel(assignment.device, assignment.order.id) for assignment in self._accepted()
        )

    def _alive(self, assignment: Assignment, now: float) -> bool:
        recent = now - self._roster.heard_s[assignment.device] < SHORTEST_DEADLINE_S / 2
        return recent and assignment.device in self._roster.connected

    def _abandon(self, why: str) -> None:
        self.stage = "abandoned"
        text = f"{self._task.name}: round {self._round.number} starts again: {why}"
        self._outbox.append(Notice(text, warning=True))

    def _test_due(self, validation: Score) -> bool:
        spec = self._task.spec
        return self._round.number > spec.max_rounds - spec.test_rounds or spec.reached(validation)

    def _aggregate(self, accepted: list[Assignment]) -> None:
        weights = self._choice.weights or {id: c.samples for id, c in self._offered.items()}
        self.stage = "aggregating"
        self._outbox.append(
            Aggregate(
                task=self._task.name,
                round=self._round.number,
                contributions=[
                    Contribution(assignment.device, assignment.order.id, weights[assignment.device])
                    for assignment in accepted
                ],
                test_if=self._test_due,
                appraise=partial(self._selector.appraise, rng=self._task.rng("appraise")),
                momentum=self._choice.momentum,
            )
        )

    def _learn(self) -> Lesson:
        task, history = self._task, {}
        results = [_participation(assignment, self._scores) for assignment in self._assignments]
        with guarded(task.name, task.spec.selector.name):
            self._selector.learn(self._round, results)
            memory = self._selector.memory.model_dump(mode="json")
            # An infinity is saved as text: as a number it would come back as null.
            memory = from_json(to_json(memory, inf_nan_mode="strings"))
        for result in results:
            history[result.id] = past = replace(task.history(result.id))
            past.times_chosen += 1
            if result.counted:
                past.last_round, past.loss = self._round.number, result.loss
                past.rms_loss, past.loss_before = result.rms_loss, result.loss_before
        return Lesson(history, memory)

    def conclude(self, now: float) -> RoundRecord:
        """Write the scored round into the task's progress."""
        task, progress, scores = self._task, self._task.progress, self._scores
        assert scores.validation
        lesson, task.unscored = task.unscored or self._learn(), None
        progress.history.update(lesson.history)
        progress.selector_memory = lesson.selector_memory
        for assignment in self._accepted():
            self._roster.forgive(assignment.device, task.name)
        ended_s = now if self._averaged_s is None else self._averaged_s  # when the next began
        progress.accuracies.append(task.spec.standing(scores.validation))
        progress.durations_s.append(ended_s - self._started_s)
        progress.validation, progress.test = scores.validation, scores.test
        return RoundRecord(
            task=task.name,
            round=self._round.number,
            cluster=self._round.members[0].cluster,
            started_s=task.state.elapsed(self._started_s),
            finished_s=task.state.elapsed(ended_s),
            **figures(scores.validation, scores.test),
            probed=len(self._probing.assignments),
            devices=[self._record(assignment) for assignment in self._assignments],
            notes=dict(self._choice.notes),
        )

    def _record(self, assignment: Assignment) -> DeviceRecord:
        report, elapsed = assignment.report, self._task.state.elapsed
        download, upload = (report.download, report.upload) if report else (None, None)
        return DeviceRecord(
            id=assignment.device,
            outcome=assignment.outcome or "lost",
            reason=self._choice.reasons[assignment.device],
            problem=report.reason if report and report.reason else None,
            samples=self._offered[assignment.device].samples,
            setting=assignment.setting,
            codec=assignment.order.codec,
            loss=assignment.metrics.loss,
            compute_s=report.metrics.compute_s if report else None,
            download_s=download.seconds if download else None,
            upload_s=upload.seconds if upload else None,
            bytes_down=download.size if download else 0,
            bytes_up=upload.size if upload else 0,
            started_s=elapsed(assignment.sent_s),
            finished_s=elapsed(assignment.ended_s),
        )


def _participation(assignment: Assignment, scores: Evaluated) -> Participation:
    metrics = assignment.metrics
    return Participation(
        id=assignment.device,
        counted=assignment.outcome == "accepted",
        latency_s=assignment.ended_s - assignment.sent_s,
        compute_s=metrics.compute_s,
        samples_seen=metrics.samples_seen,
        loss=metrics.loss,
        rms_loss=metrics.rms_loss,
        loss_before=metrics.loss_before,
        appraisal=scores.appraisals.get(assignment.device, ()),
    )
