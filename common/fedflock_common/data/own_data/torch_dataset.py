"""A user's function that returns a torch Dataset of (input, label) pairs."""

from pathlib import Path
from typing import Any

import numpy as np

from fedflock_common.config.user_code import load_object
from fedflock_common.data.datasets.samples import Inputs, LazyInputs
from fedflock_common.data.own_data.arrays import Array, Arrays, as_arrays, as_numpy, label_column
from fedflock_common.data.own_data.cells import Column
from fedflock_common.data.own_data.description import spell_shape
from fedflock_common.data.own_data.limits import MAX_SAMPLES
from fedflock_common.errors import InputError


def read_dataset(
    reference: str, folder: Path, shape: tuple[int, ...] | None
) -> tuple[Arrays, Column]:
    """Go through the Dataset once for its labels. Inputs are asked for again as batches need."""
    dataset, size = _build(reference, folder)
    first = as_arrays(reference, _pair(reference, dataset, 0)[0][None], shape)
    sample_shape = first.inputs.shape[1:]

    def checked(position: int, array: Array) -> Inputs:
        origin = f"{reference}, sample {position},"
        inputs = as_arrays(origin, array[None], shape).inputs
        if inputs.shape[1:] != sample_shape:
            raise InputError(
                f"{origin} has size {spell_shape(inputs.shape[1:])}, "
                f"but the first has {spell_shape(sample_shape)}"
            )
        assert not isinstance(inputs, LazyInputs)
        return inputs.reshape(sample_shape)

    def load(position: int) -> Inputs:
        return checked(position, _pair(reference, dataset, position)[0])

    labels = []
    for position in range(size):
        array, label = _pair(reference, dataset, position)
        checked(position, array)
        labels.append(label.ravel().tolist())
    if len(set(map(len, labels))) > 1:
        raise InputError(f"{reference}: the labels differ in size; give one for each sample")
    classes = getattr(dataset, "classes", None)
    names = np.array(classes) if isinstance(classes, list | tuple) else None
    inputs = LazyInputs(load, np.arange(size), sample_shape)
    column = label_column(reference, "label", np.array(labels), names)
    return Arrays(reference, first.kind, inputs), column


def _build(reference: str, folder: Path) -> tuple[Any, int]:
    try:
        function: Any = load_object(reference, folder)
    except ValueError as error:
        raise InputError(str(error)) from error
    try:
        dataset = function()
    except (Exception, SystemExit) as error:
        raise InputError(f"{reference}() raised {type(error).__name__}: {error}") from error
    try:
        size = len(dataset)
    except Exception as error:
        raise InputError(
            f"{reference} must return a Dataset that has a length, not {type(dataset).__name__}"
        ) from error
    if not 0 < size <= MAX_SAMPLES:
        raise InputError(f"{reference} has {size:,} samples; it may have 1 to {MAX_SAMPLES:,}")
    return dataset, size


def _pair(reference: str, dataset: Any, position: int) -> tuple[Array, Array]:
    try:
        item = dataset[position]
        if isinstance(item, tuple | list) and len(item) == 2:
            return as_numpy(item[0]), as_numpy(item[1])
    except Exception as error:
        raise InputError(
            f"{reference}, sample {position}, raised {type(error).__name__}: {error}"
        ) from error
    raise InputError(f"{reference}, sample {position}, is no (input, label) pair")
