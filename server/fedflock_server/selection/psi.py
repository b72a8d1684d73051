"""PSI-PFL (Jimenez-Gutierrez et al., arXiv 2506.00440)."""

from collections.abc import Sequence

import numpy as np
from pydantic import Field

from fedflock_server.selection.base import Choice, Memory, Round, Selector
from fedflock_server.selection.clustering import normalise, stack_histograms
from fedflock_server.selection.ranking import Floats


def stability_index(histograms: Sequence[Sequence[int]], pooled: Sequence[int]) -> Floats:
    """Return each histogram's PSI, sum (p - g) ln(p / g), against the pooled distribution g."""
    distributions = normalise(stack_histograms([pooled, *histograms])) + 1e-6
    fleet, own = distributions[0], distributions[1:]
    indices: Floats = ((own - fleet) * np.log(own / fleet)).sum(axis=1)
    return indices


class PsiMemory(Memory):
    """PSI-PFL's pooled labels and threshold, fixed in the first round with labels despite churn."""

    pooled: list[int] = Field(default_factory=list)
    threshold: float = 0.0


class Psi(Selector):
    """Selects every device whose class mix has a low population stability index (PSI-PFL)."""

    quantile: float = Field(0.5, ge=0, le=1)
    """Devices whose population stability index is at or below this quantile are selected."""
    memory: PsiMemory = Field(default_factory=PsiMemory)

    def choose(self, round: Round) -> Choice:
        offered = [*round.members, *round.outsiders]
        reasons = {c.id: "labels withheld" for c in offered if not any(c.labels)}
        if not (labelled := {c.id: c.labels for c in offered if any(c.labels)}):
            return Choice(reasons)
        histograms, memory = list(labelled.values()), self.memory
        pooled = memory.pooled or [int(count) for count in stack_histograms(histograms).sum(axis=0)]
        indices = stability_index(histograms, pooled)
        threshold = float(np.quantile(indices, self.quantile))
        if not memory.pooled:
            memory.pooled, memory.threshold = pooled, threshold
        # If no device here meets the saved threshold, this round's own threshold applies.
        if reasons or indices.min() <= memory.threshold:
            threshold = memory.threshold
        for device, index in zip(labelled, indices, strict=True):
            if index <= threshold:
                reasons[device] = f"PSI {index:.2f}, at most {threshold:.2f}"
        return Choice(reasons)
