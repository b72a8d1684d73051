"""Federated evaluation under `privacy`, in which the server sees no device's own score.

- With masking, the devices that are idle when the round ends sum their scores under masks.
- With `epsilon`, each adds noise and charges its ledger, so only a few rounds are scored.
- Any other round repeats the last score, and so does one whose sum fails.
"""

import math
from collections.abc import Iterable
from dataclasses import replace
from statistics import median, pstdev
from typing import Any

import numpy as np

from fedflock_common.config.seeds import derive_seed
from fedflock_common.errors import PeerError
from fedflock_common.models.metric_names import FRACTIONS, standard_name
from fedflock_common.models.score import Score
from fedflock_common.privacy import score_sums
from fedflock_common.privacy.policy import MIN_COHORT
from fedflock_common.privacy.score_sums import Sums
from fedflock_common.wire.v1 import masking_pb2 as pb
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.rounds import scoring_plan
from fedflock_server.rounds.evaluation import MAX_EVALUATORS, SHORTEST_WINDOW_S, expected_seconds
from fedflock_server.rounds.fixed_work import UNTIMED_LIMIT_S
from fedflock_server.rounds.masked_orders import mask_orders
from fedflock_server.rounds.masked_sum import MaskedSum, SumTerms
from fedflock_server.rounds.task import TIMEOUT_FACTOR, TaskRun

_MAX_UNMASKED_EVALUATORS = 500
"""Each further device makes the noise smaller against the score."""
_RECORD_S = 0.005
"""With `epsilon`, records are scored one at a time, which adds up to this much to each."""
_NOISE_DRAWS = 50
_MUCH_NOISE = 0.05


