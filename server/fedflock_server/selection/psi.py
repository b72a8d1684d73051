"""PSI-PFL (Jimenez-Gutierrez et al., arXiv 2506.00440)."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from fedflock_server.fleet.clustering import shares, stack
from fedflock_server.selection.base import Choice, Memory, Round, Selector
from fedflock_server.selection.ranking import Floats


def stability_index(histograms: Sequence[Sequence[int]], pooled: Sequence[int]) -> Floats:
    """The population stability index of each histogram against the pooled one."""
    distributions = shares(stack([pooled, *histograms])) + 1e-6
    fleet, own = distributions[0], distributions[1:]
    indices: Floats = ((own - fleet) * np.log(own / fleet)).sum(axis=1)
    return indices


class PsiMemory(Memory):
    """Fixed in the first round with labels, so that a verdict stands whoever comes and goes."""

    pooled: list[int] = Field(default_factory=list)
    threshold: float = 0.0


class Psi(Selector):
    """Takes every device, of any cluster, whose labels are like the fleet's. Ignores seats."""

    quantile: float = Field(0.5, ge=0, le=1)
    """Devices whose index is at or below this quantile are kept."""
    memory: PsiMemory = Field(default_factory=PsiMemory)

    def choose(self, round: Round) -> Choice:
        offered = [*round.members, *round.outsiders]
        reasons = {c.id: "labels withheld" for c in offered if not any(c.labels)}
        if not (judged := {c.id: c.labels for c in offered if any(c.labels)}):
            return Choice(reasons)
        histograms, memory = list(judged.values()), self.memory
        pooled = memory.pooled or [int(count) for count in stack(histograms).sum(axis=0)]
        indices = stability_index(histograms, pooled)
        threshold = float(np.quantile(indices, self.quantile))
        if not memory.pooled:
            memory.pooled, memory.threshold = pooled, threshold
        # If all who were kept are away, the best of the rest stand in.
        if reasons or indices.min() <= memory.threshold:
            threshold = memory.threshold
        for device, index in zip(judged, indices, strict=True):
            if index <= threshold:
                reasons[device] = f"PSI {index:.2f}, at most {threshold:.2f}"
        return Choice(reasons)
