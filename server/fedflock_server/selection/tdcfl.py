"""An approximation of TDCFL (Ren et al., 2025), based on the A-CoDa paper's summary of it."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedflock_common.config.seeds import derive_rng
from fedflock_server.selection import base
from fedflock_server.selection.clustering import agglomerate, normalise, stack_histograms
from fedflock_server.selection.ranking import Floats, sample

SKETCH_SIZE = 64
# Grouping stores several distances for every pair, so devices beyond this number stay ungrouped.
MAX_GROUPED = 2000


def sketch(delta: NDArray[np.float32]) -> list[float]:
    """Project an update to a short unit vector that preserves cosines to within about 1/8."""
    # Sketches of different rounds are compared, so the signs must never change.
    signs = derive_rng("sketch").integers(0, 2, len(delta), dtype=np.int8) * 2 - 1
    signed = np.pad(delta * signs, (0, -len(delta) % SKETCH_SIZE))
    folded = signed.reshape(-1, SKETCH_SIZE).sum(axis=0, dtype=np.float64)
    length = np.linalg.norm(folded)
    return [round(value, 4) for value in (folded / length).tolist()] if 0 < length < np.inf else []


class TdcflMemory(base.Memory):
    """The TDCFL-like selector's saved state: each device's last update sketch and its group."""

    sketches: dict[str, tuple[float, ...]] = Field(default_factory=dict)
    groups: dict[str, int] = Field(default_factory=dict)


class TdcflLike(base.Selector):
    """Groups the devices of all clusters by labels and updates, and samples from every group."""

    groups: int = Field(4, ge=1, le=1000)
    """The number of groups to form."""
    regroup_every: int = Field(5, ge=1, le=10_000)
    """The number of rounds after which the groups are formed again."""
    label_decay: float = Field(0.9, ge=0, le=1)
    """In round r, label distance has the weight label_decay^r, and update distance has the rest."""
    min_label_weight: float = Field(0.2, ge=0, le=1)
    """The weight of label distance never falls below this."""
    memory: TdcflMemory = Field(default_factory=TdcflMemory)

    def choose(self, round: base.Round) -> base.Choice:
        offered = [*round.members, *round.outsiders]
        shuffled = sample(offered, len(offered), round.rng)
        if (round.number - 1) % self.regroup_every == 0:
            grouped = sorted(shuffled[:MAX_GROUPED], key=lambda c: c.id)
            cluster_of = agglomerate(self.distances(grouped, round.number), self.groups).tolist()
            self.memory.groups = {c.id: group for c, group in zip(grouped, cluster_of, strict=True)}
        groups = self.memory.groups
        # Systematic sampling represents each group in proportion, and gives devices equal odds.
        ordered = sorted((c.id for c in shuffled), key=lambda device: groups.get(device, -1))
        size, start = min(round.cohort_size, len(ordered)), int(round.rng.integers(len(ordered)))
        chosen = [ordered[(start + n * len(ordered)) // size] for n in range(size)]
        reasons = {d: f"from group {groups[d]}" if d in groups else "ungrouped" for d in chosen}
        return base.Choice(reasons)

    def distances(self, devices: Sequence[base.Candidate], number: int) -> Floats:
        """Return pairwise distances in [0, 1], from labels, updates or both, as they are known."""
        from scipy.spatial.distance import cdist

        labels = normalise(stack_histograms([c.labels for c in devices]))
        sketches = np.array([self.memory.sketches.get(c.id, [0] * SKETCH_SIZE) for c in devices])
        labelled, trained = labels.any(axis=1), sketches.any(axis=1)
        by_labels = cdist(labels, labels, "cityblock") / 2
        by_updates = np.maximum(1 - sketches @ sketches.T, 0) / 2
        weight = max(self.min_label_weight, self.label_decay**number)
        weights = np.where(np.outer(trained, trained), weight, 1) * np.outer(labelled, labelled)
        mixed: Floats = weights * by_labels + (1 - weights) * by_updates
        return mixed

    def appraise(self, updates: base.Updates, rng: np.random.Generator) -> dict[str, list[float]]:
        return {device: sketch(updates.delta(device)) for device in updates.devices}

    def learn(self, round: base.Round, results: Sequence[base.Participation]) -> None:
        self.memory.sketches.update({r.id: tuple(r.appraisal) for r in results if r.appraisal})
