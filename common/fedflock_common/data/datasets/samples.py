"""Labelled samples, kept as compact as they came and scaled a batch at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Inputs = NDArray[np.uint8] | NDArray[np.float32]
Labels = NDArray[Any]
"""Class numbers as int64, or for regression standardised values as float32."""

# Enough to fix a mean to about a hundredth of a deviation, and it takes milliseconds.
_SCALING_SAMPLES = 2000


@dataclass(frozen=True, eq=False)
class Scaling:
    """A model sees (input - mean) / deviation, with one pair for each channel or column."""

    mean: NDArray[np.float32]
    deviation: NDArray[np.float32]

    @classmethod
    def fit(cls, inputs: Inputs) -> "Scaling":
        """Measure evenly spaced samples of `inputs`. A constant channel is only centred."""
        spaced = inputs[:: -(-len(inputs) // _SCALING_SAMPLES)]
        axes = (0, *range(2, inputs.ndim))
        mean = spaced.mean(axes, np.float64, keepdims=True)[0]
        deviation = spaced.std(axes, np.float64, keepdims=True)[0]
        deviation[deviation == 0] = 1
        return cls(mean.astype(np.float32), deviation.astype(np.float32))

    def apply(self, inputs: "Inputs | LazyInputs") -> NDArray[np.float32]:
        """A scaled copy. A missing value, NaN, becomes the mean."""
        scaled = inputs.read() if isinstance(inputs, LazyInputs) else inputs.astype(np.float32)
        scaled -= self.mean
        scaled /= self.deviation
        scaled[np.isnan(scaled)] = 0
        return scaled


@dataclass(frozen=True, eq=False)
class LazyInputs:
    """Inputs that stay where they are, such as images on disk, until a batch needs them."""

    load: Callable[[int], Inputs]
    """Gives the sample at a position."""
    positions: Indices
    sample_shape: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return (len(self), *self.sample_shape)

    def __len__(self) -> int:
        return len(self.positions)

    def __getitem__(self, indices: Indices) -> "LazyInputs":
        return replace(self, positions=self.positions[indices])

    def read(self) -> NDArray[np.float32]:
        inputs = np.empty(self.shape, np.float32)
        for row, position in enumerate(self.positions):
            inputs[row] = self.load(int(position))
        return inputs


@dataclass(frozen=True, eq=False)
class Samples:
    inputs: Inputs | LazyInputs
    """Unscaled, channels first. Images stay uint8."""
    labels: Labels
    scaling: Scaling

    @property
    def shape(self) -> tuple[int, ...]:
        """Of one sample."""
        return tuple(self.inputs.shape[1:])

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: Indices) -> "Samples":
        """A copy, so that a device can free everything but its shard."""
        return Samples(self.inputs[indices], self.labels[indices], self.scaling)

    def batch(self, indices: Indices) -> tuple[NDArray[np.float32], Labels]:
        """The scaled inputs and the labels at `indices`."""
        return self.scaling.apply(self.inputs[indices]), self.labels[indices]


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Samples
    validation: Samples
    test: Samples
    subjects: NDArray[np.int64] | None = None
    """Who each training sample was recorded from, where the publisher says."""
    classes: tuple[str, ...] = ()
    """The classes' names, where the publisher's files give them."""
