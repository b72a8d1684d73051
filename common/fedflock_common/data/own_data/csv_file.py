"""Reads a CSV or TSV file into a table, however it was saved.

charset-normalizer finds the encoding, CleverCSV finds the separator, and `csv` splits the rows.
"""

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
from fedflock_common.data.own_data.cells import AmbiguousNumberError, ColumnBuilder, decimal_mark
from fedflock_common.data.own_data.names import listing, name_key, positions, tidy
from fedflock_common.data.own_data.table import Table
from fedflock_common.errors import InputError, require_extra
from fedflock_common.io.text import count

log = logging.getLogger("fedflock")

Row = tuple[int, list[str]]  # its number in the file, and its cells

_SEPARATORS = ",;\t|"
_MAX_TITLE_ROWS = 100


def read_labelled(
    path: Path, labels: Sequence[str], encoding: str, ignore: Iterable[str], split_by: str = ""
) -> Table:
    """Read the rows that have a label. Its column is the first of `labels` that the file has.

    The column `split_by` is read even if it is ignored, and all of its words are kept.
    """
    with _open(path, encoding) as file:
        reader = _TableReader(path, file, labels)
        label = next((key for key in map(name_key, labels) if key in reader.places), None)
        if label is None:
            raise InputError(
                f"{path} has no label column {labels[0]!r}; it has {reader.names}. "
                "Name the column to predict with `label` in the workflow"
            )
        ignored = positions(ignore).keys() - {label, name_key(split_by)}
        keys = [key for key in reader.places if key not in ignored]
        return reader.read(
            keys, _with_label(path, reader.rows, reader.places[label]), name_key(split_by)
        )


def read_columns(path: Path, columns: Sequence[str], encoding: str) -> Table:
    """Read the given columns of every row."""
    with _open(path, encoding) as file:
        reader = _TableReader(path, file, columns)
        if missing := [name for name in columns if name_key(name) not in reader.places]:
            raise InputError(f"{path} has no column {listing(missing)}; it has {reader.names}")
        return reader.read(list(map(name_key, columns)), reader.rows)


def _open(path: Path, code_page: str) -> TextIO:
    require_extra("datasets", "clevercsv", "charset_normalizer")
    from charset_normalizer import from_path

    if path.stat().st_size > limits.MAX_TABLE_BYTES:
        raise InputError(f"{path} is larger than {limits.MAX_TABLE_BYTES >> 30} GiB")
    # These options choose by validity, not by appearance. The defaults misread 227 of 1,089 files.
    allowed = ["utf_8", "utf_16", code_page]
    match = from_path(path, cp_isolation=allowed, steps=1, chunk_size=1, threshold=math.inf).best()
    if match is None:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or {code_page}; save it as CSV UTF-8, "
            "or name its `encoding` in the workflow"
        )
    return path.open(encoding=match.encoding.replace("utf_8", "utf_8_sig"), newline="")


