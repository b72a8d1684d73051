"""A synchronous round goes probing -> training -> aggregating -> committed, or abandoned.

- Probing ends when every probed device has answered or the report window closes.
- A training device is given up at its deadline if the round has its quorum. Without a quorum the
  round waits for as long as the device shows signs of life, up to ten deadlines.
- A round that ends without a quorum is abandoned, changes nothing, and starts again.
- The guards may reject updates after that. A round that has none left still commits.
- Updates may also be lost with a gateway. The round is abandoned if that costs it its quorum.
- If the server has no validation data, the devices evaluate the new model before the commit.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

from fedflock_common.data.own_data.names import listing
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.fleet.fixed_work import NO_EXAMPLES
from fedflock_server.rounds.cohort import SHORTEST_DEADLINE_S, SHORTEST_UNSTABLE_DEADLINE_S, Cohort
from fedflock_server.rounds.evaluation import Evaluation, FederatedEvaluation
from fedflock_server.rounds.fixed_work import allow_for_first_fit, only_who
from fedflock_server.rounds.guards import Guards
from fedflock_server.rounds.private_evaluation import PrivateEvaluation
from fedflock_server.rounds.probing import Probing
from fedflock_server.rounds.record_privacy import DevicePlan
from fedflock_server.rounds.selection_record import SelectionRecord
from fedflock_server.rounds.task import TIMEOUT_FACTOR, SelectorUpdate, TaskRun
from fedflock_server.selection.base import Candidate, Choice, Probe, Round
from fedflock_server.selection.validation import checked_choice, checked_probe, selector_errors
from fedflock_server.state.commands import Aggregate, Cancel, Contribution
from fedflock_server.state.events import Aggregated, Evaluated, UpdatesLost
from fedflock_server.state.records import DeviceRecord, RoundRecord, score_fields

Stage = Literal["probing", "training", "aggregating", "evaluating", "committed", "abandoned"]

OVERFLOW = "the averaged model's loss overflows; lower learning_rate or set clip_norm"


class SynchronousRound:
    """One attempt at one round: selects a cohort, collects its updates, and commits the result."""

    def __init__(self, task: TaskRun, now: float) -> None:
        self._task, self._roster, self._started_s = task, task.roster, now
        self._selector_errors = partial(selector_errors, task.name, task.spec.selector.name)
        self._choice, self._guards = Choice({}), Guards(task)
        self._cohort = Cohort([], task.roster, task.spec.quorum, None)
        self._scores = Evaluated(task=task.name, validation=None)
        self._evaluation: Evaluation | None = None
        self._plans: Mapping[str, DevicePlan] = {}
        """Each device's DP-SGD, with record-level privacy."""
        self._overlapped_s: float | None = None
        self._aggregated_s: float | None = None
        self._previous_selection = task.last_selection
        with self._selector_errors():
            self._selector = task.load_selector()
        self._begin(now)

    def _begin(self, now: float) -> None:
        task = self._task
        self.stage: Stage = "probing"
        self._losses = task.take_background_losses()
        self._describe_candidates(*task.idle_devices(now), self._losses, "probe", now)
        with self._selector_errors():
            probe = checked_probe(self._wanted_probe(), self._candidates)
        self._probing = Probing(task, probe, self._candidates, now)

    def _wanted_probe(self) -> Probe:
        return self._selector.to_probe(self._round)

    @property
    def wake_s(self) -> float | None:
        if self.stage == "probing":
            return self._probing.closes_s()
        if self.stage == "training":
            return self._cohort.wake_s
        return self._evaluation.wake_s if self._evaluation else None

    def advance(self, now: float) -> None:
        if self.stage == "probing":
            self._end_probing(now)
        if self.stage == "training":
            self._end_training(now)
        if self._evaluation and (scores := self._evaluation.advance(now)):
            validation, test = self._task.health.finished(scores[0], self._scores.test or scores[1])
            test = test if self._test_due or self._task.spec.reached(validation) else None
            self._scores = replace(self._scores, validation=validation, test=test)
            self._commit(now)

    def _describe_candidates(
        self,
        members: Sequence[str],
        outsiders: Sequence[str],
        losses: dict[str, float],
        step: str,
        now: float,
    ) -> None:
        task, goal = self._task, self._task.spec.goal
        if task.privacy:
            members, outsiders = task.privacy.rested(members, outsiders)
        own, borrowed = self._guards.candidates(members, outsiders, losses, now)
        self._candidates: dict[str, Candidate] = {each.id: each for each in own + borrowed}
        self._round = Round(
            number=task.next_round,
            seats=task.spec.devices_per_round,
            members=own,
            outsiders=borrowed,
            accuracies=tuple(task.progress.accuracies),
            durations_s=tuple(task.progress.durations_s),
            evaluation_s=task.progress.evaluation_s,
            target_accuracy=goal.target if goal.direction == "higher" else None,
            target_error=goal.target if goal.direction == "lower" else None,
            max_rounds=task.spec.max_rounds,
            pretrained=bool(task.spec.weights or task.spec.init_from),
            fixed_work=task.fixed_work,
            rng=task.rng(step),
        )
        if task.privacy:
            self._round = task.privacy.described(self._round)

    def _end_probing(self, now: float) -> None:
        probing = self._probing
        if not probing.assignments:  # nothing has happened since the candidates were described
            self._round = replace(self._round, rng=self._task.rng("choose"))
            self._start_training(set(), now)
            return
        if (probing.closes_s() or now) > now:
            return
        losses = probing.losses()
        silent = {probe.device for probe in probing.assignments} - losses.keys()
        idle = self._task.idle_devices(now)
        members, outsiders = ([id for id in ids if id not in silent] for ids in idle)
        if members:
            self._describe_candidates(members, outsiders, self._losses | losses, "choose", now)
            self._start_training(silent, now)
        elif not probing.extend({member.id for member in self._round.members}, now):
            self.stage = "abandoned"

    def _choose(self) -> Choice:
        with self._selector_errors():
            return checked_choice(self._selector.choose(self._round), self._candidates)

    def _start_training(self, silent: set[str], now: float) -> None:
        task, roster, self._choice = self._task, self._roster, self._choose()
        if task.fixed_work:
            self._choice = only_who(self._choice)
        chosen = [self._candidates[id] for id in sorted(self._choice.reasons)]
        work, reasons = self._choice.samples, dict(self._choice.reasons)
        if plan := task.spec.work_plan:
            work = plan.method.plan(chosen)
            for id in reasons:
                reasons[id] += f"; work_plan gives it {work.get(id, 'all its')} samples"
            # The selector's learning rates and time limit were for the work that it asked for.
            self._choice = replace(self._choice, reasons=reasons, learning_rates={}, time_limit_s=0)
        if task.privacy:
            self._choice, self._plans = task.privacy.plan(self._round, self._choice, chosen, work)
            work = {**work, **{id: each.samples for id, each in self._plans.items()}}
        busy = roster.assignments.copy()
        sent = [self._send(device, work.get(device.id, 0), now) for device in chosen]
        if task.fixed_work and not task.spec.deadline_s:
            allow_for_first_fit(sent, roster.fixed_work)
        absent_until_s = math.inf if task.spec.deadline_s else now + self._choice.wait_for_absent_s
        self._cohort = Cohort(sent, roster, task.spec.quorum, self._choice.enough, absent_until_s)
        failures = roster.backoffs.failures[task.name]
        task.last_selection = SelectionRecord(
            task=task.name,
            number=self._round.number,
            cluster=self._round.members[0].cluster,
            started_s=self._started_s,
            made_s=now,
            candidates=self._candidates,
            reasons=self._choice.reasons,
            assignments=sent,
            features=task.spec.required_features,
            connected=roster.connected.copy(),
            silent=silent,
            busy=busy,
            resting={id: f.reason for id, f in failures.items() if f.backoff_until_s > now},
            set_aside=self._guards.set_aside(),
        )
        task.check_collapsed_links(task.idle_devices(now)[0], now)
        idle = (id for id in self._choice.background_probes if id not in roster.assignments)
        task.probe_in_background(idle, now)
        roster.lending.add(task.name)
        self.stage = "training"

    def _compute_s(self, device: Candidate, samples: int) -> float:
        task = self._task
        # The guards may have lowered `device.samples`, but an epoch is as long as the shard.
        held = min(task.state.devices[device.id].shards[task.name].samples, task.spec.max_samples)
        return (samples or held * device.epochs) * device.seconds_per_sample

    def _allowed_s(self, usual_s: float) -> float:
        return self._task.spec.deadline_s or usual_s

    def _send(self, device: Candidate, samples: int, now: float) -> Assignment:
        task, compute_s = self._task, self._compute_s(device, samples)
        is_unstable = task.roster.is_unstable(device.id)
        shortest_s = SHORTEST_UNSTABLE_DEADLINE_S if is_unstable else SHORTEST_DEADLINE_S
        allowed_s = max(shortest_s, TIMEOUT_FACTOR * (compute_s + device.transfer_s))
        allowed_s *= 2 ** min(task.state.devices[device.id].times_late, 6)
        choice, training = self._choice, device.training
        changes = {"learning_rate": choice.learning_rates.get(device.id, training.learning_rate)}
        if "max_gradient_norm" not in training.model_fields_set:
            changes["max_gradient_norm"] = choice.max_gradient_norm
        private = self._plans.get(device.id)
        return task.send(
            device.id,
            "train",
            self._allowed_s(allowed_s),
            now,
            compute_s,
            private.training if private else training.model_copy(update=changes),
            private=private.steps if private else None,
            samples=samples,
            score_first=choice.score_first,
            time_limit_s=choice.time_limit_s,
        )

    def _end_training(self, now: float) -> None:
        task, cohort = self._task, self._cohort
        cohort.give_up_overdue(now)
        if task.unscored or not cohort.closed:
            return
        self._roster.lending.discard(task.name)
        if cohort.has_quorum:
            self._aggregate()
            return
        self._discard_updates()
        self._record_empty_fits(cohort.assignments, now)
        hint = "; raise deadline_s" if task.spec.deadline_s and cohort.outcomes["late"] else ""
        arrived = f"{cohort.outcomes['accepted']} of {len(cohort.assignments)}"
        self._abandon(f"only {arrived} updates came in{hint}")

    def _record_empty_fits(self, assignments: Sequence[Assignment], now: float) -> None:
        """They count as failures, or rounds without any examples would repeat for ever."""
        for each in assignments:
            if each.report and each.report.reason == NO_EXAMPLES:
                self._roster.backoffs.record_failure(each.device, self._task.name, NO_EXAMPLES, now)

    @property
    def _test_due(self) -> bool:
        number, spec = self._round.number, self._task.spec
        return number > spec.max_rounds - spec.test_rounds or self._task.metric.stops_early(number)

    def _aggregate(self) -> None:
        weights = self._choice.weights or {id: c.samples for id, c in self._candidates.items()}
        weights = self._task.class_weights.reweighted(weights)
        if self._task.fixed_work:
            most = self._task.spec.max_samples
            weights = {e.device: min(e.metrics.samples_seen, most) for e in self._cohort.accepted()}
        self.stage, self._task.appraiser = "aggregating", self._selector
        command = Aggregate(
            task=self._task.name,
            base=self._round.number - 1,
            version=self._round.number,
            contributions=[
                self._contribution(each, weights[each.device]) for each in self._cohort.accepted()
            ],
            momentum=self._choice.momentum,
            server_rate=self._choice.server_rate,
            test=self._test_due,
            spare=self._cohort.spare,
        )
        if self._task.privacy:
            command = self._task.privacy.charged(command)
        self._task.outbox.append(self._guards.screen(command, self._cohort.accepted()))

    def _contribution(self, assignment: Assignment, weight: float) -> Contribution:
        return Contribution(assignment.device, assignment.order.id, weight)

    def take_losses(self, event: UpdatesLost) -> None:
        """The devices are not to blame, so nothing counts against them."""
        for each in self._cohort.accepted():
            if each.device in event.devices:
                each.lose("its update was lost with its gateway")
                self._task.outbox.append(Cancel(each.device, each.order.id))
        reason = f"the updates of {listing(list(event.devices))} were lost with a gateway"
        if event.goes_on:
            self._task.notify(f"round {self._round.number}: {reason}", warning=True)
        else:
            self._discard_updates()
            self._abandon(reason)

    def take_verdicts(self, event: Aggregated | Evaluated) -> None:
        if event.verdicts:
            self._guards.take_verdicts(event.verdicts, self._cohort.accepted())

    def allow_overlap(self, now: float) -> bool:
        """Called once the new model exists. Returns whether the next round may start at once."""
        self._aggregated_s = now
        if self._choice.overlap and self._round.number < self._task.spec.max_rounds:
            self._task.unscored, self._overlapped_s = self._learn(), now
        return self._task.unscored is not None

    def take_scores(self, scores: Evaluated, now: float) -> None:
        self._scores = scores
        if scores.validation is None:
            self._aggregated_s = now
            self.stage, self._evaluation = "evaluating", self._new_evaluation(now)
        elif math.isfinite(scores.validation.loss):
            self._commit(now)
        else:
            for each in self._cohort.accepted():
                self._roster.backoffs.record_failure(each.device, self._task.name, OVERFLOW, now)
            self._task.unscored = None
            self._abandon(OVERFLOW)

    def _new_evaluation(self, now: float) -> Evaluation:
        kind = PrivateEvaluation if self._task.spec.privacy.enabled else FederatedEvaluation
        return kind(self._task, now)

    def _learn(self) -> SelectorUpdate:
        results = [each.participation(self._scores.appraisals) for each in self._cohort.assignments]
        with self._selector_errors():
            self._selector.learn(self._round, results)
            return self._task.selector_update(self._selector, results)

    def _commit(self, now: float) -> None:
        task, scores, elapsed = self._task, self._scores, self._task.state.elapsed
        assert scores.validation
        both = task.health.finished(scores.validation, scores.test)
        update, task.unscored = task.unscored or self._learn(), None
        ended_s = now if self._overlapped_s is None else self._overlapped_s
        record = RoundRecord(
            task=task.name,
            round=self._round.number,
            cluster=self._round.members[0].cluster,
            started_s=elapsed(self._started_s),
            finished_s=elapsed(ended_s),
            **score_fields(*both, task.spec.goal.metric),
            probed=len(self._probing.assignments),
            devices=[self._device_record(each) for each in self._cohort.assignments],
            notes=dict(self._choice.notes),
        )
        if self._evaluation:
            record.notes |= self._evaluation.notes
        self.stage = "committed"
        evaluation_s = 0.0 if self._aggregated_s is None else now - self._aggregated_s
        task.commit(record, ended_s - self._started_s, evaluation_s, both, update, ended_s, now)

    def _device_record(self, assignment: Assignment) -> DeviceRecord:
        return assignment.record(
            self._candidates[assignment.device], self._choice, self._task.state
        )

    def cancel(self, now: float) -> None:
        """The round before this one has ended the task, or its model was rejected."""
        for assignment in (*self._probing.assignments, *self._cohort.assignments):
            if not assignment.outcome:
                self._roster.stopping[assignment.device] = None
                self._roster.give_up(assignment, "surplus", now)
        self._discard_updates()
        self._roster.lending.discard(self._task.name)
        self._task.last_selection = self._previous_selection

    def _discard_updates(self) -> None:
        self._task.outbox += [
            Cancel(each.device, each.order.id) for each in self._cohort.accepted()
        ]

    def _abandon(self, reason: str) -> None:
        self.stage = "abandoned"
        self._task.notify(f"round {self._round.number} starts again: {reason}", warning=True)
