"""The server's side of one masked sum, with the time that each step may take.

offers -> shares -> uploads -> revealing -> opening -> opened; or failed, from any of them.

- Keys and shares are exchanged while the devices download and train, so they seldom cost time.
- A device that is silent in those two steps is left out. Uploads have the usual deadlines.
- Revealing ends with the first `threshold` answers.
- A device that reconnects sends its last reply again, and is sent the request that it has missed.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from fedflock_common.errors import PeerError
from fedflock_common.io.text import printable
from fedflock_common.privacy.masking import rules
from fedflock_common.privacy.masking.server import ServerProtocol, check_keys
from fedflock_common.privacy.masking.transcript import round_label
from fedflock_common.privacy.policy import MIN_COHORT
from fedflock_common.privacy.signing import format_public_key
from fedflock_common.wire.v1 import masking_pb2 as pb
from fedflock_server.fleet.assignment import Assignment
from fedflock_server.fleet.fixed_work import NO_EXAMPLES
from fedflock_server.rounds.cohort import MOST_DEADLINES, SHORTEST_DEADLINE_S, Cohort
from fedflock_server.rounds.task import TIMEOUT_FACTOR, TaskRun
from fedflock_server.state.commands import Ask, Cancel, OpenSum
from fedflock_server.state.events import MaskingReplied, SumOpened
from fedflock_server.state.records import Outcome

Step = Literal["offers", "shares", "uploads", "revealing", "opening", "opened", "failed"]

_LONGEST_STEP_S = 30.0
_STEP_S_A_DEVICE = 0.05
"""Messages and a device's computing grow with the cohort."""
_REVEALING_S = 60.0
"""Long enough for a lost link to come back, since a sum that fails now costs its round."""
_ANSWERS: dict[str | None, tuple[str, ...]] = {
    "cohort": ("shares",),
    "shares": (),
    "survivors": ("confirmation", "revealed"),
    "confirmations": ("revealed",),
}


@dataclass(frozen=True, kw_only=True)
class SumTerms:
    """What the caller decides about a sum."""

    encoding: pb.MaskedEncoding
    weights: Mapping[str, float] | None
    """By device. If None, each is weighted by the examples that its work counts."""
    efforts: Mapping[str, float]
    quorum: float = 0.0
    """The share of the devices that must be in the sum, if that is more than the threshold."""
    enough: int | None = None
    absent_until_s: float = math.inf
    """These two are as in `Cohort`."""
    needs_all: bool = False
    encoding_for: Callable[[Iterable[pb.MaskingOffer]], pb.MaskedEncoding] | None = None
    """If set, it replaces `encoding`, once the cohort's offers are known."""


