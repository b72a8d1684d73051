"""Means over seeds. A run that missed its target makes the mean a bound, and is never dropped."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from scipy.special import stdtrit

Bound = Literal["exact", "at least", "at most", "unknown"]


@dataclass(frozen=True)
class Measurement:
    """One run's value of one metric, and whether it is only a lower bound (right-censored)."""

    value: float
    censored: bool = False


@dataclass(frozen=True)
class MeanEstimate:
    """A metric's mean over seeds, with its 95% confidence margin or the kind of bound it is."""

    mean: float
    margin: float | None
    """Half the width of the 95% interval. It is None for a single seed and for a bound."""
    bound: Bound
    seeds: int


BySeed = Mapping[int, Measurement]


def margin_factor(seeds: int) -> float:
    """Return the factor from a standard deviation to half of Student's 95% interval."""
    return float(stdtrit(seeds - 1, 0.975)) / math.sqrt(seeds)


def mean(measured: BySeed) -> MeanEstimate:
    censored = any(each.censored for each in measured.values())
    return _estimate([f.value for f in measured.values()], "at least" if censored else "exact")


def difference(measured: BySeed, baseline: BySeed, *, percent: bool = False) -> MeanEstimate | None:
    """Return the mean difference, paired by seed. `percent` scales it by the baseline's mean."""
    pairs = [(each, baseline[seed]) for seed, each in measured.items() if seed in baseline]
    if not pairs or not (unit := fmean(b.value for _, b in pairs) / 100 if percent else 1):
        return None
    bound: Bound = "at least" if any(own.censored for own, _ in pairs) else "exact"
    if any(base.censored for _, base in pairs):
        bound = "at most" if bound == "exact" else "unknown"
    return _estimate([(own.value - base.value) / unit for own, base in pairs], bound)


def _estimate(values: list[float], bound: Bound) -> MeanEstimate:
    has_margin = bound == "exact" and len(values) > 1
    margin = margin_factor(len(values)) * stdev(values) if has_margin else None
    return MeanEstimate(fmean(values), margin, bound, len(values))
