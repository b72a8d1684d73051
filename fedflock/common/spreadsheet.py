"""CSV that is safe to open in a spreadsheet."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

Cell = str | int | float | None

_NUMBER = re.compile(r"[+-]\d+(\.\d+)?(e[+-]?\d+)?")


def to_csv(rows: Iterable[Sequence[Cell]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return text.getvalue()


def _inert(cell: Cell) -> Cell:
    """A spreadsheet would run a text that starts like a formula."""
    if isinstance(cell, str):
        is_formula = cell.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(cell)
        return f"'{cell}" if is_formula else cell
    return round(cell, 6) if isinstance(cell, float) else cell
