"""Notices and errors on the terminal. They may quote users and devices, so all is escaped."""

import json
import logging
import sys
from datetime import datetime, timezone

from fedflock_common.io.text import printable


class _Lines(logging.Handler):
    as_json = False

    def emit(self, record: logging.LogRecord) -> None:
        if self.as_json:
            more = {"summary": record.summary} if hasattr(record, "summary") else {}
            line = _json_line(record.levelname.lower(), record.getMessage(), **more)
        else:
            prefix = "warning: " if record.levelno >= logging.WARNING else ""
            line = prefix + printable(record.getMessage(), 2000)
        try:
            # Looked up each time: a live view replaces sys.stdout, to print above itself.
            print(line, file=sys.stdout, flush=True)
        except OSError:
            logging.getLogger("fedflock").setLevel(logging.CRITICAL)  # the reader has gone


_LINES = _Lines()


def _json_line(level: str, message: str, **more: object) -> str:
    time = datetime.now(timezone.utc).isoformat(timespec="milliseconds")
    return json.dumps({"time": time, "level": level, "message": message[:2000], **more})


def ask_for_json_logs(wanted: bool) -> bool:
    _LINES.as_json = wanted
    return wanted


def json_logs() -> bool:
    return _LINES.as_json


def show_notices() -> None:
    log = logging.getLogger("fedflock")
    log.addHandler(_LINES)
    log.setLevel(logging.INFO)
    log.propagate = False


def report_error(error: Exception) -> None:
    for line in str(error).splitlines():
        text = _json_line("error", line) if json_logs() else f"error: {printable(line, 2000)}"
        print(text, file=sys.stderr)


def print_table(header: list[str], rows: list[list[str]]) -> None:
    """Plain columns, the same in a terminal and in a pipe."""
    cells = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def figure(value: float | None, pattern: str = ".3f") -> str:
    return "-" if value is None else format(value, pattern)
