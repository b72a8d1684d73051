"""The coordinator's side of the guards: which updates count, and which devices are set aside.

- An update is dropped if its report contradicts its order, or if the runtime finds it faulty.
- A device whose updates are dropped several times in a row is set aside.
- So is a device whose data the model cannot learn, at once, since that takes many rounds to show.
- After some rounds it may be chosen for a trial. It returns if that update passes, and otherwise
  waits twice as long.
"""

import heapq
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from fedflock_common.models.training import Training
from fedflock_server.aggregation.screening import UpdateSize, Verdict, Workload
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.fleet.measurements import samples_asked
from fedflock_server.rounds.sample_counts import GAP, SampleClaims, bounded_by_work, miscount
from fedflock_server.rounds.task import TaskRun
from fedflock_server.rounds.unlearnable import (
    LossEvidence,
    extended,
    fits_the_model,
    is_conclusive,
    label_variance,
)
from fedflock_server.selection.base import Candidate
from fedflock_server.state.commands import Aggregate, Cancel
from fedflock_server.state.screening import (
    ScreeningRecord,
    is_set_aside,
    load_record,
    set_aside,
    store_record,
)

FAILURES_BEFORE_SET_ASIDE = 3
FIRST_WAIT_ROUNDS = 5
LONGEST_WAIT_ROUNDS = 40
LEAST_PEERS = 7
"""A smaller cohort is also compared with the latest updates of other devices, to make this many."""
_RESIDUAL_DECAY = 0.7

_COUNT_ADVICE = "check the length of its dataset and the code that reports it"
_DATA_ADVICE = "check its labels, their order and its sensors"
_UPDATE_ADVICE = "check the units of its data and its code, or lower learning_rate"