class MaskedSum:
    """Takes masked orders that have just been sent through to the sum of their uploads."""

    def __init__(
        self, task: TaskRun, assignments: Sequence[Assignment], terms: SumTerms, now: float
    ) -> None:
        self.step: Step = "offers"
        self.problem = ""
        """Why it has failed."""
        self.result: SumOpened | None = None
        self.has_revealed = False
        """Devices have been asked for their shares, so they will not do this round again."""
        self.assignments, self.sent_tensors = assignments, any(terms.encoding.peaks)
        self.weights: dict[str, float] = {}
        self._task, self._roster, self._terms = task, task.roster, terms
        self._by_order = {each.order.id: each for each in assignments}
        self._label = round_label(assignments[0].order)
        self._offers: dict[str, pb.MaskingOffer] = {}
        self._members: list[Assignment] = []
        self._index: dict[str, int] = {}
        self._asked: dict[str, pb.MaskingRequest] = {}
        self._protocol = ServerProtocol(self._label, pb.MaskedCohort())
        self._cohort = Cohort([], task.roster, 1, None)
        self._unable: set[int] = set()
        """Survivors that will not help to unmask the sum."""
        self._proof: pb.MaskingRequest | None = None
        self._step_s = now
        task.masking.listener = self.receive

    @property
    def survivors(self) -> list[Assignment]:
        return [self._members[index] for index in self._protocol.survivors]

    @property
    def wake_s(self) -> float | None:
        if self.step in ("offers", "shares"):
            can_spare = self._can_spare(awaited := self._awaited())
            return min((self._limit_s(each, can_spare) for each in awaited), default=None)
        if self.step == "revealing":
            return self._revealing_ends_s
        return self._cohort.wake_s if self.step == "uploads" else None

    def receive(self, event: MaskingReplied | SumOpened, now: float) -> None:
        if isinstance(event, SumOpened):
            self.result, self.step = event, "opened"
            if event.problem:
                self.fail(event.problem, now)
            return
        each = self._by_order.get(event.reply.order)
        is_open = self.step not in ("opening", "opened", "failed")
        if is_open and each and each.device == event.device and each.outcome in (None, "accepted"):
            try:
                self._take(each, event.reply, now)
            except PeerError as error:
                self._exclude(each, str(error), now)

    def advance(self, now: float, may_open: bool = True) -> None:
        """Until `may_open`, the uploads stay masked."""
        if self.step == "offers" and self._all_answered(now):
            self._name_cohort(now)
        if self.step == "shares" and self._all_answered(now):
            self._pass_on_shares(now)
        if self.step == "uploads":
            self._cohort.give_up_overdue(now)
            if self._cohort.closed and may_open:
                self._name_survivors(now)
        if self.step == "revealing":
            self._collect_revealed(now)

    def fail(self, problem: str, now: float) -> None:
        """Stop the devices that are still at work, and discard the uploads."""
        self.step, self.problem = "failed", problem
        for each in self.assignments:
            if not each.outcome:
                self._roster.stopping[each.device] = None
                self._roster.give_up(each, "surplus", now)
            elif each.outcome == "accepted":
                self.discard(each, problem, "surplus")

    def discard(self, each: Assignment, reason: str, outcome: Outcome = "rejected") -> None:
        """Leave out an upload that had been accepted."""
        each.reject(reason)
        each.outcome = outcome
        self._task.outbox.append(Cancel(each.device, each.order.id))

    def _take(self, each: Assignment, reply: pb.MaskingReply, now: float) -> None:
        id, kind = each.device, reply.WhichOneof("kind")
        if kind == "refusal":
            raise PeerError(printable(reply.refusal, 300))
        if self.step == "offers":
            if kind == "offer":
                self._take_offer(each, reply.offer, now)
            return
        if kind == "offer" and reply.offer.keys != self._offers[id].keys:
            if not each.outcome:  # it has restarted, and lost its secrets
                self._roster.give_up(each, "lost", now)
                each.unresponsive = False
            return
        self._protocol.take(self._index[id], reply)
        request = self._asked[id]
        if kind not in _ANSWERS[request.WhichOneof("kind")]:
            self._ask(each, request)
        elif kind == "confirmation" and self._proof:
            self._ask(each, self._proof)

    def _take_offer(self, each: Assignment, offer: pb.MaskingOffer, now: float) -> None:
        check_keys(self._label, offer.keys)
        offer.DiscardUnknownFields()
        self._task.masking.min_cohorts[each.device] = offer.min_cohort
        if self._terms.weights is None and not offer.examples:
            self._roster.give_up(each, "declined", now)
            if len(self._live()) < MIN_COHORT:  # or such rounds would repeat for ever
                self._roster.backoffs.record_failure(each.device, self._task.name, NO_EXAMPLES, now)
            return
        self._offers[each.device] = offer

    def _exclude(self, each: Assignment, reason: str, now: float) -> None:
        if not each.outcome:
            self._roster.give_up(each, "failed", now)
            self._roster.backoffs.record_failure(each.device, self._task.name, reason, now)
        elif (index := self._index[each.device]) not in self._unable:
            self._unable.add(index)
            self._task.notify(f"{each.device} does not help to unmask the sum: {reason}", True)

    def _live(self) -> list[Assignment]:
        return [each for each in self.assignments if not each.outcome]

    def _awaited(self) -> list[Assignment]:
        if self.step == "offers":
            return [each for each in self._live() if each.device not in self._offers]
        shares = self._protocol.shares
        return [each for each in self._live() if self._index[each.device] not in shares]

    def _can_spare(self, awaited: Collection[Assignment]) -> bool:
        return len(self._live()) - len(awaited) >= self._needed()

    def _needed(self) -> int:
        if self._terms.needs_all:
            return len(self.assignments)
        willing = sum(each.outcome != "declined" for each in self.assignments)
        quorum = math.ceil(self._terms.quorum * min(self._terms.enough or willing, willing) - 1e-9)
        return max(quorum, self._protocol.cohort.threshold, MIN_COHORT)

    def _limit_s(self, each: Assignment, can_spare: bool) -> float:
        """A device that the sum cannot do without gets longer."""
        heard_s, masking = self._roster.heard_s[each.device], each.order.masking
        if masking and masking.keys_after_work and self.step == "offers":
            if can_spare:
                return min(each.sent_s + each.allowed_s, heard_s + each.silence_s)
            silent_s = heard_s + min(each.allowed_s, each.silence_s)
            return min(silent_s, each.sent_s + MOST_DEADLINES * each.allowed_s)
        if can_spare and each.device not in self._roster.connected:
            return self._step_s
        step_s = min(each.allowed_s / TIMEOUT_FACTOR, _LONGEST_STEP_S)
        step_s += _STEP_S_A_DEVICE * len(self.assignments)
        longer_s = max(TIMEOUT_FACTOR * step_s, SHORTEST_DEADLINE_S)
        return self._step_s + (step_s if can_spare else longer_s)

    def _all_answered(self, now: float) -> bool:
        can_spare = self._can_spare(awaited := self._awaited())
        for each in awaited:
            if self._limit_s(each, can_spare) <= now:
                is_heard = now - self._roster.heard_s[each.device] < SHORTEST_DEADLINE_S / 2
                is_alive = is_heard and each.device in self._roster.connected
                self._roster.give_up(each, "late" if is_alive else "lost", now)
        return all(each.outcome for each in awaited)

    def _has_enough(self, count: int, deed: str, now: float) -> bool:
        if count < (needed := self._needed()):
            problem = f"only {count} of {len(self.assignments)} devices {deed}"
            is_late = any(each.outcome == "late" for each in self.assignments)
            hint = "; raise deadline_s" if is_late and self._task.spec.deadline_s else ""
            self.fail(f"{problem}, and {needed} are needed{hint}", now)
        return self.step != "failed"

    def _name_cohort(self, now: float) -> None:
        terms, offers = self._terms, self._offers
        self._leave_out_unfit(now)
        members = self._live()
        if not self._has_enough(len(members), "are ready to mask", now):
            return
        ids, most = [each.device for each in members], self._task.spec.max_samples
        weights = terms.weights or {id: min(offers[id].examples, most) for id in ids}
        self.weights = dict(zip(ids, rules.evened([weights[id] for id in ids]), strict=True))
        if not rules.are_efforts_even([terms.efforts[id] for id in ids]):
            self.fail("one of the remaining devices would drown out the others", now)
            return
        threshold = rules.least_threshold(len(ids), max(offers[id].min_cohort for id in ids))
        encoding = terms.encoding_for(map(offers.__getitem__, ids)) if terms.encoding_for else None
        cohort = pb.MaskedCohort(
            threshold=len(ids) if terms.needs_all else threshold,
            encoding=encoding or terms.encoding,
        )
        for id in ids:
            keys = offers[id].keys
            cohort.members.add(keys=keys, weight=self.weights[id], effort=terms.efforts[id])
        self._members, self._index = members, {id: index for index, id in enumerate(ids)}
        self._protocol = ServerProtocol(self._label, cohort)
        self.step, self._step_s, request = "shares", now, pb.MaskingRequest(cohort=cohort)
        for each in members:
            self._ask(each, request)

    def _leave_out_unfit(self, now: float) -> None:
        """Those that the others would refuse, and those that would refuse the others."""
        offered, seen = self._live(), set[bytes]()
        is_checked = any(self._offers[each.device].checks_roster for each in offered)
        roster = self._task.masking.roster if is_checked else None
        for each in offered:
            keys = self._offers[each.device].keys
            own = {keys.identity, keys.channel, keys.mask}
            if len(own - seen) < 3:
                text = "another device has its masking key; delete masking-key.pem from its --state"
                self._exclude(each, text, now)
            elif roster is not None and keys.identity not in roster:
                text = f"its key {format_public_key(keys.identity)} is not on the roster"
                self._exclude(each, f"{text}; if the device is yours, sign a new one", now)
            seen |= own
        size = len(self._live())
        for each in sorted(self._live(), key=lambda each: -self._offers[each.device].min_cohort):
            if (least := self._offers[each.device].min_cohort) > max(size, MIN_COHORT):
                text = f"its owner requires a cohort of {least}, and this one has {size}"
                self._exclude(each, f"{text}; raise devices_per_round, or add devices", now)
                size -= 1

    def _pass_on_shares(self, now: float) -> None:
        live = self._live()
        if not self._has_enough(len(live), "sent their shares", now):
            return
        requests = self._protocol.pass_on_shares([self._index[each.device] for each in live])
        for each in live:
            self._ask(each, requests[self._index[each.device]])
            if not self._task.spec.deadline_s:  # no device could upload until now
                each.allowed_s += now - each.sent_s
        terms, needed = self._terms, self._needed()
        enough = min(max(terms.enough or len(live), needed), len(live))
        self._cohort = Cohort(live, self._roster, needed / enough, enough, terms.absent_until_s)
        self.step = "uploads"

    def _name_survivors(self, now: float) -> None:
        accepted = {self._index[each.device]: each for each in self._cohort.accepted()}
        receipts = {i: each.report.receipt for i, each in accepted.items() if each.report}
        signatures = self._protocol.valid_receipts(receipts)
        for index in sorted(accepted.keys() - signatures.keys()):
            reason = "it has trained another model than its peers, or masked against other peers"
            self.discard(accepted[index], reason)
            self._roster.backoffs.record_failure(
                accepted[index].device, self._task.name, reason, now
            )
        if not self._has_enough(len(signatures), "uploaded", now):
            return
        if objection := self._protocol.objection(signatures):
            self.fail(objection, now)
            return
        request = self._protocol.name_survivors(signatures)
        self.step, self._step_s = "revealing", now
        self.has_revealed = not request.survivors.dropped
        for each in self.survivors:
            self._ask(each, request)

    @property
    def _revealing_ends_s(self) -> float:
        return self._step_s + _REVEALING_S + 2 * _STEP_S_A_DEVICE * len(self._members)

    def _collect_revealed(self, now: float) -> None:
        protocol, threshold = self._protocol, self._protocol.cohort.threshold
        if not self._proof and len(protocol.confirmations) >= threshold:
            self._proof, self.has_revealed = protocol.pass_on_confirmations(), True
            for index in protocol.confirmations:
                self._ask(self._members[index], self._proof)
        able = {*protocol.survivors} - self._unable | protocol.revealed.keys()
        if len(protocol.revealed) >= threshold:
            self.step, orders = "opening", [each.order for each in self.survivors]
            version = self._members[0].command.version
            self._task.outbox.append(OpenSum(orders, version, protocol.opening()))
        elif len(able) < threshold or now >= self._revealing_ends_s:
            self.fail(f"fewer than {threshold} devices stayed to unmask the sum", now)

    def _ask(self, each: Assignment, request: pb.MaskingRequest) -> None:
        self._asked[each.device] = request
        self._task.outbox.append(Ask(each.device, each.order.id, request))
