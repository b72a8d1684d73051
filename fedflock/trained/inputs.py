"""Reads new, unlabelled input in the same way as the training data was read."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from fedflock_common.data.datasets.samples import Inputs, LazyInputs
from fedflock_common.data.own_data import arrays as npz
from fedflock_common.data.own_data.array_names import find_inputs, select_part
from fedflock_common.data.own_data.cells import AmbiguousNumberError, ColumnBuilder
from fedflock_common.data.own_data.description import KIND_NAMES
from fedflock_common.data.own_data.image_files import is_deep, read_image
from fedflock_common.data.own_data.images import IMAGE_SUFFIXES, list_images
from fedflock_common.data.own_data.layout import Layout
from fedflock_common.data.own_data.names import listing, name_key
from fedflock_common.data.own_data.source import as_input_errors, check_table_path
from fedflock_common.data.own_data.table import Table
from fedflock_common.data.own_data.table_files import read_columns
from fedflock_common.errors import InputError
from fedflock_common.io.text import count

log = logging.getLogger("fedflock")

Input = str | os.PathLike[str] | Mapping[str, object] | Sequence[Mapping[str, object]] | ArrayLike


@dataclass(frozen=True, eq=False)
class UnlabelledSamples:
    """The unscaled inputs to predict for, with an identifier for each sample."""

    inputs: Inputs | LazyInputs
    items: Sequence[int | str]
    """Each sample's row number, file path or index, as `unit` says."""
    unit: Literal["row", "file", "index"]


def read_input(source: Input, layout: Layout) -> UnlabelledSamples:
    value: Any = source
    if isinstance(value, str | os.PathLike):
        with as_input_errors(str(value)):
            return _read_path(Path(value).expanduser(), layout)
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # a DataFrame, matched by name
        value = value.to_dict("records")
    if isinstance(value, Mapping):
        value = [value]
    if isinstance(value, Sequence) and value and all(isinstance(row, Mapping) for row in value):
        return _indexed(_table(value, layout).arrange(layout))
    try:
        array = npz.as_numpy(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"the input is not a path, list of dicts or array: {error}") from error
    return _indexed(_arrange("the input", npz.without_codes(array, layout.missing), layout))


def _indexed(inputs: Inputs | LazyInputs) -> UnlabelledSamples:
    return UnlabelledSamples(inputs, range(len(inputs)), "index")


def _read_path(path: Path, layout: Layout) -> UnlabelledSamples:
    path.stat()  # so that a missing file is reported as that
    if path.suffix.lower() in (".npz", ".npy"):
        arrays = select_part(str(path), npz.load_arrays(path), "test", None)
        array = npz.without_codes(find_inputs(str(path), arrays), layout.missing)
        categories = [column.name for column in layout.columns if column.categories]
        if layout.columns and (table := npz.named_table(str(path), arrays, array, categories)):
            return _indexed(table.arrange(layout))
        return _indexed(_arrange(str(path), array, layout))
    kind = KIND_NAMES[layout.kind] + (" in an .npz or .npy" if layout.kind == "array" else "")
    if path.is_dir() or path.suffix.lower() in IMAGE_SUFFIXES:
        if layout.kind != "images":
            raise InputError(f"the model takes {kind}, not images or a folder: {path}")
        files = list_images(path) if path.is_dir() else [str(path)]
        if not layout.full_depth and is_deep(files[0]):
            log.warning("%s: the model takes 8 bits, so deeper images lose their precision", path)
        images = LazyInputs(
            lambda position: read_image(files[position], layout.shape, layout.full_depth),
            np.arange(len(files)),
            layout.shape,
        )
        return UnlabelledSamples(images, files, "file")
    if layout.kind != "table":
        raise InputError(f"the model takes {kind}, which {path} is not")
    check_table_path(path)
    rows = read_columns(path, layout)
    inputs = rows.arrange(layout)
    numeric = [column.name for column in layout.columns if not column.categories]
    is_blank = np.full(len(rows), bool(numeric))
    for name in numeric:
        is_blank &= np.isnan(rows.column(name).numbers)
    if len(blank := rows.rows[is_blank]):
        log.warning(
            "%s: no numbers in %s, the first being row %d; the training means are used",
            *(path, count(len(blank), "row"), blank[0]),
        )
    return UnlabelledSamples(inputs, rows.rows.tolist(), "row")


def _table(rows: Sequence[Mapping[Any, object]], layout: Layout) -> Table:
    cells: dict[str, list[str]] = {name_key(column.name): [] for column in layout.columns}
    keys = {name: name_key(str(name)) for name in {name for row in rows for name in row}}
    for number, row in enumerate(rows):
        for name, value in row.items():
            if keys[name] in cells:
                cells[keys[name]].append("" if value is None else str(value))
        pairs = zip(layout.columns, cells.values(), strict=True)
        if faulty := [column.name for column, values in pairs if len(values) != number + 1]:
            raise InputError(
                f"the input, row {number}, must name {listing(faulty)} once; it has "
                f"{listing(map(str, row))}. Give None for an empty cell"
            )
    columns = {}
    for column, (key, values) in zip(layout.columns, cells.items(), strict=True):
        builder = ColumnBuilder(column.name, None)
        try:
            builder.add(values)
        except AmbiguousNumberError as error:
            where = f"the input, row {values.index(error.cell)}, column {column.name!r}"
            raise InputError(f"{where}: {error}") from None
        columns[key] = builder.finish().blanked(layout.missing)
    return Table("the input", columns, np.arange(len(rows)))


def _arrange(origin: str, array: npz.Array, layout: Layout) -> Inputs:
    if not array.size or not array.ndim:
        raise InputError(f"{origin} holds no samples")
    if array.size == prod(layout.shape) and len(array) > 1:
        array = array[None]  # one sample, without an axis for the batch
    inputs = npz.reshape_samples(origin, npz.checked_numbers(origin, array), layout.shape)
    if layout.full_depth and array.dtype == np.uint16:  # as an image file is read
        return inputs.astype(np.float32) / np.float32(257)
    if layout.kind == "images" and array.dtype.kind == "f" and 0 < array.max() <= 1:
        raise InputError(f"{origin} has pixels from 0 to 1, but the model takes them from 0 to 255")
    return inputs
