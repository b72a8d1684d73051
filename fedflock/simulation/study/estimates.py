"""Means over seeds, in which a run that fell short counts as a bound and is never left out."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import Literal

from scipy.special import stdtrit

Bound = Literal["exact", "at least", "at most", "unknown"]


@dataclass(frozen=True)
class Figure:
    """What one run measured."""

    value: float
    cut_short: bool = False
    """The run ended first, so the true value is this or more."""


@dataclass(frozen=True)
class Estimate:
    mean: float
    margin: float | None
    """Half the width of the 95% interval. One seed has none, and neither has a bound."""
    bound: Bound
    seeds: int


def margin_factor(seeds: int) -> float:
    """From a standard deviation to half of Student's 95% interval for the mean."""
    return float(stdtrit(seeds - 1, 0.975)) / math.sqrt(seeds)


def mean(figures: Mapping[int, Figure]) -> Estimate:
    cut_short = any(figure.cut_short for figure in figures.values())
    return _estimate([f.value for f in figures.values()], "at least" if cut_short else "exact")


def difference(
    figures: Mapping[int, Figure], baseline: Mapping[int, Figure], *, percent: bool = False
) -> Estimate | None:
    """Seed by seed, over the seeds that both have. `percent` is of the baseline's mean."""
    pairs = [(figure, baseline[seed]) for seed, figure in figures.items() if seed in baseline]
    if not pairs or not (unit := fmean(b.value for _, b in pairs) / 100 if percent else 1):
        return None
    bound: Bound = "at least" if any(own.cut_short for own, _ in pairs) else "exact"
    if any(base.cut_short for _, base in pairs):
        bound = "at most" if bound == "exact" else "unknown"
    return _estimate([(own.value - base.value) / unit for own, base in pairs], bound)


def _estimate(values: list[float], bound: Bound) -> Estimate:
    has_margin = bound == "exact" and len(values) > 1
    margin = margin_factor(len(values)) * stdev(values) if has_margin else None
    return Estimate(fmean(values), margin, bound, len(values))
