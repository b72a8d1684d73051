"""FedMIX (Luo et al., arXiv 2609.33544): `Intra`, plus the recruits of Algorithm 3."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import Field, model_validator

from fedflock_server.selection.base import Candidate, Choice, Participation, Round
from fedflock_server.selection.estimates import EstimatesMemory
from fedflock_server.selection.intra import Intra, UtilityInputs, ucb_bonus


def congested(durations_s: Sequence[float]) -> bool:
    """Whether the last round took over 1.25 times the median of the three to five before it."""
    before = durations_s[-6:-1]
    return len(before) >= 3 and durations_s[-1] > 1.25 * statistics.median(before)


@dataclass(frozen=True)
class BorrowingPlan:
    """Which devices borrowed from other clusters FedMIX keeps, and how many more it may borrow."""

    retained: list[Candidate]
    openings: int
    eligible: list[Candidate]
    notes: dict[str, float]


class FedMixMemory(EstimatesMemory):
    """FedMIX's saved state: device estimates, each cluster's average loss, and current recruits."""

    cluster_losses: dict[int, float] = Field(default_factory=dict)
    recruitments: dict[int, int] = Field(default_factory=dict)
    """How often each cluster has been recruited from (N^probe)."""
    rounds_left: dict[str, int] = Field(default_factory=dict)
    """The remaining lifetime of each of the last round's recruits (Xi). At 0 it skips a round."""


