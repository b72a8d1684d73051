"""A CSV or TSV file as people save it, read into a table."""

import csv
import logging
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

import numpy as np

from fedflock_common.data.own_data import limits
from fedflock_common.data.own_data.cells import (
    AmbiguousNumberError,
    ColumnBuilder,
    Mark,
    decimal_mark,
)
from fedflock_common.data.own_data.names import listing, name_key, positions, tidy
from fedflock_common.data.own_data.table import Table
from fedflock_common.errors import InputError, require_extra
from fedflock_common.io.text import count

log = logging.getLogger("fedflock")

Row = tuple[int, list[str]]
"""A row's number in the file, and its cells."""

_SEPARATORS = ",;\t|"
_TITLE_ROWS = 100
_SNIFFED_CHARACTERS = 1 << 16
_LONG_CELL = re.compile(r'([^,;\t|"\r\n]{24})[^,;\t|"\r\n]+')
_CHUNK_CELLS = 100_000
_TOTALS = ("total", "totals", "sum", "grandtotal")


def read_labelled(path: Path, labels: Sequence[str], encoding: str, ignore: Iterable[str]) -> Table:
    """The rows that have a label. Its column is the first of `labels` that the header names."""
    with _open(path, encoding) as file:
        sheet = _Sheet(path, file, labels)
        label = next((key for key in map(name_key, labels) if key in sheet.places), None)
        if label is None:
            raise InputError(
                f"{path} has no label column {labels[0]!r}; it has {listing(sheet.names)}. "
                "Name the column to predict with `label` in the workflow"
            )
        ignored = positions(ignore).keys() - {label}
        keys = [key for key in sheet.places if key not in ignored]
        return sheet.table(keys, _labelled(path, sheet.rows, sheet.places[label]))


def read_columns(path: Path, columns: Sequence[str], encoding: str) -> Table:
    """Only `columns`, of every row."""
    with _open(path, encoding) as file:
        sheet = _Sheet(path, file, columns)
        if missing := [name for name in columns if name_key(name) not in sheet.places]:
            raise InputError(
                f"{path} has no column {listing(missing)}; it has {listing(sheet.names)}"
            )
        return sheet.table(list(map(name_key, columns)), sheet.rows)


def _open(path: Path, code_page: str) -> TextIO:
    require_extra("datasets", "clevercsv", "charset_normalizer")
    from charset_normalizer import from_path

    if path.stat().st_size > limits.MAX_TABLE_BYTES:
        raise InputError(f"{path} is larger than {limits.MAX_TABLE_BYTES >> 30} GiB")
    # Few candidates: among all code pages, two devices could guess differently at the same word.
    # With next to no text to judge by its looks, it takes UTF-8 whenever the file is valid in it.
    allowed = ["utf_8", "utf_16", code_page]
    match = from_path(path, cp_isolation=allowed, steps=1, chunk_size=1, threshold=math.inf).best()
    if match is None:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or {code_page}; save it as CSV UTF-8, "
            "or name its `encoding` in the workflow"
        )
    encoding = "utf_8_sig" if match.encoding == "utf_8" else match.encoding
    return path.open(encoding=encoding, newline="")