class Guards:
    """Screens one round's devices and updates. What it remembers is in the task's progress."""

    def __init__(self, task: TaskRun) -> None:
        self._task, self._round = task, task.next_round
        spec, progress = task.spec, task.progress
        progress.guarded |= not progress.rounds
        asked = spec.guards and (progress.guarded or "guards" in spec.model_fields_set)
        asked &= spec.privacy.unit != "device"  # one update must not decide how others count
        self._enabled = asked or spec.aggregation.method.needs_guards
        stated = "guards" in spec.model_fields_set or spec.aggregation.method.needs_guards
        self._clips = stated or not task.fixed_work
        """With fixed work, sound updates give exactly FedAvg's model unless the user asks."""

    def candidates(
        self, members: Sequence[str], outsiders: Sequence[str], losses: dict[str, float], now: float
    ) -> tuple[list[Candidate], list[Candidate]]:
        """The members and the outsiders as the selector sees them, with those due for a trial."""
        task = self._task
        if not self._enabled:
            self._forget_everything()
        members = sorted({*members, *self._due_for_trial(now)})
        found = task.candidates([*members, *outsiders], losses)
        if self._enabled and self._claims.implausible:
            usual = min(self._claims.median, task.spec.max_samples)
            found = [c if self._believed(c.id) else replace(c, samples=usual) for c in found]
        return found[: len(members)], found[len(members) :]

    def set_aside(self) -> dict[str, str]:
        """The devices that are set aside, each with the reason."""
        return {id: record.reason for id, record in self._set_aside_records().items()}

    def screen(self, command: Aggregate, accepted: Sequence[Assignment]) -> Aggregate:
        """Reject updates whose reports show a fault, and bound the weights of the others."""
        task = self._task
        if not self._enabled or task.spec.is_masked:
            return command
        claimed = {part.device: part.weight for part in command.contributions}
        weights = (self._credited if task.fixed_work else self._bounded)(claimed, accepted)
        command = replace(command, clips=self._clips)
        total = sum(weights.values())
        for each in accepted:
            held, seen = self._held(each), each.metrics.samples_seen
            if task.fixed_work:  # its order set no count, and its loss is of an unknown kind
                continue
            if reason := miscount(each.order, held, task.spec.max_samples, seen):
                self._drop(each, reason, _COUNT_ADVICE)
            elif reason := self._unlearnable(each, weights[each.device] / total):
                self._drop(each, reason, _DATA_ADVICE, conclusive=True)
            else:
                self._check_claim(each, accepted)
            if each.outcome == "rejected":
                task.outbox.append(Cancel(each.device, each.order.id))
        kept = {each.device: each for each in accepted if each.outcome == "accepted"}
        parts = [
            replace(
                p,
                weight=weights[p.device],
                workload=self._workload(kept[p.device]),
                reputation=self._load(p.device).reputation,
            )
            for p in command.contributions
            if p.device in kept
        ]
        earlier, position = self._earlier_sizes(kept), task.progress.position
        return replace(
            command, contributions=parts, guarded=True, position=position, earlier_sizes=earlier
        )

    def take_verdicts(
        self, verdicts: Mapping[str, Verdict], accepted: Sequence[Assignment]
    ) -> None:
        """Reject the updates that the runtime has dropped, and clear the devices of the others."""
        if position := next((each.position for each in verdicts.values() if each.position), ""):
            self._task.progress.position = position
            self._task.state.mark("tasks", self._task.name, "position")
        for each in accepted:
            id, verdict = each.device, verdicts[each.device]
            record = replace(self._load(id), last_round=self._round)
            if math.isfinite(verdict.size.norm + verdict.size.growth):
                record.size = verdict.size
            record.influence = verdict.scale * verdict.weight
            record.reputation = verdict.reputation or record.reputation
            if not verdict.fault:
                if record.retry_round:
                    self._task.warnings.clear(self._task.name, "device_set_aside", id)
                    self._task.notify(f"{id} passes the checks again, and is no longer set aside")
                record.failures, record.reason, record.retry_round = 0, "", None
            self._store(id, record)
            if verdict.fault:
                self._drop(each, verdict.fault, _UPDATE_ADVICE)

    def _credited(
        self, weights: Mapping[str, float], accepted: Sequence[Assignment]
    ) -> dict[str, float]:
        """With fixed work a device states its size in its report, so the claims are read again."""
        vars(self).pop("_claims", None)
        for each in accepted:
            self._check_claim(each, accepted)
        return {id: w if self._believed(id) else self._claims.median for id, w in weights.items()}

    def _bounded(
        self, weights: Mapping[str, float], accepted: Sequence[Assignment]
    ) -> dict[str, float]:
        work = {each.device: self._samples_done(each) for each in accepted}
        outliers = [each for each in accepted if each.device in self._claims.outliers]
        # Only whole epochs bear a claim out. A budget of samples may itself follow from the claim.
        work |= {each.device: 0 for each in outliers if each.order.samples}
        return bounded_by_work(weights, work, {e.device: self._allowance(e) for e in outliers})

    def _allowance(self, assignment: Assignment) -> float:
        """A large shard may outweigh its work for as long as its data fits a good model."""
        task, id, claims = self._task, assignment.device, self._claims
        fits = not task.spec.app and fits_the_model(
            assignment.metrics.loss_before, task.progress.validation, task.spec.loss
        )
        return math.sqrt(claims.claims[id] / claims.median) if fits and self._believed(id) else 1.0

    def _unlearnable(self, assignment: Assignment, share: float) -> str:
        """Follow the device's loss, and return the reason if it shows that its data is faulty."""
        task, id, metrics = self._task, assignment.device, assignment.metrics
        shard, validation = task.state.devices[id].shards.get(task.name), task.progress.validation
        if task.spec.app or not (shard and validation):  # an app's loss is of an unknown kind
            return ""
        record, own_score = self._load(id), task.progress.device_scores.get(id)
        record.label_variance = label_variance(own_score) or record.label_variance
        # This loss is measured with the model's BatchNorm statistics, which may not fit the site.
        loss_before = None if record.size and record.size.own_statistics else metrics.loss_before
        evidence = LossEvidence(
            shard.labels,
            loss_before,
            self._workload(assignment),
            validation,
            task.spec.loss,
            record.label_variance,
        )
        if record.retry_round and record.plateau and is_conclusive(record.plateau):
            if max(evidence.excesses(on_trial=True)) >= 1:
                return record.reason
            record.plateau = None
        else:
            share *= record.influence
            record.plateau = extended(record.plateau, evidence, self._round, share)
        self._store(id, record)
        if not (record.plateau and is_conclusive(record.plateau)):
            return ""
        return evidence.describe(record.plateau)

    def _drop(
        self, assignment: Assignment, reason: str, advice: str, conclusive: bool = False
    ) -> None:
        task, id = self._task, assignment.device
        assignment.reject(reason)
        record = self._load(id)
        least = FAILURES_BEFORE_SET_ASIDE if conclusive else 1
        record.failures, record.reason = max(record.failures + 1, least), reason
        if (excess := record.failures - FAILURES_BEFORE_SET_ASIDE) < 0:
            text = f"the update of {id} in round {self._round} was dropped: {reason}; {advice}"
            task.warn("update_dropped", text, id)
        else:
            wait = min(FIRST_WAIT_ROUNDS * 2 ** min(excess, 10), LONGEST_WAIT_ROUNDS)
            record.retry_round = self._round + 1 + wait
            text = f"{id} is set aside: {reason}; {advice}. It is tried again"
            task.warnings.clear(task.name, "update_dropped", id)
            task.warn("device_set_aside", f"{text} from round {record.retry_round}", id)
        self._store(id, record)

    def _due_for_trial(self, now: float) -> list[str]:
        task, roster = self._task, self._task.roster
        return [
            id
            for id, record in self._set_aside_records().items()
            if (record.retry_round or 0) <= self._round
            and id in roster.connected
            and task.is_idle(id)
            and roster.can_work(id, task.name, now)
            and task.state.clusters[id] == task.progress.cluster
        ]

    def _set_aside_records(self) -> dict[str, ScreeningRecord]:
        return {id: self._load(id) for id in set_aside(self._task.state, self._task.name)}

    def _forget_everything(self) -> None:
        """The guards were switched off when the run resumed."""
        task = self._task
        for id in list(task.progress.screening):
            del task.progress.screening[id]
            task.state.mark("tasks", task.name, "screening")
            for kind in ("update_dropped", "device_set_aside", "sample_count"):
                task.warnings.clear(task.name, kind, id)

    @cached_property
    def _claims(self) -> SampleClaims:
        name, devices = self._task.name, self._task.state.devices
        claims = {id: d.shards[name].samples for id, d in devices.items() if name in d.shards}
        if self._task.fixed_work:  # a device claims one sample until its first fit
            claims = {id: claim for id, claim in claims.items() if claim > 1}
        return SampleClaims(claims, self._task.spec.max_samples)

    def _believed(self, id: str) -> bool:
        claims = self._claims  # a shard may double before it must be proven again
        return (
            id not in claims.implausible or claims.claims[id] <= 2 * self._load(id).proven_samples
        )

    def _check_claim(self, assignment: Assignment, accepted: Sequence[Assignment]) -> None:
        """Believe a very large shard once its device has trained on all of it, or else warn."""
        task, id, held = self._task, assignment.device, self._held(assignment)
        if not self._believed(id) and self._proves_its_shard(assignment, accepted):
            self._store(id, replace(self._load(id), proven_samples=held))
        if self._believed(id):
            task.warnings.clear(task.name, "sample_count", id)
            return
        text = (
            f"{id} claims {held} samples, where the median device has {self._claims.median}, "
            f"and is weighted as the median device; {_COUNT_ADVICE}, "
            "or set guards: false if the count is right"
        )
        task.warn("sample_count", text, id)

    def _proves_its_shard(self, assignment: Assignment, accepted: Sequence[Assignment]) -> bool:
        """It must have taken at least a tenth of the time that the next fastest device would."""
        metrics, name, claims = assignment.metrics, self._task.name, self._claims
        paces = [
            device.shards[name].seconds_per_sample[assignment.setting]
            for id, device in self._task.state.devices.items()
            if name in device.shards and id in claims.claims and id not in claims.outliers
        ]
        paces += [  # a cache on disk makes a device faster than its recorded pace
            each.metrics.compute_s / each.metrics.samples_seen
            for each in accepted
            if each.metrics.saved_s and each.metrics.samples_seen
            if each.device not in claims.outliers
        ]
        held = self._held(assignment)
        return metrics.samples_seen >= held and metrics.compute_s * GAP >= held * min(paces or [0])

    def _held(self, assignment: Assignment) -> int:
        """The device may have rejoined without data for the task since it delivered its update."""
        shard = self._task.state.devices[assignment.device].shards.get(self._task.name)
        return shard.samples if shard else assignment.metrics.samples_seen

    def _samples_done(self, assignment: Assignment) -> int:
        asked = samples_asked(assignment.order, self._held(assignment))
        return min(asked, assignment.metrics.samples_seen or asked)

    def _workload(self, assignment: Assignment) -> Workload:
        order, last = assignment.order, self._load(assignment.device).size
        samples = self._samples_done(assignment)
        if self._task.fixed_work and not self._believed(assignment.device):
            samples = self._claims.median
        steps = _effective_steps(order.training, samples)
        if order.private:  # the update is mostly noise, which is divided by the batch size
            steps /= order.training.batch_size
        if last and self._task.spec.codec in ("topk", "auto"):
            # With error feedback, an update also holds a part of the device's earlier work.
            steps = max(steps, _RESIDUAL_DECAY * last.workload.steps)
        return Workload(steps, order.training.optimizer, assignment.metrics.loss)

    def _earlier_sizes(self, cohort: Mapping[str, Assignment]) -> dict[str, UpdateSize]:
        task, saved = self._task, self._task.progress.screening
        if len(cohort) >= LEAST_PEERS:
            return {}
        others = (
            id for id in saved if id not in cohort and not is_set_aside(task.state, task.name, id)
        )
        latest = heapq.nlargest(
            LEAST_PEERS - len(cohort), others, key=lambda id: (saved[id].get("last_round", 0), id)
        )
        return {id: size for id in latest if (size := self._load(id).size)}

    def _load(self, id: str) -> ScreeningRecord:
        return load_record(self._task.state, self._task.name, id)

    def _store(self, id: str, record: ScreeningRecord) -> None:
        store_record(self._task.state, self._task.name, id, record)


def _effective_steps(training: Training, samples: int) -> float:
    """How far a constant gradient of length 1 would move the model."""
    steps = max(math.ceil(samples / training.batch_size), 1)
    beta = training.momentum if training.optimizer == "sgd" else 0.0
    with_momentum = (steps - beta * (1 - beta**steps) / (1 - beta)) / (1 - beta)
    return training.learning_rate * max(with_momentum, 1)
