"""Scaling, ranking, sampling and rounding functions that several selectors share."""

import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

T = TypeVar("T")
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]


def min_max(values: Sequence[float | None] | Floats, low: float = 0, constant: float = 0) -> Floats:
    """Scale the known values into [low, 1], or to `constant` if they are all the same.

    An unknown value (None) becomes 1, so that untried devices are favoured.
    """
    column = np.array(values, dtype=np.float64)
    known = ~np.isnan(column)
    scaled = np.ones(len(column))
    if known.any():
        above = column[known] - column[known].min()
        # Equal speeds, each measured over its own shard, differ in the last bits.
        alike = above.max() <= 1e-9 * np.abs(column[known]).max()
        scaled[known] = constant if alike else low + (1 - low) * above / above.max()
    return scaled


def top_k(scores: ArrayLike, count: int, rng: np.random.Generator) -> Indices:
    """Return the indices of the `count` highest scores, highest first. Ties break at random."""
    column = np.asarray(scores, dtype=np.float64)
    shuffled = rng.permutation(len(column))
    return shuffled[np.argsort(-column[shuffled], kind="stable")[:count]]


def sample(items: Sequence[T], count: int, rng: np.random.Generator) -> list[T]:
    """Return up to `count` of the items, sampled uniformly without replacement."""
    return [items[i] for i in rng.permutation(len(items))[:count]]


def sample_weighted(
    items: Sequence[T], log_weights: Floats, count: int, rng: np.random.Generator
) -> list[T]:
    """Sample by weight without replacement, with the Gumbel top-k trick, which cannot overflow."""
    return [items[i] for i in top_k(log_weights + rng.gumbel(size=len(items)), count, rng)]


def round_half_up(value: float) -> int:
    return math.floor(value + 0.5)


def stochastic_round(value: float, rng: np.random.Generator) -> int:
    """Round up or down at random and without bias, so that 0.4 is not always 0."""
    return math.floor(value + rng.random())


def ceil_fraction(fraction: float, total: int) -> int:
    """Return ceil(fraction x total), ignoring float error such as 0.28 x 25 exceeding 7."""
    return math.ceil(round(fraction * total, 9))