class _TableReader:
    """Finds the header of an open CSV file, and reads the rows below it into columns."""

    def __init__(self, path: Path, file: TextIO, expected: Sequence[str]) -> None:
        separator = _separator(file, expected)
        rows = _rows(path, file, separator)
        if not (top := list(islice(rows, _MAX_TITLE_ROWS))):
            raise InputError(f"{path} is empty")
        (self._header_row, header), *top = top[_find_header(top, expected) :]
        if len(header) > limits.MAX_COLUMNS:
            raise InputError(f"{path} has more than {limits.MAX_COLUMNS:,} columns")
        self._path, self._header = path, [tidy(cell) for cell in header]
        self.names = listing(filter(None, self._header))
        self.places = {name_key(name): n for n, name in enumerate(self._header) if name}
        first_cells = islice(chain.from_iterable(cells for _, cells in top), 5000)
        self._mark = decimal_mark(first_cells, "," if separator == ";" else None)
        self.rows = _data_rows(path, chain(top, rows), list(map(name_key, self._header)))

    def read(self, keys: list[str], rows: Iterator[Row], whole: str = "") -> Table:
        self._check_names(set(keys))
        path, width = self._path, len(self._header)
        builders = {
            k: ColumnBuilder(self._header[self.places[k]], self._mark, k == whole) for k in keys
        }
        needed = max(self.places[key] for key in keys) + 1
        most = min(limits.MAX_SAMPLES, limits.MAX_CELLS // len(keys))
        numbers, total = [], 0
        while chunk := list(islice(rows, max(64, 100_000 // width))):
            if (total := total + len(chunk)) > most:
                raise InputError(f"{path} has more than {most:,} rows of this width")
            for number, cells in chunk:
                if len(cells) < needed or "".join(cells[width:]).strip():
                    raise InputError(
                        f"{path}, row {number}: {count(len(cells), 'cell')}, but the header in "
                        f"row {self._header_row} has {width}; look for a lost or unquoted separator"
                    )
            numbers.append(np.array([number for number, _ in chunk]))
            columns = list(zip(*(cells for _, cells in chunk), strict=False))
            for key, builder in builders.items():
                try:
                    builder.add(column := columns[self.places[key]])
                except AmbiguousNumberError as error:
                    where = f"row {chunk[column.index(error.cell)][0]}, column {builder.name!r}"
                    raise InputError(f"{path}, {where}: {error}") from None
        if not total:
            raise InputError(f"{path} has no rows of data below its header")
        return Table(str(path), {k: b.finish() for k, b in builders.items()}, np.hstack(numbers))

    def _check_names(self, keys: set[str]) -> None:
        for place, name in enumerate(self._header):
            if name and name_key(name) in keys:
                where = f"{self._path}, row {self._header_row}, column {place + 1}"
                if len(name) > limits.MAX_NAME:
                    raise InputError(f"{where}: a name may be {limits.MAX_NAME} characters long")
                if (twin := self.places[name_key(name)]) != place:
                    raise InputError(f"{where}: {name!r} also names column {twin + 1}; rename one")


def _separator(file: TextIO, expected: Sequence[str]) -> str:
    from clevercsv import Detector

    sample = file.read(1 << 16).replace("\0", "")
    file.seek(0)
    lines = [line for line in sample.splitlines() if line.strip()][: 3 * _MAX_TITLE_ROWS]
    wanted = positions(expected)

    def isolates_a_name(separator: str) -> bool:
        cells = (cell for line in lines if separator in line for cell in line.split(separator))
        return any(name_key(cell.strip('" ')) in wanted for cell in cells)

    # Given all four separators, CleverCSV misreads 58 of 898 short files with decimal commas.
    candidates = list(filter(isolates_a_name, _SEPARATORS)) or list(_SEPARATORS)
    # Cells are shortened, since CleverCSV takes up to 13 s for ten cells of 4,000 characters.
    sample = re.sub(r'([^,;\t|"\n]{24})[^,;\t|"\n]+', r"\1", "\n".join(lines))
    dialect = Detector().detect(sample, delimiters=candidates)
    return str(dialect.delimiter) if dialect and dialect.delimiter else candidates[0]


def _rows(path: Path, file: TextIO, separator: str) -> Iterator[Row]:
    """Yield the rows that are not empty. A power cut can leave NUL bytes in a log."""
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
    """The first row with a quarter of the expected names. A row of several cells is preferred."""
    # pandas takes the first row as the header, which misread 245 of 245 titled files.
    wanted = positions(expected).keys()
    enough, scores = len(wanted) // 4 + 1, []
    for _, cells in top:
        names = [cell for cell in cells[: limits.MAX_COLUMNS + 1] if cell.strip()]
        scores.append((min(len(wanted & set(map(name_key, names))), enough), len(names) > 1))
        if scores[-1] == (enough, True):
            break
    return scores.index(max(scores))


def _data_rows(path: Path, rows: Iterator[Row], header: list[str]) -> Iterator[Row]:
    """Leave out a repeated header and a last row of totals, which the libraries read as samples."""
    place = next((n for n, key in enumerate(header) if key), 0)
    before, last = None, None
    for number, cells in rows:
        is_like_header = len(cells) == len(header) and name_key(cells[place]) == header[place]
        if not (is_like_header and list(map(name_key, cells)) == header):
            if last:
                yield last
            before, last = last, (number, cells)
    if before and last and _is_total(last) and not _is_total(before):
        log.warning("%s: row %d holds totals, and is left out", path, last[0])
    elif last:
        yield last


def _is_total(row: Row) -> bool:
    return name_key(row[1][0]).rstrip(":") in ("total", "totals", "sum", "grandtotal")


def _with_label(path: Path, rows: Iterator[Row], place: int) -> Iterator[Row]:
    """Leaving out rows without a label also removes a row of units, a note or a truncated line."""
    dropped, first = 0, 0
    for number, cells in rows:
        if place < len(cells) and cells[place].strip():
            yield number, cells
        else:
            dropped, first = dropped + 1, first or number
    if dropped:
        message = "%s: left out %s without a label, the first being row %d"
        log.warning(message, path, count(dropped, "row"), first)
