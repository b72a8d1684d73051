"""The scaling, ranking and drawing that several selectors share."""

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

    An unknown value (None) becomes 1, so that whoever has not been tried gets tried.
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


def best(scores: ArrayLike, count: int, rng: np.random.Generator) -> Indices:
    """Where the `count` highest scores are, best first. Ties go by lot, so no id is favoured."""
    column = np.asarray(scores, dtype=np.float64)
    shuffled = rng.permutation(len(column))
    return shuffled[np.argsort(-column[shuffled], kind="stable")[:count]]


def draw(items: Sequence[T], count: int, rng: np.random.Generator) -> list[T]:
    """Up to `count` of the items, uniformly and without replacement."""
    return [items[i] for i in rng.permutation(len(items))[:count]]


def draw_weighted(
    items: Sequence[T], log_weights: Floats, count: int, rng: np.random.Generator
) -> list[T]:
    """Like `draw`, in proportion to weights. Gumbel noise on their logarithms cannot overflow."""
    return [items[i] for i in best(log_weights + rng.gumbel(size=len(items)), count, rng)]


def nearest(value: float) -> int:
    """Round halves up."""
    return math.floor(value + 0.5)


def round_by_lot(value: float, rng: np.random.Generator) -> int:
    """Round up or down, right on average: a tenth of four seats must not always be none."""
    return math.floor(value + rng.random())


def ceil_share(share: float, total: int) -> int:
    """The ceiling of share x total, as on paper: in floating point 0.28 x 25 exceeds 7."""
    return math.ceil(round(share * total, 9))