class FedMix(Intra):
    """FedMIX: selects the cluster's members of highest utility, and a few from other clusters."""

    min_budget: int = Field(0, ge=0, le=1000)
    """The lower limit on the budget, which is the number of recruits allowed (B_min, Eq. 47)."""
    base_budget: int = Field(1, ge=0, le=1000)
    """The budget without stagnation, uncertainty or congestion (B_0)."""
    max_budget: int = Field(3, ge=0, le=1000)
    """The upper limit on the number of recruits in a round (B_max)."""
    lifetime: int = Field(3, ge=1, le=1000)
    """The maximum number of consecutive rounds in which a recruit trains (H, Eq. 50)."""
    progress_window: int = Field(5, ge=1, le=1000)
    """The number of rounds over which the gain in accuracy is measured (H_p, Eq. 45)."""
    stagnation_threshold: float = Field(0.005, ge=0, le=1)
    """A smaller gain in accuracy over that window is stagnation (delta)."""
    loss_threshold: float = Field(0.0, ge=0, le=10)
    """Recruit only from clusters whose loss is kappa deviations above the mean. 0 allows all."""
    memory: FedMixMemory = Field(default_factory=FedMixMemory)

    @model_validator(mode="after")
    def _budgets_in_order(self) -> "FedMix":
        if self.min_budget > self.max_budget:
            raise ValueError(f"min_budget {self.min_budget} exceeds max_budget {self.max_budget}")
        return self

    def choose(self, round: Round) -> Choice:
        collapsed = self._update_estimates(round)
        plan = self._plan_recruitment(round, collapsed)
        rounds_left = {c.id: self.memory.rounds_left[c.id] - 1 for c in plan.retained}
        recruits = {
            c.id: f"recruit from cluster {c.cluster}, "
            f"round {self.lifetime - rounds_left[c.id]} of {self.lifetime}"
            for c in plan.retained
        }
        for c, reason in self._rank_clusters(round, plan.eligible)[: plan.openings]:
            recruits[c.id] = f"recruit from cluster {c.cluster}, {reason}"
            rounds_left[c.id] = self.lifetime - 1
            self.memory.recruitments[c.cluster] = self.memory.recruitments.get(c.cluster, 0) + 1
        self.memory.rounds_left = rounds_left
        members = self._choose_members(round, round.cohort_size - len(recruits), collapsed)
        counts = {"recruits": len(recruits), "collapsed": len(collapsed)}
        return Choice(members | recruits, notes=plan.notes | counts)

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

    def _probe_targets(self, round: Round, collapsed: set[str]) -> list[Candidate]:
        plan = self._plan_recruitment(round, collapsed)
        outsiders = self._representatives(plan.eligible) if plan.openings else []
        return super()._probe_targets(round, collapsed) + outsiders

    def _budget(self, round: Round) -> tuple[int, dict[str, float]]:
        """Return the number of recruits allowed (Eq. 47), and the signals behind it for the log."""
        accuracies, window = round.accuracies, self.progress_window
        gain = accuracies[-1] - accuracies[-1 - window] if len(accuracies) > window else None
        stagnation = gain is not None and gain < self.stagnation_threshold
        clusters = {c.cluster for c in round.outsiders}
        bonuses = [ucb_bonus(round.number, self.memory.recruitments.get(k, 0)) for k in clusters]
        uncertainty = bool(bonuses) and statistics.fmean(bonuses) > 1
        congestion = congested(round.durations_s)
        wanted = self.base_budget + int(stagnation) + int(uncertainty) - int(congestion)
        budget = min(max(wanted, self.min_budget), self.max_budget)
        signals = {"stagnation": stagnation, "uncertainty": uncertainty, "congestion": congestion}
        notes = {"budget": budget, **{name: float(on) for name, on in signals.items()}}
        if target := round.target_accuracy:  # Eqs. 44 and 46 are only logged.
            notes["demand"] = max(0, target - accuracies[-1]) / target if stagnation else 0.0
        return budget, notes

    def _plan_recruitment(self, round: Round, collapsed: set[str]) -> BorrowingPlan:
        budget, notes = self._budget(round)
        # Members leave room for the largest budget, or a big cluster would fill the cohort.
        members = self._quota(round, round.cohort_size - self.max_budget)
        limit = min(budget, round.cohort_size - members)
        left = self.memory.rounds_left
        available = [c for c in round.outsiders if c.id not in collapsed and left.get(c.id) != 0]
        # When the budget shrinks, the recruits with the fewest rounds left are dropped first.
        retained = sorted((c for c in available if c.id in left), key=lambda c: -left[c.id])[:limit]
        taken = {c.cluster for c in retained}
        eligible = [c for c in available if c.cluster not in taken]
        return BorrowingPlan(retained, limit - len(retained), eligible, notes)

    def _representatives(self, eligible: Sequence[Candidate]) -> list[Candidate]:
        """Return each cluster's device with most samples, the fastest on a tie (Alg. 3, line 4)."""
        by_cluster: dict[int, Candidate] = {}
        estimates = self.memory.devices
        for c in sorted(eligible, key=lambda c: (-c.samples, estimates[c.id].latency_s)):
            by_cluster.setdefault(c.cluster, c)
        return list(by_cluster.values())

    def _rank_clusters(
        self, round: Round, eligible: Sequence[Candidate]
    ) -> list[tuple[Candidate, str]]:
        """Rank the clusters that answered the probe by utility (Alg. 3, lines 3 to 13 and 16)."""
        if self.probe == "fresh":
            eligible = [c for c in eligible if c.probe_loss is not None]
        pool = []
        for c in self._representatives(eligible):
            if c.probe_loss is not None:
                self._observe_cluster(c.cluster, c.probe_loss)
            loss = self.memory.cluster_losses.get(c.cluster)
            times = self.memory.recruitments.get(c.cluster, 0)
            pool.append(UtilityInputs(c, loss, self.memory.devices[c.id].latency_s, times))
        ranked = self._rank(pool, round.number)
        losses = {e.device.id: e.loss for e in pool if e.loss is not None}
        if self.loss_threshold == 0 or len(losses) < 2:
            return ranked
        known = list(losses.values())
        floor = statistics.mean(known) + self.loss_threshold * statistics.pstdev(known)
        return [(c, reason) for c, reason in ranked if losses.get(c.id, floor) >= floor]

    def _observe_cluster(self, cluster: int, loss: float) -> None:
        losses = self.memory.cluster_losses
        losses[cluster] = self._ema(losses.get(cluster), loss)
