"""A column's cells as numbers and words, whichever way the numbers were written."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedflock_common.data.datasets.samples import Indices
from fedflock_common.data.own_data.limits import MAX_MAGNITUDE, MAX_NAME
from fedflock_common.data.own_data.names import merge, name_key, positions, spell_number, tidy

Mark = Literal[".", ","]

# Among numbers these mean "no value". Among words they are words: `none` is a fine class.
_NO_VALUE = re.compile(r"n/?a|nan|null|none|nil|[-\u2013\u2014?.]+|#[\w/]+[!?]?", re.IGNORECASE)
_EITHER = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
_WRITTEN: dict[Mark, re.Pattern[str]] = {
    ".": re.compile(r"[+-]?([1-9]\d{0,2}([, ']\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?([1-9]\d{0,2}([. ']\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?"),
}
# Typographic and full-width signs. Not NFKC, which would make 102 of 10 squared.
_PLAIN_SIGNS = str.maketrans("\u2212\uff0d\uff0e\uff0c\u2019\xa0\u202f\u2009", "--.,'   ")
# Past this a column is ids or free text, and its words are not worth their memory.
_MAX_WORDS = 20_000
_OTHER_WORDS = "(other text)"


class AmbiguousNumberError(ValueError):
    def __init__(self, cell: str) -> None:
        super().__init__(
            f"the comma in {cell!r} may mark decimals or thousands; "
            "save the file with decimal points and no thousands separators"
        )
        self.cell = cell


def _readings(cell: str) -> dict[Mark, float]:
    """The cell's value under each decimal mark that it can have been written with."""
    text = cell.translate(_PLAIN_SIGNS).strip()
    values = {}
    for mark, pattern in _WRITTEN.items():
        if pattern.fullmatch(text):
            with suppress(ValueError):
                values[mark] = float(re.sub(f"[^\\deE+{mark}-]", "", text).replace(",", "."))
    return values


def decimal_mark(cells: Iterable[str], default: Mark | None) -> Mark | None:
    """The one mark that the unambiguous cells use. None if they use both."""
    marks = {mark for found in map(_readings, cells) if len(found) == 1 for mark in found}
    return default if not marks else marks.pop() if len(marks) == 1 else None


def _number(cell: str, mark: Mark | None) -> float:
    """NaN for a cell that is no usable number."""
    values = _readings(cell)
    if mark is None and "," in cell and _EITHER.fullmatch(cell.strip()):
        raise AmbiguousNumberError(cell)
    value = values.get(mark or ".", next(iter(values.values()), math.nan))
    return value if abs(value) <= MAX_MAGNITUDE else math.nan


@dataclass(frozen=True, eq=False)
class Column:
    """Each cell is a number, a word or empty."""

    name: str
    numbers: NDArray[np.float64]
    """NaN where the cell is no number."""
    codes: NDArray[np.int32] | None = None
    """Positions in `words`, and -1 where the cell is no word."""
    words: Sequence[str] = ()

    @classmethod
    def of_words(cls, name: str, cells: Sequence[str]) -> "Column":
        words, codes = np.unique(np.array(cells, object), return_inverse=True)
        tidied = [tidy(word) for word in words]
        codes[np.array([not word for word in tidied], bool)[codes]] = -1
        return cls(name, np.full(len(cells), np.nan), codes.astype(np.int32), tidied)

    def take(self, indices: Indices) -> "Column":
        codes = None if self.codes is None else self.codes[indices]
        return replace(self, numbers=self.numbers[indices], codes=codes)

    def word(self, row: int) -> str:
        assert self.codes is not None
        return self.words[int(self.codes[row])]

    def text_rows(self) -> Indices:
        """The rows of words, but for those like `n/a`."""
        if self.codes is None:
            return np.empty(0, np.int64)
        is_text = np.array([*(not _NO_VALUE.fullmatch(word) for word in self.words), False])
        return np.flatnonzero(is_text[self.codes])

    def holds_numbers(self) -> bool:
        """Whether numbers are at least as many as words."""
        return int(np.count_nonzero(~np.isnan(self.numbers))) >= max(len(self.text_rows()), 1)

    def as_names(self) -> tuple[list[str], Indices]:
        """The distinct values as sorted names, and each row's position among them, or -1."""
        is_number = ~np.isnan(self.numbers)
        values, found = np.unique(self.numbers[is_number], return_inverse=True)
        spellings = [*self.words, *map(spell_number, values)]
        rows = np.full(len(is_number), -1) if self.codes is None else self.codes.astype(np.int64)
        rows[is_number] = found + len(self.words)
        counts: Counter[str] = Counter()
        for code, times in zip(*np.unique(rows[rows >= 0], return_counts=True), strict=True):
            counts[spellings[code]] += int(times)
        names = list(merge(counts))
        place = positions(names)
        return names, np.array([*(place.get(name_key(s), -1) for s in spellings), -1])[rows]

    def matched(self, known: Sequence[str]) -> tuple[Indices, list[str]]:
        """Each row's position in `known`, or -1, and the names that are not known."""
        names, rows = self.as_names()
        place = positions(known)
        found = np.array([*(place.get(name_key(name), -1) for name in names), -1])
        return found[rows], [name for name, at in zip(names, found, strict=False) if at < 0]


