"""Notices and errors on the terminal. They may quote users and devices, so all is escaped."""

import logging
import sys

from fedflock.common.text import printable


class _Lines(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            # Looked up each time: a live view replaces sys.stdout, to print above itself.
            print(prefix + printable(record.getMessage(), 2000), file=sys.stdout, flush=True)
        except OSError:
            logging.getLogger("fedflock").setLevel(logging.CRITICAL)  # the reader has gone


def show_notices() -> None:
    log = logging.getLogger("fedflock")
    log.addHandler(_Lines())
    log.setLevel(logging.INFO)
    log.propagate = False


def report_error(error: Exception) -> None:
    for line in str(error).splitlines():
        print(f"error: {printable(line, 2000)}", file=sys.stderr)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Plain columns, the same in a terminal and in a pipe."""
    cells = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def figure(value: float | None, pattern: str = ".3f") -> str:
    return "-" if value is None else format(value, pattern)
