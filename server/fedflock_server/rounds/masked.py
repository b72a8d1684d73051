"""Rounds with secure aggregation: synchronous rounds whose updates are summed under masks.

- A round waits until it can have three devices, and fills the selector's cohort up to that.
- Updates are quantized at the scale of the last round's. If that is unknown or far off, the first
  sum gives only the scale, and the same updates are summed again.
- A sum that fails before any share is revealed is abandoned, and the round starts again.
- Devices refuse to do a round twice once they have revealed shares. So a sum that fails after that
  is abandoned too, but its round is committed without updates.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import TypeVar

from fedflock_common.config.seeds import derive_seed
from fedflock_common.io.text import count
from fedflock_common.privacy.masking import counters, rules
from fedflock_common.privacy.policy import MIN_COHORT
from fedflock_common.wire.orders import Transfer
from fedflock_common.wire.v1 import masking_pb2 as pb
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds.masked_orders import mask_orders, order_second_sum
from fedflock_server.rounds.masked_sum import MaskedSum, SumTerms
from fedflock_server.rounds.synchronous import SynchronousProtocol
from fedflock_server.rounds.synchronous_round import OVERFLOW, SynchronousRound
from fedflock_server.rounds.task import TaskRun
from fedflock_server.selection.base import Candidate, Choice
from fedflock_server.state.events import Evaluated

T = TypeVar("T", int, float)

SPARSE_STRIDE = 4
MOST_LOST_SUMS = 5
"""A task fails after this many rounds in a row whose sums could not be unmasked."""


class MaskedProtocol(SynchronousProtocol):
    """Runs the rounds of a task with `privacy.secure_aggregation`."""

    def __init__(self, task: TaskRun) -> None:
        super().__init__(task)
        self._has_announced = False

    def _new_round(self, now: float) -> SynchronousRound:
        if not self._has_announced and self._task.spec.guards:
            self._task.notify(
                "updates are masked, so the guards cannot check single updates or set devices "
                "aside; each device checks its own for NaN and blown-up values"
            )
        self._has_announced = True
        return MaskedRound(self._task, now)

    def _has_cohort(self, now: float) -> bool:
        task = self._task
        idle = task.idle_devices(now)
        members, outsiders = task.privacy.rested(*idle) if task.privacy else idle
        if members and len(members) + len(outsiders) >= MIN_COHORT:
            task.warnings.clear(task.name, "too_few_to_mask")
            return True
        if len(task.members(now)) < MIN_COHORT:  # or two small clusters would wait for each other
            task.roster.lending.add(task.name)
        if 0 < (usable := len(task.roster.usable(task.name, now))) < MIN_COHORT:
            text = f"masking needs {MIN_COHORT} devices, and waits with {count(usable, 'device')}"
            task.warn("too_few_to_mask", text)
        return False


class MaskedRound(SynchronousRound):
    """One attempt at one round, in which the server learns only the updates' weighted mean."""

    def __init__(self, task: TaskRun, now: float) -> None:
        self._sum: MaskedSum | None = None
        self._first: MaskedSum | None = None
        """Set while the updates are summed again."""
        self._efforts: dict[str, float] = {}
        super().__init__(task, now)

    @property
    def wake_s(self) -> float | None:
        return self._sum.wake_s if self._sum and self.stage == "training" else super().wake_s

    def _start_training(self, silent: set[str], now: float) -> None:
        task = self._task
        if len(self._candidates) < MIN_COHORT:  # some have missed a probe
            self.stage = "abandoned"
            return
        super()._start_training(silent, now)
        self._roster.lending.discard(task.name)  # a second sum would need its devices back
        sent, choice = self._cohort.assignments, self._choice
        weights = choice.weights or {id: float(c.samples) for id, c in self._candidates.items()}
        is_bounded = bool(task.device_clip_norm)
        by_examples = task.fixed_work and not is_bounded
        self._efforts = mask_orders(task, sent, by_examples)
        terms = SumTerms(
            encoding=self._encoding(),
            weights=None if by_examples else dict.fromkeys(weights, 1.0) if is_bounded else weights,
            efforts=self._efforts,
            quorum=task.spec.quorum,
            enough=choice.enough,
            absent_until_s=math.inf if task.spec.deadline_s else now + choice.wait_for_absent_s,
        )
        self._sum = MaskedSum(task, sent, terms, now)

    def _choose(self) -> Choice:
        """Add the quickest devices until no chosen one would refuse the cohort as too small."""
        choice, wanted = super()._choose(), self._task.masking.min_cohorts
        if len(choice.reasons) > rules.MAX_COHORT:
            kept = sorted(choice.reasons)[: rules.MAX_COHORT]
            return replace(choice, reasons={id: choice.reasons[id] for id in kept})
        most = max(min(self._round.cohort_size, len(self._candidates)), MIN_COHORT)
        others = [each for each in self._candidates.values() if each.id not in choice.reasons]
        others.sort(key=lambda each: (wanted.get(each.id, 0) > most, _batch_s(each)))
        for device in others:
            sizes = (size for id in choice.reasons if (size := wanted.get(id, 0)) <= most)
            if len(choice.reasons) >= max([MIN_COHORT, *sizes]):
                break
            choice = _with_device(choice, device)
        return choice

    def _encoding(self) -> pb.MaskedEncoding:
        task, bound = self._task, self._task.device_clip_norm
        return pb.MaskedEncoding(
            seed=derive_seed(task.seed, task.name, self._round.number, "rotation"),
            peaks=() if bound else task.progress.masking_peaks,
            stride=SPARSE_STRIDE if task.spec.privacy.sparse else 1,
            turn=self._round.number,
            clip_norm=bound or task.spec.clip_norm or 0,
            counters=counters.TRAINING_COUNTERS,
            bounded=bool(bound),
        )

    def _end_training(self, now: float) -> None:
        task, current = self._task, self._sum
        assert current
        current.advance(now, may_open=not task.unscored)
        if task.unscored or current.step not in ("opened", "failed"):
            return
        if current.step == "opened" and not self._first:
            assert current.result
            self._take_figures(current.result.peaks, current.result.counters)
            if not current.result.has_mean and self._sum_again(current, now):
                return
        if self._first:
            self._merge_second_sum(self._first, current)
        if current.step == "opened":
            task.masking.lost_sums = 0
            self._choice = replace(self._choice, weights=current.weights)
            self._aggregate()
        elif current.has_revealed or self._first:
            self._commit_without_updates(current.problem, now)
        else:
            self._abandon(current.problem)

    def _take_figures(self, peaks: list[float], totals: list[int]) -> None:
        task = self._task
        if peaks:
            task.progress.masking_peaks = peaks
            task.state.mark("tasks", task.name, "masking_peaks")
        if (loss := counters.training_loss(totals)) is not None:
            self._choice = replace(self._choice, notes={**self._choice.notes, "cohort_loss": loss})

    def _sum_again(self, first: MaskedSum, now: float) -> bool:
        """Returns whether the second sum has begun. Otherwise the first has failed."""
        task, roster, survivors = self._task, self._roster, first.survivors
        idle = [each for each in survivors if each.device not in roster.assignments]
        if not first.sent_tensors:
            idle = [each for each in idle if each.device in roster.connected]
        if len(idle) < (len(survivors) if first.sent_tensors else MIN_COHORT):
            first.fail("its devices were not free to sum their updates at the right scale", now)
            return False
        terms = SumTerms(
            encoding=self._encoding(),
            weights=first.weights,
            efforts=self._efforts,
            needs_all=first.sent_tensors,
        )
        self._first = first
        self._sum = MaskedSum(task, order_second_sum(task, idle, now), terms, now)
        return True

    def _merge_second_sum(self, first: MaskedSum, second: MaskedSum) -> None:
        """The round's record has one entry for each device, with the traffic of both sums."""
        again = {each.device: each for each in second.assignments}
        for each in first.survivors:
            if repeat := again.get(each.device):
                _add_upload(each, repeat)
            if not (repeat and repeat.outcome == "accepted"):
                first.discard(each, second.problem or "it missed the second sum", "lost")

    def _commit_without_updates(self, problem: str, now: float) -> None:
        task = self._task
        task.masking.lost_sums += 1
        if task.masking.lost_sums >= min(MOST_LOST_SUMS, task.spec.max_rounds):
            self.stage = "abandoned"
            task.end("failed", f"since no sum can be unmasked: {problem}", now)
            return
        text = f"the sum of round {self._round.number} is abandoned, and no update counts"
        task.warn("masked_sum_lost", f"{text}: {problem}")
        self._aggregate()

    def take_scores(self, scores: Evaluated, now: float) -> None:
        super().take_scores(scores, now)
        if self.stage == "abandoned":  # the devices would refuse to do this round again
            self._task.end("failed", f"since {OVERFLOW}", now)

    def cancel(self, now: float) -> None:
        if self._sum:
            self._sum.fail("the round is cancelled", now)
        super().cancel(now)


def _batch_s(device: Candidate) -> float:
    return device.transfer_s + device.training.batch_size * device.seconds_per_sample


def _with_device(choice: Choice, device: Candidate) -> Choice:
    """It gets the least work, weight and learning rate that any of the chosen has."""

    def extended(values: Mapping[str, T]) -> Mapping[str, T]:
        return {**values, device.id: min(values.values())} if values else values

    return replace(
        choice,
        reasons={**choice.reasons, device.id: "masking needs a larger cohort"},
        samples=extended(choice.samples),
        weights=extended(choice.weights),
        learning_rates=extended(choice.learning_rates),
    )


def _add_upload(first: Assignment, repeat: Assignment) -> None:
    first.ended_s = max(first.ended_s, repeat.ended_s)
    if first.report and first.report.upload and repeat.report and repeat.report.upload:
        one, two = first.report.upload, repeat.report.upload
        both = Transfer(one.size + two.size, one.seconds + two.seconds)
        first.report = replace(first.report, upload=both)
