"""Notices samples that overlap or resemble their neighbours, as in a recording over time.

If such samples are held back one by one, each has a near copy among the training samples.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflock_common.data.datasets.samples import Indices
from fedflock_common.data.own_data.hashing import float_bits, hash_samples

FEWEST_SAMPLES = 50
_MOST_COMPARED = 1024
_REACH = 3
"""Samples that are at most this far apart in the file are neighbours."""
_LEAST_SHARE = 0.4
"""Of the samples, beyond the share that chance gives."""
_FEWEST_DISTINCT_VALUES = 50


def leak_between(samples: NDArray[Any], classes: Indices, may_overlap: bool) -> str | None:
    """Describe the leak between samples, if there is one. Each is a row, in the file's order."""
    kept = np.sort(np.unique(hash_samples(samples), return_index=True)[1])  # copies do not leak
    samples, classes = samples[kept].astype(np.float64), classes[kept]
    if len(samples) < FEWEST_SAMPLES:
        return None
    if may_overlap and len(np.unique(samples)) >= _FEWEST_DISTINCT_VALUES:
        share = _overlapping(samples)
        unrelated = np.random.default_rng(0).permuted(samples, axis=0)
        if share >= _LEAST_SHARE and share - _overlapping(unrelated) >= _LEAST_SHARE:
            return f"{share:.0%} of the samples are windows that overlap another"
    start = max(len(samples) - _MOST_COMPARED, 0) // 2
    middle = slice(start, start + _MOST_COMPARED)
    share, chance = _nearest_is_neighbour(samples[middle], classes[middle])
    if share - chance >= _LEAST_SHARE:
        return f"for {share:.0%} of the samples, the most similar one is a neighbour in the file"
    return None


def _overlapping(samples: NDArray[np.float64]) -> float:
    """The share of samples that have a run of values in common with another, at another place."""
    bits = float_bits(samples).astype(np.uint64)
    first, second, third = bits[:, :-2], bits[:, 1:-1], bits[:, 2:]
    rows, places = np.nonzero((first != second) & (second != third))
    mixer = np.uint64(0x9E3779B97F4A7C15)
    triples = ((first * mixer + second) * mixer + third)[rows, places]
    order = np.argsort(triples, kind="stable")
    a, b = order[:-1], order[1:]
    same = (triples[a] == triples[b]) & (rows[a] != rows[b]) & (places[a] != places[b])
    pairs, shared = np.unique(rows[a[same]] * len(bits) + rows[b[same]], return_counts=True)
    overlapping = pairs[shared >= max(2, first.shape[1] // 10)]
    return len(np.unique(np.divmod(overlapping, len(bits)))) / len(bits)


def _nearest_is_neighbour(samples: NDArray[np.float64], classes: Indices) -> tuple[float, float]:
    """The share of samples whose nearest of the same class is a neighbour, and that by chance.

    Columns by which the file is sorted are left out, since sorting alone does not leak.
    """
    steps = np.diff(samples[np.argsort(classes, kind="stable")], axis=0)
    up, down = (steps > 0).sum(0), (steps < 0).sum(0)
    values = samples[:, np.minimum(up, down) > 0.1 * np.maximum(up, down)]
    if not values.size:
        return 0.0, 0.0
    values = np.nan_to_num((values - np.nanmean(values, 0)) / np.nanstd(values, 0))
    rows = np.arange(len(values))
    is_peer = (classes[:, None] == classes) & (rows[:, None] != rows)
    is_neighbour = is_peer & (abs(rows[:, None] - rows) <= _REACH)
    distances = np.where(is_peer, np.square(values).sum(1) - 2 * values @ values.T, np.inf)
    chance = is_neighbour.sum(1) / is_peer.sum(1).clip(1)
    return float(is_neighbour[rows, distances.argmin(1)].mean()), float(chance.mean())
