"""FedMIX (Luo et al., arXiv 2609.33544): `Intra`, plus the recruits of Algorithm 3."""

import statistics
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pydantic import Field, model_validator

from fedflock_server.selection.base import Candidate, Choice, Participation, Round
from fedflock_server.selection.estimates import Estimates
from fedflock_server.selection.intra import Evidence, Intra, bonus


def congested(durations_s: Sequence[float]) -> bool:
    """Whether the last round took over 1.25 times the median of the three to five before it."""
    before = durations_s[-6:-1]
    return len(before) >= 3 and durations_s[-1] > 1.25 * statistics.median(before)


@dataclass(frozen=True)
class Vacancies:
    """What a round has to offer to outsiders."""

    carried: list[Candidate]
    """Recruits that stay on."""
    seats: int
    """For new recruits."""
    applicants: list[Candidate]
    """The outsiders that could take one."""
    notes: dict[str, float]


class FedMixMemory(Estimates):
    cluster_losses: dict[int, float] = Field(default_factory=dict)
    recruitments: dict[int, int] = Field(default_factory=dict)
    """How often each cluster has been recruited from (N^probe)."""
    rounds_left: dict[str, int] = Field(default_factory=dict)
    """For each recruit of the last round (Xi). At 0 it must rest."""


class FedMix(Intra):
    """Takes the cluster's most useful members, and borrows a few devices from other clusters."""

    min_budget: int = Field(0, ge=0, le=1000)
    """The least that the budget of recruits can fall to (B_min, Eq. 47)."""
    base_budget: int = Field(1, ge=0, le=1000)
    """The budget without stagnation, uncertainty or congestion (B_0)."""
    max_budget: int = Field(3, ge=0, le=1000)
    """The most recruits in a round (B_max)."""
    lifetime: int = Field(3, ge=1, le=1000)
    """The most rounds in a row that a recruit serves (H, Eq. 50)."""
    progress_window: int = Field(5, ge=1, le=1000)
    """The rounds over which progress is judged (H_p, Eq. 45)."""
    stagnation_threshold: float = Field(0.005, ge=0, le=1)
    """A smaller gain in accuracy over that window is stagnation (delta)."""
    loss_threshold: float = Field(0.0, ge=0, le=10)
    """Recruit only where the loss is this many deviations above the mean (kappa). 0: anywhere."""
    memory: FedMixMemory = Field(default_factory=FedMixMemory)

    @model_validator(mode="after")
    def _budgets_in_order(self) -> "FedMix":
        if self.min_budget > self.max_budget:
            raise ValueError(f"min_budget {self.min_budget} exceeds max_budget {self.max_budget}")
        return self

    def choose(self, round: Round) -> Choice:
        collapsed = self._refresh(round)
        vacancies = self._vacancies(round, collapsed)
        left = {c.id: self.memory.rounds_left[c.id] - 1 for c in vacancies.carried}
        recruits = {
            c.id: f"recruit from cluster {c.cluster}, "
            f"round {self.lifetime - left[c.id]} of {self.lifetime}"
            for c in vacancies.carried
        }
        for c, reason in self._rank_clusters(round, vacancies.applicants)[: vacancies.seats]:
            recruits[c.id] = f"recruit from cluster {c.cluster}, {reason}"
            left[c.id] = self.lifetime - 1
            self.memory.recruitments[c.cluster] = self.memory.recruitments.get(c.cluster, 0) + 1
        self.memory.rounds_left = left
        members = self._members(round, round.seats - len(recruits), collapsed)
        counts = {"recruits": len(recruits), "collapsed": len(collapsed)}
        return Choice(members | recruits, notes=vacancies.notes | counts)

    def learn(self, round: Round, results: Sequence[Participation]) -> None:
        super().learn(round, results)
        clusters = {c.id: c.cluster for c in round.outsiders}
        for result in results:
            if result.id not in clusters:
                continue
            if not result.counted:
                self.memory.rounds_left[result.id] = 0
            if self.probe == "reported" and result.loss_before is not None:
                self._observe_cluster(clusters[result.id], result.loss_before)

    def _askable(self, round: Round, collapsed: Collection[str]) -> list[Candidate]:
        vacancies = self._vacancies(round, collapsed)
        outsiders = self._representatives(vacancies.applicants) if vacancies.seats else []
        return super()._askable(round, collapsed) + outsiders

    def _budget(self, round: Round) -> tuple[int, dict[str, float]]:
        """Eq. 47, and the signals behind it."""
        accuracies, window = round.accuracies, self.progress_window
        stagnation = (
            len(accuracies) > window
            and accuracies[-1] - accuracies[-1 - window] < self.stagnation_threshold
        )
        bonuses = [
            bonus(round.number, self.memory.recruitments.get(cluster, 0))
            for cluster in {c.cluster for c in round.outsiders}
        ]
        uncertainty = bool(bonuses) and statistics.fmean(bonuses) > 1
        congestion = congested(round.durations_s)
        wanted = self.base_budget + int(stagnation) + int(uncertainty) - int(congestion)
        budget = min(max(wanted, self.min_budget), self.max_budget)
        notes = {
            "budget": budget,
            "stagnation": float(stagnation),
            "uncertainty": float(uncertainty),
            "congestion": float(congestion),
        }
        if target := round.target_accuracy:  # Eqs. 44 and 46, on which nothing depends.
            notes["demand"] = max(0, target - accuracies[-1]) / target if stagnation else 0.0
        return budget, notes

    def _vacancies(self, round: Round, collapsed: Collection[str]) -> Vacancies:
        budget, notes = self._budget(round)
        # Members leave room for the largest budget, or a big cluster would take every seat.
        room = min(budget, round.seats - self._quota(round, round.seats - self.max_budget))
        left = self.memory.rounds_left
        fit = [c for c in round.outsiders if c.id not in collapsed and left.get(c.id) != 0]
        # When the budget shrinks, those nearest their end go first.
        carried = sorted((c for c in fit if c.id in left), key=lambda c: -left[c.id])[:room]
        taken = {c.cluster for c in carried}
        applicants = [c for c in fit if c.cluster not in taken]
        return Vacancies(carried, room - len(carried), applicants, notes)

    def _representatives(self, applicants: Sequence[Candidate]) -> list[Candidate]:
        """Of each cluster, the device with the most samples, and of those the fastest (line 4)."""
        by_cluster: dict[int, Candidate] = {}
        estimates = self.memory.devices
        for c in sorted(applicants, key=lambda c: (-c.samples, estimates[c.id].latency_s)):
            by_cluster.setdefault(c.cluster, c)
        return list(by_cluster.values())

    def _rank_clusters(
        self, round: Round, applicants: Sequence[Candidate]
    ) -> list[tuple[Candidate, str]]:
        """Lines 3 to 13 and 16. A cluster whose representative did not answer sits out."""
        if self.probe == "fresh":
            applicants = [c for c in applicants if c.probe_loss is not None]
        pool = []
        for c in self._representatives(applicants):
            if c.probe_loss is not None:
                self._observe_cluster(c.cluster, c.probe_loss)
            loss = self.memory.cluster_losses.get(c.cluster)
            times = self.memory.recruitments.get(c.cluster, 0)
            pool.append(Evidence(c, loss, self.memory.devices[c.id].latency_s, times))
        ranked = self._rank(pool, round.number)
        losses = {e.device.id: e.loss for e in pool if e.loss is not None}
        if self.loss_threshold == 0 or len(losses) < 2:
            return ranked
        known = list(losses.values())
        floor = statistics.mean(known) + self.loss_threshold * statistics.pstdev(known)
        return [(c, reason) for c, reason in ranked if losses.get(c.id, floor) >= floor]

    def _observe_cluster(self, cluster: int, loss: float) -> None:
        losses = self.memory.cluster_losses
        losses[cluster] = self._average(losses.get(cluster), loss)
