"""Splits a table in text into rows, however it was saved.

charset-normalizer finds the encoding, CleverCSV finds the separator, and `csv` splits the rows.
"""

import csv
import io
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path

from fedflock_common.data.own_data import limits
from fedflock_common.data.own_data.names import name_key, positions
from fedflock_common.data.own_data.table_files.containers import (
    Format,
    decompressed,
    reporting_damage,
)
from fedflock_common.data.own_data.table_files.grid import Request
from fedflock_common.data.own_data.table_files.header import MAX_TITLE_ROWS, Dialect, Row
from fedflock_common.data.own_data.table_files.rows import RowGrid
from fedflock_common.errors import InputError, require_extra

_SEPARATORS = ",;\t|"
_BLOCK_BYTES = 1 << 20
_QUOTED_OR_DECIMAL = re.compile(r'"[^"]*"|(?<!\S)[+-]?\d+,\d+([eE][+-]?\d+)?(?!\S)')
# In a table that spaces separate, these spaces are inside a cell.
_DATE_AND_TIME = re.compile(r"(?<!\S)\d{1,4}[-/.]\d\d?[-/.]\d{1,4} \d\d?:\d\d\S*( [AP]M\b)?")
_UNIT = re.compile(r"\(.*\)|\[.*\]")


@contextmanager
def open_text(path: Path, format: Format, request: Request) -> Iterator[RowGrid]:
    require_extra("datasets", "clevercsv", "charset_normalizer")
    from charset_normalizer import from_bytes

    # These options choose by validity, not by appearance. The defaults misread 227 of 1,089 files.
    allowed, sample = ["utf_8", "utf_16", request.encoding], _telling_bytes(path, format)
    match = from_bytes(sample, 1, 1, threshold=math.inf, cp_isolation=allowed).best()
    if match is None:
        raise InputError(
            f"{path} is not text in UTF-8, UTF-16 or {request.encoding}; save it as CSV UTF-8, "
            "or name its `encoding` in the workflow"
        )
    with decompressed(path, format) as binary:
        file = io.TextIOWrapper(binary, match.encoding.replace("utf_8", "utf_8_sig"), newline="")
        lines = _lines(path, file)
        top = list(islice(lines, 3 * MAX_TITLE_ROWS))
        shown = [line for line in "".join(top)[: 1 << 18].splitlines() if line.strip()]
        separator = _separator(shown, request.expected if request.header is True else ())
        if separator == " ":
            rows = _spaced_rows(path, chain(top, lines), request, shown)
        else:
            rows = _rows(path, chain(top, lines), separator)
        is_quoted = bool(shown) and shown[-1].lstrip().startswith('"')
        del top, shown
        yield RowGrid(str(path), rows, request, Dialect(separator, is_quoted))


def _telling_bytes(path: Path, format: Format) -> bytes:
    """The first block that is not ASCII, or else the first. The file's size is checked too."""
    too_large = InputError(f"{path} holds more than {limits.MAX_TABLE_BYTES >> 30} GiB of text")
    if path.stat().st_size > limits.MAX_TABLE_BYTES:
        raise too_large
    with decompressed(path, format) as file, reporting_damage(path):
        sample, size = b"", 0
        while block := file.read(_BLOCK_BYTES):
            if (size := size + len(block)) > limits.MAX_TABLE_BYTES:
                raise too_large
            if not sample or (sample.isascii() and not block.isascii()):
                for _ in range(1000):  # end between characters, and at an even length for UTF-16
                    block += file.read(2) if block[-1] > 127 else b""
                sample = block
    return sample


def _lines(path: Path, file: io.TextIOWrapper) -> Iterator[str]:
    """A power cut can leave NUL bytes in a log."""
    try:
        while line := file.readline(limits.MAX_LINE + 1):
            if len(line := line.replace("\0", "")) > limits.MAX_LINE:
                raise InputError(f"{path} has a line of over {limits.MAX_LINE:,} characters")
            yield line
    except UnicodeError as error:
        raise InputError(f"{path} mixes encodings ({error}); save it as CSV UTF-8") from None


def _separator(lines: list[str], expected: Sequence[str]) -> str:
    from clevercsv import Detector

    wanted = positions(expected)

    def isolates_a_name(separator: str) -> bool:
        cells = (cell for line in lines if separator in line for cell in line.split(separator))
        return any(name_key(cell.strip('" \t')) in wanted for cell in cells)

    # Given all four separators, CleverCSV misreads 58 of 898 short files with decimal commas.
    candidates = list(filter(isolates_a_name, _SEPARATORS))
    is_one_column = any(name_key(line.strip('" ')) in wanted for line in lines[:MAX_TITLE_ROWS])
    is_named = not candidates and isolates_a_name(" ")
    if (is_named or not is_one_column) and _is_spaced(lines, allow_tabs=is_named):
        return " "
    # Cells are shortened, since CleverCSV takes up to 13 s for ten cells of 4,000 characters.
    sample = re.sub(r'([^,;\t|"\n]{24})[^,;\t|"\n]+', r"\1", "\n".join(lines)[: 1 << 16])
    candidates = candidates or list(_SEPARATORS)
    dialect = Detector().detect(sample, delimiters=candidates)
    return str(dialect.delimiter) if dialect and dialect.delimiter else candidates[0]


def _is_spaced(lines: list[str], allow_tabs: bool) -> bool:
    """Whether most of the last lines have cells with spaces between, and no other separator."""
    others = set(_SEPARATORS) - set("\t" * allow_tabs)
    data = [line for line in lines if not line.startswith(("#", "%"))]
    last = [_QUOTED_OR_DECIMAL.sub("0", line) for line in data[len(data) // 2 :][-20:]]
    return 2 * sum(len(line.split()) > 1 and others.isdisjoint(line) for line in last) > len(last)


def _rows(path: Path, lines: Iterable[str], separator: str) -> Iterator[Row]:
    """Yield the rows that are not empty."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f"{path}, row {number}: {error}; look for a stray quote") from None


def _spaced_rows(
    path: Path, lines: Iterable[str], request: Request, shown: list[str]
) -> Iterator[Row]:
    """A unit stays with its name, and a time with its date unless each has a name of its own."""
    wanted = positions(request.expected)

    def split(lines: Iterable[str], join_times: bool) -> Iterator[Row]:
        plain = (line.replace("\t", " ").strip() + "\n" for line in lines)
        if join_times:
            plain = (_DATE_AND_TIME.sub(r'"\g<0>"', line) for line in plain)
        for number, cells in _rows(path, plain, " "):
            if number <= MAX_TITLE_ROWS and not wanted.keys().isdisjoint(map(name_key, cells)):
                cells = _with_units(cells)
            yield number, cells

    plain = [line for line in shown if not line.count('"') % 2]
    names = request.header if not isinstance(request.header, bool) else None
    headers = (c for _, c in split(plain, False) if not wanted.keys().isdisjoint(map(name_key, c)))
    width = len([name for name in names or max(headers, key=len, default=()) if name not in "#%"])
    joined = (len(cells) for _, cells in split(plain[-3:], True))
    return split(lines, width in joined and any(map(_DATE_AND_TIME.search, plain[-3:])))


def _with_units(cells: list[str]) -> list[str]:
    names = cells[:1]
    for cell in cells[1:]:
        names[-1:] = [f"{names[-1]} {cell}"] if _UNIT.fullmatch(cell) else [names[-1], cell]
    return names
