"""Parses the cells of a column into numbers and words, however the numbers were written."""

import math
import re
from array import array
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedflock_common.data.datasets.samples import Indices
from fedflock_common.data.own_data.limits import MAX_MAGNITUDE, MAX_NAME
from fedflock_common.data.own_data.names import format_number, merge, name_key, positions, tidy

Mark = Literal[".", ","]

# Among numbers these mean a missing value. Among words they are words: `none` is a valid class.
_NO_VALUE = re.compile(r"n/?a|nan|null|none|nil|[-\u2013\u2014?.]+|#[\w/]+[!?]?", re.IGNORECASE)
_AMBIGUOUS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")
# pandas has to be told the marks. Untold, it reads numbers as text in 184 of 232 files with them.
_NUMBER_FORMATS: dict[Mark, re.Pattern[str]] = {
    ".": re.compile(r"[+-]?(?=\.?\d)([1-9]\d{0,2}([, ']\d{3})+|\d*)(\.\d*)?([eE][+-]?\d+)?"),
    ",": re.compile(r"[+-]?(?=,?\d)([1-9]\d{0,2}([. ']\d{3})+|\d*)(,\d*)?([eE][+-]?\d+)?"),
}
# Typographic and full-width signs. NFKC normalisation would turn 10 squared into 102.
_PLAIN_SIGNS = str.maketrans("\u2212\uff0d\uff0e\uff0c\u2019\xa0\u202f\u2009", "--.,'   ")
# A column with more distinct words than this holds ids or free text, which are not stored.
_MAX_WORDS = 20_000
_OTHER_WORDS = "(other text)"


class AmbiguousNumberError(ValueError):
    """Raised for a cell such as 1,234 when the file does not show which decimal mark it uses."""

    def __init__(self, cell: str) -> None:
        super().__init__(
            f"the comma in {cell!r} may mark decimals or thousands; "
            "save the file with decimal points and no thousands separators"
        )
        self.cell = cell


def _readings(cell: str) -> dict[Mark, float]:
    """The cell's value under each decimal mark that it can have been written with."""
    text = cell.translate(_PLAIN_SIGNS).strip()
    marks = [mark for mark, pattern in _NUMBER_FORMATS.items() if pattern.fullmatch(text)]
    return {mark: float(re.sub(f"[^\\deE+{mark}-]", "", text).replace(",", ".")) for mark in marks}


def decimal_mark(cells: Iterable[str], default: Mark | None) -> Mark | None:
    """The one mark that the unambiguous cells use. None if they use both."""
    marks = {mark for found in map(_readings, cells) if len(found) == 1 for mark in found}
    return default if not marks else marks.pop() if len(marks) == 1 else None


@dataclass(frozen=True, eq=False)
class Column:
    """One column of a table, in which each cell is a number, a word or empty."""

    name: str
    numbers: NDArray[np.float64]
    """NaN where the cell is not a number."""
    codes: NDArray[np.int32] | None = None
    """Positions in `words`, and -1 where the cell is not a word."""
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
        """The rows that hold a word, other than a marker of a missing value such as `n/a`."""
        if self.codes is None:
            return np.empty(0, np.int64)
        is_text = np.array([*(not _NO_VALUE.fullmatch(word) for word in self.words), False])
        return np.flatnonzero(is_text[self.codes])

    def holds_numbers(self) -> bool:
        """Whether the column has at least as many numbers as words."""
        return int(np.count_nonzero(~np.isnan(self.numbers))) >= max(len(self.text_rows()), 1)

    def as_names(self) -> tuple[list[str], Indices]:
        """The distinct values as sorted names, and each row's position among them, or -1."""
        is_number = ~np.isnan(self.numbers)
        values, found = np.unique(self.numbers[is_number], return_inverse=True)
        spellings = [*self.words, *map(format_number, values)]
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
    """Builds a column from chunks of cells, so that a whole file is never in memory as strings."""

    def __init__(self, name: str, mark: Mark | None, all_words: bool = False) -> None:
        self.name, self._mark = name, mark
        self._most_words = math.inf if all_words else _MAX_WORDS
        self._numbers = array("d")
        self._codes: dict[int, NDArray[np.int32]] = {}  # by the first row of a chunk with words
        self._words: dict[str, int] = {}

    def add(self, cells: Sequence[str]) -> None:
        numbers, start = self._plain_numbers(cells), len(self._numbers)
        if numbers is None and len(self._words) > self._most_words:  # saves parsing every time
            numbers = np.full(len(cells), np.nan)
            self._codes[start] = np.full(len(cells), self._words[_OTHER_WORDS], np.int32)
        elif numbers is None:
            parsed = {cell: self._parse(cell) for cell in dict.fromkeys(cells)}
            numbers = np.array([parsed[cell][0] for cell in cells])
            self._codes[start] = np.array([parsed[cell][1] for cell in cells], np.int32)
        self._numbers.frombytes(numbers.tobytes())

    def finish(self) -> Column:
        if not self._words:
            return Column(self.name, np.asarray(self._numbers))
        codes = np.full(len(self._numbers), -1, np.int32)
        for start, chunk in self._codes.items():
            codes[start : start + len(chunk)] = chunk
        return Column(self.name, np.asarray(self._numbers), codes, list(self._words))

    def _plain_numbers(self, cells: Sequence[str]) -> NDArray[np.float64] | None:
        """Let numpy parse a chunk that holds only plain numbers, which is many times faster."""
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
        """Return the cell's number or NaN, and the code of its word or -1."""
        if self._mark is None and _AMBIGUOUS.fullmatch(cell.strip()):
            raise AmbiguousNumberError(cell)
        values = _readings(cell)
        number = values.get(self._mark or ".", next(iter(values.values()), math.nan))
        if abs(number) <= MAX_MAGNITUDE:
            return number, -1
        if (word := tidy(cell)[: MAX_NAME + 1]).lower() in ("", "nan"):
            return math.nan, -1
        if len(self._words) >= self._most_words and word not in self._words:
            word = _OTHER_WORDS
        return math.nan, self._words.setdefault(word, len(self._words))


def parse_column(name: str, cells: Sequence[str], all_words: bool = False) -> Column:
    """Parse cells that do not come from a CSV file. Their decimal mark is the point."""
    builder = ColumnBuilder(name, ".", all_words)
    builder.add(cells)
    return builder.finish()
