"""Describes the columns of a table, and encodes them as a model's inputs."""

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedflock_common.data.datasets.samples import Indices, Inputs
from fedflock_common.data.own_data.cells import Column
from fedflock_common.data.own_data.description import ColumnSummary, Description, Moments
from fedflock_common.data.own_data.hashing import Hashes, float_bits, hash_names, hash_rows
from fedflock_common.data.own_data.layout import Feature, Layout
from fedflock_common.data.own_data.limits import MAX_CATEGORIES, MAX_CELLS, MAX_NAME
from fedflock_common.data.own_data.names import listing, name_key, positions
from fedflock_common.data.own_data.spec import OwnData
from fedflock_common.errors import InputError

log = logging.getLogger("fedflock")

_ID_OR_TIME = re.compile(
    r"(.* )?(id|uuid|guid|timestamp|time stamp|date|datetime|date time)"
    r"|timestamp .*|(created|updated|recorded) at|(unix|epoch|utc) time|time (utc|s|ms)"
    r"|time|ts|index|idx|row|unnamed 0|"
)
_DATE_OR_TIME = re.compile(
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/. ](\d\d?|[^\W\d]{3,9})[-/. ]\d{2,4}\b|\d\d?:\d\d"
)


def _is_id_or_time(name: str) -> bool:
    """Only the column's name is used, so that every device decides the same."""
    words = re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))
    return bool(_ID_OR_TIME.fullmatch(" ".join(words).casefold()))


@dataclass(frozen=True, eq=False)
class Table:
    """Samples whose inputs are named columns, as in a CSV file."""

    origin: str
    columns: Mapping[str, Column]
    """Keyed by `name_key`, in the file's order."""
    rows: Indices
    """Each row's number, as an editor shows it."""

    def take(self, indices: Indices) -> "Table":
        columns = {key: column.take(indices) for key, column in self.columns.items()}
        return Table(self.origin, columns, self.rows[indices])

    def without(self, *names: str | None) -> "Table":
        gone = positions(name for name in names if name)
        return replace(self, columns={k: c for k, c in self.columns.items() if k not in gone})

    def numbers(self, column: Column, advice: str) -> NDArray[np.float64]:
        """Return the column's numbers. Raises InputError if it also holds text."""
        if len(text := column.text_rows()):
            raise InputError(
                f"{self.origin}, row {self.rows[text[0]]}, column {column.name!r}: "
                f"{column.word(text[0])[:60]!r} is no usable number; {advice}"
            )
        return column.numbers

    def describe(self, spec: OwnData) -> Description:
        chosen, named = positions(spec.columns), positions(spec.categories)
        summaries = tuple(
            _summarise(column, is_category=key in named)
            if key in chosen or key in named or not _is_id_or_time(column.name)
            else ColumnSummary(name=column.name, content="id or time")
            for key, column in self.columns.items()
            if key in chosen or not chosen
        )
        return Description(kind="table", samples=len(self.rows), columns=summaries)

    def arrange(self, layout: Layout) -> Inputs:
        layout.require(self.origin, "table")
        if missing := [f.name for f in layout.columns if name_key(f.name) not in self.columns]:
            present = listing(column.name for column in self.columns.values())
            raise InputError(f"{self.origin} has no column {listing(missing)}; it has {present}")
        width = len(layout.inputs)
        if len(self.rows) * width > MAX_CELLS:
            raise InputError(f"{self.origin} makes more than {MAX_CELLS:,} input values")
        inputs, end = np.empty((len(self.rows), width), np.float32), 0
        for feature in layout.columns:
            start, end = end, end + len(feature.inputs)
            inputs[:, start:end] = self._encode(feature)
        return inputs.reshape(-1, *layout.shape)

    def hashes(self, layout: Layout) -> Hashes:
        """Hash the cells that the model reads, whatever the order of the columns."""
        features = sorted(layout.columns, key=lambda feature: name_key(feature.name))
        cells = np.empty((len(self.rows), len(features)), "<u4")
        for place, feature in enumerate(features):
            column = self.columns[name_key(feature.name)]
            cells[:, place] = (
                hash_names(column) if feature.categories else float_bits(column.numbers)
            )
        return hash_rows(cells)

    def _encode(self, feature: Feature) -> NDArray[Any]:
        column = self.columns[name_key(feature.name)]
        if not feature.categories:
            advice = "correct or empty the cell, or list the column under `categories` or `ignore`"
            numbers = self.numbers(column, advice)
            if len(numbers) > 1 and np.isnan(numbers).all():
                log.warning("%s: column %r is empty, so its mean is used", self.origin, column.name)
            return numbers[:, None]
        found, unknown = column.matched(feature.categories)
        if unknown:
            message = "%s, column %r: the model does not know %s, and reads that as an empty cell"
            log.warning(message, self.origin, column.name, listing(unknown))
        return np.equal.outer(found, np.arange(len(feature.categories)))


def _summarise(column: Column, is_category: bool) -> ColumnSummary:
    if not is_category:
        if column.holds_numbers():
            moments = Moments.of(column.numbers)
            return ColumnSummary(name=column.name, content="numbers", moments=moments)
        if not len(column.text_rows()):
            return ColumnSummary(name=column.name, content="nothing")
    names, rows = column.as_names()
    # Values that rarely repeat are ids or notes, which must not be sent to the server.
    repeats = 2 * len(names) <= np.count_nonzero(rows >= 0)
    if (
        len(names) <= MAX_CATEGORIES
        and all(len(name) <= MAX_NAME for name in names)
        and (is_category or (repeats and not all(map(_DATE_OR_TIME.match, names))))
    ):
        return ColumnSummary(name=column.name, content="categories", categories=tuple(names))
    return ColumnSummary(name=column.name, content="text")
