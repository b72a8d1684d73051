"""Opens a user's labelled data: a table, an .npz file, a folder of images or a torch Dataset."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from fedflock_common.data.datasets.samples import Indices, Samples
from fedflock_common.data.own_data import arrays as npz
from fedflock_common.data.own_data.array_names import (
    LABEL_NAMES,
    Part,
    find_array,
    find_inputs,
    select_part,
)
from fedflock_common.data.own_data.arrays import Arrays
from fedflock_common.data.own_data.cells import Column, parse_column
from fedflock_common.data.own_data.class_moments import as_channels, class_moments, measured_rows
from fedflock_common.data.own_data.description import ClassMoments, Description, Moments
from fedflock_common.data.own_data.hashing import hash_names
from fedflock_common.data.own_data.images import IMAGE_SUFFIXES, Images, read_folder
from fedflock_common.data.own_data.layout import Layout
from fedflock_common.data.own_data.limits import MAX_CLASSES, MAX_NAME, MAX_SAMPLES
from fedflock_common.data.own_data.names import listing, name_key, positions
from fedflock_common.data.own_data.spec import OwnData
from fedflock_common.data.own_data.table import Table
from fedflock_common.data.own_data.table_files import read_labelled
from fedflock_common.data.own_data.times import read_times
from fedflock_common.data.own_data.torch_dataset import read_dataset
from fedflock_common.errors import InputError
from fedflock_common.io.text import count

log = logging.getLogger("fedflock")

_NO_LABEL = re.compile(r"n/?a|null|\?|#n/a|#[\w/]+[!?]", re.IGNORECASE)
_UNSUPPORTED = (
    *(".numbers", ".json", ".jsonl", ".h5", ".mat", ".rds", ".rdata", ".feather", ".arrow"),
    *(".tar", ".tgz", ".7z", ".pt", ".pth", ".pkl", ".py", ".heic", *IMAGE_SUFFIXES),
)


class NoKnownClassError(InputError):
    """Raised when a device's data holds none of the classes that the task predicts."""


@dataclass(frozen=True, eq=False)
class Source:
    """A user's labelled data on one device or on the server, whatever its file format."""

    inputs: Table | Arrays | Images
    labels: Column
    subjects: Indices | None
    """Whom each sample came from, if the workflow names a `subject` and the data has it."""
    spec: OwnData
    regression: bool
    split_keys: NDArray[Any] | None = None
    """Each sample's time or the hash of its group, if the workflow splits by one of these."""

    def __len__(self) -> int:
        return len(self.labels.numbers)

    @cached_property
    def strata(self) -> Indices:
        """Each sample's class, numbered by sorted name. For regression, its label's decile."""
        if not self.regression or not len(self):
            return self.labels.as_names()[1]
        edges = np.quantile(self.labels.numbers, np.arange(1, 10) / 10)
        return np.searchsorted(edges, self.labels.numbers).astype(np.int64)

    def take(self, indices: Indices) -> "Source":
        indices = np.asarray(indices, np.int64)
        inputs, labels = self.inputs.take(indices), self.labels.take(indices)
        subjects = None if self.subjects is None else self.subjects[indices]
        keys = None if self.split_keys is None else self.split_keys[indices]
        return Source(inputs, labels, subjects, self.spec, self.regression, keys)

    @property
    def classes(self) -> tuple[list[str], Indices]:
        """The names of the classes, and each sample's among them. A regression has one class."""
        return ([""], np.zeros(len(self), np.int64)) if self.regression else self.labels.as_names()

    def describe(self) -> Description:
        with as_input_errors(self.inputs.origin):
            described = self.inputs.describe(self.spec)
            fields = dict(described) | {"by_class": self._class_moments(described)}
            if self.regression:
                return Description(**fields | {"label": Moments.of(self.labels.numbers)})
            return Description(**fields | {"classes": self.labels.as_names()[0]})

    def _class_moments(self, described: Description) -> tuple[ClassMoments, ...]:
        inputs, (names, classes) = self.inputs, self.classes
        if isinstance(inputs, Images) or described.kind == "images" or not len(self):
            return ()
        rows = measured_rows(len(self), described.shape or [len(described.columns)])
        if isinstance(inputs, Table):
            parts = [np.zeros((len(rows), len(described.columns), 1))]
            measured = inputs.take(rows)
            for place, column in enumerate(described.columns):
                if column.content == "numbers":
                    parts[0][:, place, 0] = measured.column(column.name).numbers
        else:
            parts = [as_channels(inputs.inputs[rows])]
        if self.regression:
            parts.append(self.labels.numbers[rows, None, None])
        return class_moments(parts, classes[rows], names)

    def samples(self, layout: Layout) -> Samples:
        """Raises InputError if the data does not fit. Samples of unknown classes are left out."""
        inputs, origin = self.inputs.arrange(layout), self.inputs.origin
        if self.regression:
            values = (self.labels.numbers - layout.label_mean) / layout.label_deviation
            return Samples(inputs, values.astype(np.float32), layout.scaling)
        labels, unknown = self.labels.matched(layout.classes)
        samples = Samples(inputs, labels, layout.scaling)
        if not unknown:
            return samples
        known = np.flatnonzero(labels >= 0)
        if not len(known):
            held, wanted = listing(unknown), listing(layout.classes)
            message = f"{origin} holds only the classes {held}; the task's are {wanted}"
            raise NoKnownClassError(message)
        message = "%s: left out %s of classes that the task does not have: %s"
        log.warning(message, origin, count(len(self) - len(known), "sample"), listing(unknown))
        return samples.subset(known)