class PrivateEvaluation:
    """Has devices score a new model, and makes one score from the sum of their sums."""

    def __init__(self, task: TaskRun, now: float, **fields: Any) -> None:
        """`fields` are for `TaskRun.send`."""
        self._fields = fields
        self.notes: dict[str, float] = {}
        """For the round's record."""
        self._task, self._roster = task, task.roster
        self._least = MIN_COHORT if task.spec.is_masked else 1
        self._asked: list[Assignment] = []
        self._sum: MaskedSum | None = None
        self._sizes: dict[str, int] = {}
        self._now = self._closes_s = now

    @property
    def wake_s(self) -> float | None:
        if self._sum:
            return self._sum.wake_s
        limits = self._roster.silence_limits(each.device for each in self._waiting())
        times = [self._closes_s, *(at for _, at in limits)]
        return min((at for at in times if at > self._now), default=None)

    def advance(self, now: float) -> tuple[Score, Score | None] | None:
        """Returns the validation and test scores once the evaluation has ended."""
        task, last, self._now = self._task, self._task.progress.validation, now
        if not self._asked:
            is_due = scoring_plan.is_scored(task.spec, task.next_round)
            if last and not (is_due and len(self._roster.usable(task.name, now)) >= self._least):
                return self._repeated(last)
            self._ask(now)
        if not self._asked or (sums := self._collect(now)) is None:
            return None
        if (validation := self._score("validation", sums)).samples:
            test = self._score("test", sums)
            self.notes = {"score_noise": validation.noise} if validation.noise else {}
            return validation, test if test.samples else None
        problem = (self._sum and self._sum.problem) or "no device has a score to give"
        if last:
            task.warn("stale_score", f"round {task.next_round} repeats the last score: {problem}")
            return self._repeated(last)
        for each in self._asked:
            if each.outcome == "accepted":
                why = "too few samples to hold any back, or no privacy budget to score them"
                self._roster.backoffs.record_failure(each.device, task.name, why, now)
        self._asked, self._sum = [], None
        self._ask(now)
        return None

    def try_once(self, now: float) -> Score | None:
        """In place of `advance`: the validation score once it has ended, empty if it has failed."""
        self._now = now
        if not self._asked:
            self._ask(now)
        if not self._asked:
            return Score()
        return None if (sums := self._collect(now)) is None else self._score("validation", sums)

    def _repeated(self, last: Score) -> tuple[Score, None]:
        self.notes = {"score_repeated": 1}
        return last, None

    def _waiting(self) -> list[Assignment]:
        return [each for each in self._asked if not each.outcome]

    def _ask(self, now: float) -> None:
        task, spec = self._task, self._task.spec
        idle = [id for ids in task.idle_devices(now) for id in ids]
        idle.sort(key=lambda id: derive_seed(task.seed, id, "poll"))
        ids = sorted(idle[: MAX_EVALUATORS if spec.is_masked else _MAX_UNMASKED_EVALUATORS])
        if len(ids) < self._least:
            return
        usual_s, scoring = median(expected_seconds(task, ids).values()), None
        if spec.privacy.epsilon:
            last, deviation = task.progress.validation, task.health.label_deviation
            scoring = scoring_plan.noised_scoring(spec, last, deviation)
            usual_s += _RECORD_S * median(each.samples for each in task.candidates(ids, {}))
        shortest_s = UNTIMED_LIMIT_S if task.fixed_work else SHORTEST_WINDOW_S
        window_s = spec.report_window_s or max(shortest_s, TIMEOUT_FACTOR * usual_s)
        self._asked = [
            task.send(id, "evaluate", window_s, now, scoring=scoring, **self._fields) for id in ids
        ]
        self._closes_s = now + window_s
        if spec.is_masked:
            terms = SumTerms(
                encoding=pb.MaskedEncoding(),
                weights=dict.fromkeys(ids, 1.0),
                efforts=mask_orders(task, self._asked, keys_after_work=True),
                encoding_for=self._encoding,
            )
            self._sum = MaskedSum(task, self._asked, terms, now)

    def _encoding(self, offers: Iterable[pb.MaskingOffer]) -> pb.MaskedEncoding:
        """Only an app's code knows its metrics and classes, so the devices say which sums exist."""
        sizes: dict[str, int] = {}
        for offer in offers:
            own = {each.name: max(each.size, sizes.get(each.name, 0)) for each in offer.score_sizes}
            try:
                sizes = score_sums.checked_sizes((sizes | own).items())
            except PeerError:
                continue  # the device still adds to the sums that the others have
        self._sizes = sizes
        return pb.MaskedEncoding(
            counters=score_sums.counter_count(sizes),
            score_sizes=[pb.SumSize(name=name, size=size) for name, size in sizes.items()],
        )

    def _collect(self, now: float) -> Sums | None:
        if current := self._sum:
            current.advance(now)
            if current.step == "opened" and current.result:
                return score_sums.from_counters(current.result.counters, self._sizes)
            return {} if current.step == "failed" else None
        self._roster.give_up_on_silent([each.device for each in self._waiting()], now)
        answers = [each.metrics.noised_sums for each in self._asked]
        if self._waiting() and not (now >= self._closes_s and any(answers)):
            return None
        for each in self._waiting():
            self._roster.give_up(each, "surplus", now)
        return score_sums.add_sums(answers)

    def _score(self, name: str, sums: Sums) -> Score:
        sums = score_sums.sums_of(name, sums)
        score = self._read(sums)
        if not (score.samples and (variances := score_sums.sums_of("variance", sums))):
            return score
        noise, metric = self._noise(sums, variances), self._task.spec.goal.metric
        if name == "validation" and noise > _MUCH_NOISE and standard_name(metric) in FRACTIONS:
            self._task.warn(
                "noisy_score",
                f"privacy noise has a standard deviation of about {noise:.2f} in the {metric} of "
                f"{score.samples:,} validation samples, and a target must be passed by as much. "
                "Give the server validation data, or raise epsilon",
            )
        return replace(score, noise=noise)

    def _read(self, sums: Sums) -> Score:
        spec, sums = self._task.spec, _plausible(sums)
        if "single_label" in sums and "seen" not in sums:  # noised counts leave out what follows
            hits, misses = (sums.get(name, ()) for name in ("true_positives", "false_negatives"))
            sums["seen"] = tuple(max(a, 0) + max(b, 0) for a, b in zip(hits, misses, strict=False))
            sums["correct"] = hits
            sums.pop("unclassed_correct", None)
        if spec.regression and "label_sum" not in sums:  # the labels are standardised
            sums |= {"label_sum": (0.0,), "label_square_sum": sums.get("samples", ())}
        if spec.regression:
            sums.setdefault("squared_error_sum", (0.0,))
        classes = len(self._task.health.classes) if spec.score_kind == "single_label" else 0
        return score_sums.summed_score(sums, classes)

    def _noise(self, sums: Sums, variances: Sums) -> float:
        """The standard deviation of the metric, if as much noise is added again and again."""
        task, values = self._task, []
        # Around a sum that is far past perfect, every draw would be cut back to the same score.
        rng, sums = task.rng("score noise"), _plausible(sums)
        for _ in range(_NOISE_DRAWS):
            drawn = dict(sums)
            for name in sorted(variances.keys() & sums.keys()):
                noise = rng.normal(0, np.sqrt(abs(sum(variances[name]))), len(sums[name]))
                noise[1:] *= not name.startswith("named/")  # its number of rows is exact
                drawn[name] = tuple((sums[name] + noise).tolist())
            values.append(task.spec.goal.value(task.health.finished(self._read(drawn))[0]))
        return pstdev([each for each in values if each is not None] or [0.0])


def _plausible(sums: Sums) -> dict[str, tuple[float, ...]]:
    """A copy whose noised sums are short of perfect by at least half a deviation."""
    return dict(sums) | {
        name: _short_of_perfect(name, sums, math.sqrt(abs(sum(variance))) / 2)
        for name, variance in score_sums.sums_of("variance", sums).items()
    }


def _short_of_perfect(name: str, sums: Sums, margin: float) -> tuple[float, ...]:
    """Noise alone must not report that every answer is right, or that there is no error."""
    values = sums.get(name, ())
    if values and name == "unclassed_correct":
        return (min(values[0], sum(sums.get("samples", ())) - margin),)
    is_mean = name in ("loss_sum", "squared_error_sum") or name.startswith("named/")
    return (max(values[0], margin), *values[1:]) if values and is_mean else values
