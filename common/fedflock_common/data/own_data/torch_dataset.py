"""Reads the torch Dataset of (input, label) pairs that a user's function returns."""

from pathlib import Path
from typing import Any

import numpy as np

from fedflock_common.config.user_code import load_object
from fedflock_common.data.datasets.samples import Inputs, LazyInputs
from fedflock_common.data.own_data.arrays import Array, Arrays, as_arrays, as_numpy, label_column
from fedflock_common.data.own_data.cells import Column
from fedflock_common.data.own_data.limits import MAX_SAMPLES
from fedflock_common.data.own_data.names import shape_text
from fedflock_common.errors import InputError


def read_dataset(
    reference: str, folder: Path, shape: tuple[int, ...] | None
) -> tuple[Arrays, Column]:
    """Read every sample once for its label. Inputs are read again when a batch needs them."""
    dataset, size = _build(reference, folder)
    first = as_arrays(reference, _pair(reference, dataset, 0)[0][None], shape)
    sample_shape = first.inputs.shape[1:]

    def read(position: int) -> tuple[Inputs, Array]:
        origin = f"{reference}, sample {position},"
        array, label = _pair(reference, dataset, position)
        inputs = np.asarray(as_arrays(origin, array[None], shape).inputs)[0]
        if inputs.shape != sample_shape:
            size, expected = shape_text(inputs.shape), shape_text(sample_shape)
            raise InputError(f"{origin} has size {size}, but the first has {expected}")
        return inputs, label

    labels = [read(position)[1].ravel().tolist() for position in range(size)]
    if len(set(map(len, labels))) > 1:
        raise InputError(f"{reference}: the labels differ in size; give one for each sample")
    classes = getattr(dataset, "classes", None)
    names = np.array(classes) if isinstance(classes, list | tuple) else None
    inputs = LazyInputs(lambda position: read(position)[0], np.arange(size), sample_shape)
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
        wanted = "must return a Dataset that has a length"
        raise InputError(f"{reference} {wanted}, not {type(dataset).__name__}") from error
    if not 0 < size <= MAX_SAMPLES:
        raise InputError(f"{reference} has {size:,} samples; it may have 1 to {MAX_SAMPLES:,}")
    return dataset, size


def _pair(reference: str, dataset: Any, position: int) -> tuple[Array, Array]:
    origin = f"{reference}, sample {position},"
    try:
        if isinstance(item := dataset[position], tuple | list) and len(item) == 2:
            return as_numpy(item[0]), as_numpy(item[1])
    except Exception as error:
        raise InputError(f"{origin} raised {type(error).__name__}: {error}") from error
    raise InputError(f"{origin} is not an (input, label) pair")