@contextmanager
def as_input_errors(origin: str) -> Iterator[None]:
    """Raise InputError for a file that cannot be opened, or for data that exceeds a limit."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or origin}: {error.strerror}") from error
    except ValidationError as error:
        raise InputError(f"{origin}: {first_error(error)}") from None


def first_error(error: ValidationError) -> str:
    fault = error.errors()[0]
    place = ".".join(map(str, fault["loc"]))
    return f"{place}: {fault['msg'].removeprefix('Value error, ')}".removeprefix(": ")


def check_table_path(path: Path) -> None:
    name = re.sub(r"\.(gz|bz2|xz|zst)$", "", path.name.lower())
    if name.endswith(_UNSUPPORTED):
        raise InputError(
            f"{path} is not a table, .npz file, folder of images or file.py:function; "
            "save a table as CSV, Parquet or .xlsx"
        )
    path.stat()  # so that a missing file is reported as that
    if not path.is_file():
        raise InputError(f"{path} is not a regular file")


def open_source(
    reference: str, folder: Path, spec: OwnData, regression: bool, part: Part = "train"
) -> Source:
    """Read what `reference` names, relative to `folder`. Raises InputError.

    `part` says which arrays to take from an .npz file that is already split.
    """
    path = folder / Path(reference).expanduser()
    inputs: Table | Arrays | Images
    subjects = keys = None
    with as_input_errors(str(path)):
        if re.search(r"\.py:\w+$", reference):
            inputs, labels, keys = read_dataset(reference, folder, spec)
        elif path.is_dir():
            inputs, names = read_folder(path)
            labels = (parse_column if regression else Column.of_words)("folder", names)
        elif path.suffix.lower() in (".npz", ".npy"):
            inputs, labels, subjects, keys = _read_npz(path, spec, part)
        else:
            inputs, labels, subjects, keys = _read_table(path, spec)
    subject_ids = None if subjects is None else subjects.as_names()[1]
    source = Source(inputs, labels.blanked(spec.missing), subject_ids, spec, regression)
    if spec.split in ("time", "group"):
        source = replace(source, split_keys=_split_keys(source, keys))
    source = _with_labels_only(source)
    if not regression:
        _check_classes(source)
    return source


def _split_keys(source: Source, column: Column | None) -> NDArray[Any]:
    inputs, spec = source.inputs, source.spec
    if isinstance(inputs, Images):
        if spec.split == "time":
            return inputs.name_ranks()
        column = Column.of_words("folder", inputs.subfolders())
    if column is None and spec.split == "time" and not spec.split_by:
        return np.arange(len(source), dtype=np.float64)
    if column is None:
        wanted = repr(spec.split_column) if spec.split_column else "that `split_by` names"
        raise InputError(
            f"{inputs.origin} has no column or array {wanted}, for `split: {spec.split}`"
        )
    if len(column.numbers) != len(source):
        raise InputError(f"{inputs.origin}: {column.name} must have one value for each sample")
    if spec.split == "group":
        return hash_names(column)
    rows, name = inputs.rows if isinstance(inputs, Table) else range(len(source)), column.name
    times = read_times(column, lambda row: f"{inputs.origin}, row {rows[row]}, column {name!r}")
    if missing := np.isnan(times).sum():
        log.warning("%s: %s without a time will train", inputs.origin, count(missing, "sample"))
    return times


def _read_table(path: Path, spec: OwnData) -> tuple[Table, Column, Column | None, Column | None]:
    check_table_path(path)
    table, labels = read_labelled(path, spec)
    # A file that holds only one subject's samples may lack this column.
    subjects = table.columns.get(name_key(spec.subject or ""))
    keys = table.columns.get(name_key(spec.split_column or ""))
    return table.without(labels.name, spec.subject, spec.split_by), labels, subjects, keys


def _read_npz(
    path: Path, spec: OwnData, part: Part
) -> tuple[Table | Arrays, Column, Column | None, Column | None]:
    origin = str(path)
    arrays = select_part(origin, npz.load_arrays(path), part, spec.label)
    # The workflow's `label` may be meant for other devices' tables.
    label = find_array(arrays, [spec.label or "y", *LABEL_NAMES])
    if label is None:
        raise InputError(
            f"{path} has no array of labels {spec.label or 'y'!r}; it has {listing(arrays)}. "
            "Save it as numpy.savez(file, x=samples, y=labels)"
        )
    classes = find_array(arrays, npz.CLASS_NAMES)
    names = arrays[classes] if classes and classes != label else None
    labels = npz.label_column(origin, label, arrays.pop(label), names)
    split_by = find_array(arrays, [spec.split_column] if spec.split_column else [])
    keys = npz.split_column(origin, split_by, arrays[split_by]) if split_by else None
    subject = find_array(arrays, [spec.subject] if spec.subject else [])
    subjects = npz.label_column(origin, subject, arrays.pop(subject)) if subject else None
    array = npz.without_codes(np.atleast_1d(find_inputs(origin, arrays)), spec.missing)
    if not array.size or len(array) > MAX_SAMPLES:
        raise InputError(f"{path} must hold from 1 to {MAX_SAMPLES:,} samples")
    for column in (labels, subjects):
        if column and (size := len(column.numbers)) != len(array):
            samples = count(len(array), "sample")
            raise InputError(f"{path} has {samples}, but {size} values in {column.name}")
    if table := npz.named_table(origin, arrays, array, spec.categories):
        keys = keys or table.columns.get(name_key(spec.split_column or ""))
        return table.without(*spec.ignore, spec.split_by), labels, subjects, keys
    return npz.as_arrays(origin, array, spec), labels, subjects, keys


def _with_labels_only(source: Source) -> Source:
    labels, origin = source.labels, source.inputs.origin
    text = labels.text_rows()
    if source.regression and len(text):
        advice = "a regression needs a number as every label"
        if isinstance(source.inputs, Table):
            source.inputs.numbers(labels, advice)
        raise InputError(f"{origin}: {labels.word(text[0])!r} is not a number; {advice}")
    has_label = ~np.isnan(labels.numbers)
    if not source.regression and labels.codes is not None:
        named = positions(source.spec.classes)
        is_class = [not _NO_LABEL.fullmatch(w) or name_key(w) in named for w in labels.words]
        has_label |= np.array([*is_class, False])[labels.codes]
    if not has_label.any():
        raise InputError(f"{origin}: no sample has a value in {labels.name!r}")
    if has_label.all():
        return source
    log.warning("%s: left out %s without a label", origin, count((~has_label).sum(), "sample"))
    return source.take(np.flatnonzero(has_label))


def _check_classes(source: Source) -> None:
    labels = source.labels
    where = f"{source.inputs.origin}: {labels.name!r}"
    values = np.unique(labels.numbers[~np.isnan(labels.numbers)])
    is_continuous = len(values) > (MAX_CLASSES if (values % 1 == 0).all() else 10)
    if isinstance(source.inputs, Table):  # whole numbers too, such as prices
        is_continuous |= len(values) > min(200, max(20, len(source) // 2))
    if is_continuous and (len(values) > MAX_CLASSES or not source.spec.classes):
        raise InputError(
            f"{where} holds {len(values):,} different numbers. To predict a number, give the "
            "task `loss: mse`; if they are classes, list them under `classes`"
        )
    names = labels.as_names()[0]
    if len(names) > MAX_CLASSES:
        raise InputError(f"{where} holds more than {MAX_CLASSES:,} classes; is it the label?")
    if long := [name for name in names if len(name) > MAX_NAME]:
        raise InputError(f"{where} holds {listing(long, 1)}, of over {MAX_NAME} characters")
