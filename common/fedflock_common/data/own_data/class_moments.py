"""Measures the typical values of each class, by which the server compares the units of devices."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflock_common.data.datasets.samples import Indices, Inputs, LazyInputs
from fedflock_common.data.own_data.description import ClassMoments
from fedflock_common.data.own_data.limits import MAX_CLASS_MOMENTS

_FEWEST_SAMPLES = 3
"""The moments of fewer samples would reveal them."""
_MOST_CLASSES = 32
_MOST_SAMPLES, _MOST_VALUES = 512, 1 << 18
_CLIPPED_SHARE = 0.05


def measured_rows(total: int, shape: Sequence[int]) -> Indices:
    """Choose the samples to measure. Even spacing could follow a cycle of classes in the file."""
    most = min(_MOST_SAMPLES, max(_MOST_VALUES // max(prod(shape), 1), 32))
    return np.sort(np.random.default_rng(0).choice(total, min(total, most), replace=False))


def as_channels(inputs: Inputs | LazyInputs) -> NDArray[Any]:
    """Return the values as samples x channels x values."""
    values = inputs.read() if isinstance(inputs, LazyInputs) else inputs
    return values.reshape(*values.shape[:2], -1)


def class_moments(
    parts: Sequence[NDArray[Any]], classes: Indices, names: Sequence[str]
) -> tuple[ClassMoments, ...]:
    """Each part is samples x channels x values. `classes` are positions in `names`."""
    width, sizes = sum(part.shape[1] for part in parts), np.bincount(classes)
    most = min(_MOST_CLASSES, MAX_CLASS_MOMENTS // max(width, 1))
    found = []
    for label in np.argsort(-sizes, kind="stable")[:most]:
        if sizes[label] >= _FEWEST_SAMPLES:
            counts, means, deviations = np.hstack([_typical(p[classes == label]) for p in parts])
            found.append(
                ClassMoments(
                    name=names[label],
                    counts=counts.astype(int).tolist(),
                    means=means.tolist(),
                    deviations=deviations.tolist(),
                )
            )
    return tuple(found)


def _typical(samples: NDArray[Any]) -> NDArray[np.float64]:
    """Return each channel's number of samples, mean and standard deviation.

    Zeros are left out, and so is any other value at which a channel mostly rests: a channel that
    rests more often is not in other units. Extremes are clipped, so that glitches do not count.
    """
    size, channels, each = samples.shape
    values = samples.transpose(1, 0, 2).reshape(channels, size * each).astype(np.float64)
    values[values == 0] = np.nan
    values.sort(axis=1)  # NaN comes last
    middle = np.take_along_axis(values, (~np.isnan(values)).sum(1, keepdims=True) // 2, 1)
    is_resting = values == middle
    values[is_resting & (3 * is_resting.sum(1, keepdims=True) > size * each)] = np.nan
    values.sort(axis=1)
    is_known = ~np.isnan(values)
    known = is_known.sum(1, keepdims=True)
    cut = np.where(known > 4, np.ceil(_CLIPPED_SHARE * known), 0).astype(np.int64)
    low, high = (np.take_along_axis(values, place, 1) for place in (cut, known - 1 - cut))
    values, divisor = values.clip(low, high), known.clip(1)
    mean = values.sum(1, where=is_known, keepdims=True) / divisor
    variance = np.square(values - mean).sum(1, where=is_known, keepdims=True) / divisor
    variance[low == high] = 0  # exactly, whatever the rounding of the mean
    moments = np.hstack([known // each, mean, np.sqrt(variance)]).T
    return np.where(moments[0] >= _FEWEST_SAMPLES, moments, 0.0)
