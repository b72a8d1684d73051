"""Labelled samples in memory, kept as compact as they came and scaled a batch at a time."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Inputs = NDArray[np.uint8] | NDArray[np.float32]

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


@dataclass(frozen=True, eq=False)
class Samples:
    inputs: Inputs
    """Unscaled, channels first. Images stay uint8."""
    labels: NDArray[np.int64]
    scaling: Scaling

    def __len__(self) -> int:
        return len(self.labels)

    def subset(self, indices: Indices) -> "Samples":
        """A copy, so that a device can free everything but its shard."""
        return Samples(self.inputs[indices], self.labels[indices], self.scaling)

    def batch(self, indices: Indices) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
        """The scaled inputs and the labels at `indices`."""
        inputs = self.inputs[indices].astype(np.float32)
        inputs -= self.scaling.mean
        inputs /= self.scaling.deviation
        return inputs, self.labels[indices]


@dataclass(frozen=True, eq=False)
class Dataset:
    train: Samples
    validation: Samples
    test: Samples
    subjects: NDArray[np.int64] | None = None
    """Who each training sample was recorded from, where the publisher says."""
