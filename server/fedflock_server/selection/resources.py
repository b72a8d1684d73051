"""The resource score that FedCSGA and GreedyFL share (Haider et al., Eqs. 6, 9 and 10)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from pydantic import Field, model_validator

from fedflock_server.selection.base import Candidate, Selector
from fedflock_server.selection.ranking import Floats, min_max


@dataclass(frozen=True)
class ResourceScores:
    """FedCSGA's data, speed and total resource scores, with one entry for each candidate."""

    statistical: Floats
    system: Floats
    total: Floats

    def explain(self, index: int) -> str:
        total, data, speed = self.total[index], self.statistical[index], self.system[index]
        return f"resource {total:.2f}: data {data:.2f}, speed {speed:.2f}"


class ResourceSelector(Selector):
    """Base class of selectors that score devices by samples x loss and by speed (Eq. 6)."""

    statistical_weight: float = Field(0.5, ge=0, le=1)
    """The weight of the statistical resource, samples x loss (lambda_r, Eq. 6)."""
    system_weight: float = Field(0.5, ge=0, le=1)
    """The weight of the system resource, speed (lambda_s, Eq. 6)."""
    link_aware: bool = False
    """Spread a device's transfer time over its samples when working out its speed."""

    @model_validator(mode="after")
    def _needs_a_weight(self) -> "ResourceSelector":
        if self.statistical_weight == self.system_weight == 0:
            raise ValueError("statistical_weight and system_weight cannot both be 0")
        return self

    def resources(self, candidates: Sequence[Candidate]) -> ResourceScores:
        seconds = np.array([c.seconds_per_sample for c in candidates], dtype=np.float64)
        if self.link_aware:
            seconds += [c.transfer_s / max(1, c.samples * c.epochs) for c in candidates]
        # Unscaled, the statistical resource would dwarf the system resource.
        total_losses = [None if c.loss is None else c.samples * c.loss for c in candidates]
        statistical = min_max(total_losses, 0.01, 0.5)
        system = min_max(1 / np.maximum(seconds, 1e-9), 0.01, 0.5)
        total = self.statistical_weight * statistical + self.system_weight * system
        return ResourceScores(statistical, system, total)