class ColumnBuilder:
    """Takes cells a chunk at a time, so that a file's text is never in memory as strings."""

    def __init__(self, name: str, mark: Mark | None) -> None:
        self._name = name
        self._mark: Mark | None = mark
        self._numbers = [np.empty(0)]
        self._codes: dict[int, NDArray[np.int32]] = {}  # by the chunk's first row
        self._words: dict[str, int] = {}
        self._rows = 0

    def add(self, cells: Sequence[str]) -> None:
        numbers = self._plain_numbers(cells)
        if numbers is None and _OTHER_WORDS in self._words and len(self._words) > _MAX_WORDS:
            # A column of timestamps would otherwise take most of the time.
            numbers = np.full(len(cells), np.nan)
            self._codes[self._rows] = np.full(len(cells), self._words[_OTHER_WORDS], np.int32)
        elif numbers is None:
            parsed = {cell: self._parse(cell) for cell in dict.fromkeys(cells)}
            numbers = np.array([parsed[cell][0] for cell in cells])
            self._codes[self._rows] = np.array([parsed[cell][1] for cell in cells], np.int32)
        self._numbers.append(numbers)
        self._rows += len(cells)

    def finish(self) -> Column:
        numbers = np.concatenate(self._numbers)
        self._numbers.clear()
        if not self._words:
            return Column(self._name, numbers)
        codes = np.full(self._rows, -1, np.int32)
        for start, chunk in self._codes.items():
            codes[start : start + len(chunk)] = chunk
        return Column(self._name, numbers, codes, list(self._words))

    def _plain_numbers(self, cells: Sequence[str]) -> NDArray[np.float64] | None:
        """The usual case, many times faster than `_parse`."""
        joined = "".join(cells)
        if "_" in joined or (self._mark == "," and "." in joined):
            return None
        if self._mark == ",":
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            numbers = np.array([cell or "nan" for cell in cells], np.float64)
        except ValueError:
            return None
        return None if (np.abs(numbers) > MAX_MAGNITUDE).any() else numbers

    def _parse(self, cell: str) -> tuple[float, int]:
        number = _number(cell, self._mark)
        if not math.isnan(number) or (word := tidy(cell)[: MAX_NAME + 1]).lower() in ("", "nan"):
            return number, -1
        if len(self._words) >= _MAX_WORDS and word not in self._words:
            word = _OTHER_WORDS
        return number, self._words.setdefault(word, len(self._words))


def parse_column(name: str, cells: Sequence[str]) -> Column:
    """For cells that come from no file, and so have no decimal mark to go by."""
    builder = ColumnBuilder(name, ".")
    builder.add(cells)
    return builder.finish()
