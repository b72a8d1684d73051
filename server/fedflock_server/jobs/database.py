"""The format of `state/run.db`: its tables, how to read them, and how to tell they are intact."""

import json
import sqlite3
from pathlib import Path

from fedflock_common.errors import InputError
from fedflock_common.io.database import check_integrity, format_of
from fedflock_server.jobs.checkpoints import digest
from fedflock_server.state.run_state import RunState, restore_state

DATABASE = Path("state", "run.db")

MIGRATIONS = [
    """CREATE TABLE run (key TEXT PRIMARY KEY, value BLOB NOT NULL);
    CREATE TABLE rounds (task TEXT, round INTEGER, record TEXT NOT NULL, UNIQUE (task, round));""",
    # Each row sets the value at one path of the state, and rows apply in order. Format 1 held the
    # whole state as one value, which becomes the row for the root.
    """CREATE TABLE state (path TEXT PRIMARY KEY, value BLOB NOT NULL);
    INSERT INTO state SELECT '', value FROM run WHERE key = 'state';
    DELETE FROM run WHERE key = 'state';""",
    # A name is that of a checkpoint's file, or a key of the table `run`.
    "CREATE TABLE digests (name TEXT PRIMARY KEY, digest TEXT NOT NULL);",
]
"""Item N takes a database from format N to N + 1."""
FORMAT = len(MIGRATIONS)


def checked_format(database: sqlite3.Connection, path: Path) -> int:
    if (version := format_of(database)) > FORMAT:
        raise InputError(
            f"{path} has format {version}, and this fedflock reads up to {FORMAT}; upgrade fedflock"
        )
    return version


def read_state(database: sqlite3.Connection) -> RunState:
    """From a database of any known format. Raises ValueError if the state is damaged."""
    query = "SELECT path, value FROM state ORDER BY rowid"
    if format_of(database) == 1:
        query = "SELECT '', value FROM run WHERE key = 'state'"
    try:
        rows = database.execute(query)
        return restore_state((json.loads(f"[{path[:-1]}]"), value) for path, value in rows)
    except (LookupError, TypeError) as error:
        raise ValueError("a part of its state is missing") from error


def read_digests(database: sqlite3.Connection) -> dict[str, str]:
    has_table = format_of(database) >= 3
    return dict(database.execute("SELECT name, digest FROM digests")) if has_table else {}


def read_round_log(database: sqlite3.Connection) -> bytes:
    """The content of `rounds.jsonl`."""
    rows = database.execute("SELECT record FROM rounds ORDER BY rowid")
    return "".join(f"{record}\n" for (record,) in rows).encode()


def verified_rounds(database: sqlite3.Connection) -> dict[str, int]:
    """Read everything, and return the number of rounds of each task that has any.

    Raises sqlite3.Error or ValueError if anything is damaged. SQLite checks only its own
    structure, and not the values in it.
    """
    check_integrity(database)
    if not format_of(database):
        return {}
    rounds: dict[str, int] = {}
    for task, record in database.execute("SELECT task, record FROM rounds"):
        json.loads(record)
        rounds[task] = rounds.get(task, 0) + 1
    digests = read_digests(database)
    for key, value in database.execute("SELECT key, value FROM run"):
        if key in digests and digests[key] != digest(value):
            raise ValueError(f"its value `{key}` does not match its digest")
        if key in ("settings", "layouts"):  # an earlier format has no digests
            json.loads(value)
    tasks = read_state(database).tasks if rounds else {}
    if rounds != {name: task.rounds for name, task in tasks.items() if task.rounds}:
        raise ValueError("its state and its rounds disagree")
    return rounds