class _Sheet:
    """An open file, with its separator, header and decimal mark found."""

    def __init__(self, path: Path, file: TextIO, expected: Sequence[str]) -> None:
        self._path = path
        separator = _separator(file, expected)
        rows = _rows(path, file, separator)
        top = list(islice(rows, _TITLE_ROWS))
        if not top:
            raise InputError(f"{path} is empty")
        at = _find_header(top, expected)
        self._header_row, header = top[at]
        self._header = [tidy(cell) for cell in header]
        self.names = [name for name in self._header if name]
        self.places = {name_key(name): n for n, name in enumerate(self._header) if name}
        if len(header) > limits.MAX_COLUMNS:
            raise InputError(f"{path} has more than {limits.MAX_COLUMNS:,} columns")
        first = islice(chain.from_iterable(cells for _, cells in top[at + 1 :]), 5000)
        self._mark: Mark | None = decimal_mark(first, "," if separator == ";" else None)
        self.rows = self._data(chain(top[at + 1 :], rows))

    def table(self, keys: list[str], rows: Iterator[Row]) -> Table:
        self._check_names(set(keys))
        places = [self.places[key] for key in keys]
        builders = [ColumnBuilder(self._header[place], self._mark) for place in places]
        most = min(limits.MAX_SAMPLES, limits.MAX_CELLS // len(keys))
        numbers, total = [], 0
        while chunk := list(islice(rows, max(64, _CHUNK_CELLS // len(self._header)))):
            if (total := total + len(chunk)) > most:
                raise InputError(f"{self._path} has more than {most:,} rows of this width")
            self._check_widths(chunk, max(places) + 1)
            numbers.append(np.array([number for number, _ in chunk]))
            columns = list(zip(*(cells for _, cells in chunk), strict=False))
            for place, builder in zip(places, builders, strict=True):
                try:
                    builder.add(columns[place])
                except AmbiguousNumberError as error:
                    row = chunk[columns[place].index(error.cell)][0]
                    raise InputError(
                        f"{self._path}, row {row}, column {self._header[place]!r}: {error}"
                    ) from None
        if not total:
            raise InputError(f"{self._path} has no rows of data below its header")
        built = {key: builder.finish() for key, builder in zip(keys, builders, strict=True)}
        return Table(str(self._path), built, np.concatenate(numbers))

    def _data(self, rows: Iterator[Row]) -> Iterator[Row]:
        """Without the header, which a restarted logger writes again, or a last row of totals."""
        first, place = next(iter(self.places.items()), ("", 0))
        header = list(map(name_key, self._header))
        before, last = None, None
        for row in rows:
            cells = row[1]
            if cells[place:] and name_key(cells[place]) == first:  # noqa: SIM102
                if list(map(name_key, cells)) == header:
                    continue
            if last:
                yield last
            before, last = last, row
        if before and last and _is_total(last) and not _is_total(before):
            log.warning("%s: row %d holds totals, and is left out", self._path, last[0])
        elif last:
            yield last

    def _check_names(self, keys: set[str]) -> None:
        for place, name in enumerate(self._header):
            if not name or name_key(name) not in keys:
                continue
            where = f"{self._path}, row {self._header_row}, column {place + 1}"
            if len(name) > limits.MAX_NAME:
                raise InputError(f"{where}: a name may be {limits.MAX_NAME} characters long")
            if (twin := self.places[name_key(name)]) != place:
                raise InputError(f"{where}: {name!r} also names column {twin + 1}; rename one")

    def _check_widths(self, chunk: list[Row], least: int) -> None:
        width = len(self._header)
        for number, cells in chunk:
            if len(cells) < least or "".join(cells[width:]).strip():
                raise InputError(
                    f"{self._path}, row {number}: {count(len(cells), 'cell')}, but the header in "
                    f"row {self._header_row} has {width}; look for a lost or unquoted separator"
                )


def _separator(file: TextIO, expected: Sequence[str]) -> str:
    from clevercsv import Detector

    sample = file.read(_SNIFFED_CHARACTERS).replace("\0", "")
    file.seek(0)
    lines = [line for line in sample.splitlines() if line.strip()][: 3 * _TITLE_ROWS]
    wanted = positions(expected)

    def sets_a_name_apart(separator: str) -> bool:
        cells = (cell for line in lines if separator in line for cell in line.split(separator))
        return any(name_key(cell.strip('" ')) in wanted for cell in cells)

    # A few rows of decimal commas can look more regular than the separator. The names know better.
    candidates = list(filter(sets_a_name_apart, _SEPARATORS)) or list(_SEPARATORS)
    whole = lines[:-1] if len(lines) > 2 else lines  # the last may be cut short
    # The detector's time grows steeply with the length of a cell.
    dialect = Detector().detect(_LONG_CELL.sub(r"\1", "\n".join(whole)), delimiters=candidates)
    return str(dialect.delimiter) if dialect and dialect.delimiter else candidates[0]


def _rows(path: Path, file: TextIO, separator: str) -> Iterator[Row]:
    """The rows that are not empty."""
    lines = (line.replace("\0", "") for line in file)
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = reader.line_num + 1
    except (csv.Error, UnicodeError) as error:
        raise InputError(f"{path}, row {number}: {error}; look for a stray quote") from None


def _find_header(top: list[Row], expected: Sequence[str]) -> int:
    """The first row that names what is expected, rather than a title that happens to."""
    wanted = positions(expected).keys()
    best, best_score = 0, (0, False)
    for at, (_, cells) in enumerate(top):
        names = [cell for cell in cells[: limits.MAX_COLUMNS + 1] if cell.strip()]
        matches = len(wanted & set(map(name_key, names)))
        # A quarter of the names is enough, so that the others can be reported as missing.
        score = (min(matches, len(wanted) // 4 + 1), len(names) > 1)
        if score > best_score:
            best, best_score = at, score
        if score == (len(wanted) // 4 + 1, True):
            break
    return best


def _is_total(row: Row) -> bool:
    return name_key(row[1][0]).rstrip(":") in _TOTALS


def _labelled(path: Path, rows: Iterator[Row], place: int) -> Iterator[Row]:
    """Also drops what stands around the data: a row of units, a note, a line cut short."""
    dropped, first = 0, 0
    for number, cells in rows:
        if place < len(cells) and cells[place].strip():
            yield number, cells
        else:
            dropped, first = dropped + 1, first or number
    if dropped:
        log.warning(
            "%s: left out %s without a label, the first being row %d",
            *(path, count(dropped, "row"), first),
        )
