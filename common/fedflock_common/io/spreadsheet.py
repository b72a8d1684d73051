"""CSV that is safe to open in a spreadsheet."""

import csv
import io
from collections.abc import Iterable, Sequence
from decimal import Decimal

Cell = str | int | float | Decimal | None


def to_csv(rows: Iterable[Sequence[Cell]]) -> str:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_escape, row) for row in rows)
    return text.getvalue()


def _escape(cell: Cell) -> Cell:
    """Prefix text that a spreadsheet would run as a formula with a quote, and round floats."""
    if isinstance(cell, str):
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell
    return round(cell, 6) if isinstance(cell, float) else cell
