"""Opens, checks and copies SQLite databases.

They use a rollback journal. A write-ahead log would keep committed work outside the database's own
file, where a copy misses it, and needs shared memory, which network file systems lack.
"""

import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

_LOCK_WAIT_S = 300
"""A commit waits for readers, and a backup reads the whole database."""


def connect(path: Path) -> sqlite3.Connection:
    """Open for writing, from any thread. A commit that has returned survives a power cut."""
    database = sqlite3.connect(path, timeout=_LOCK_WAIT_S, check_same_thread=False)
    try:
        database.execute("PRAGMA synchronous = FULL")
        database.execute("PRAGMA fullfsync = ON")  # for macOS
        # A database of release 0.1.0 cannot leave its write-ahead log while another process reads.
        with suppress(sqlite3.OperationalError):
            database.execute("PRAGMA journal_mode = TRUNCATE")
    except BaseException:
        database.close()
        raise
    return database


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Read one committed state of a database that another process may be writing.

    Raises sqlite3.Error. It changes nothing, except to roll back a commit that was interrupted.
    """
    if not has_content(path):  # SQLite would take it for new, and delete its log
        raise sqlite3.DatabaseError("it is empty" if path.exists() else "it is missing")
    if has_content(path.with_name(f"{path.name}-journal")) and os.access(path, os.W_OK):
        mode = "mode=rw"
    else:
        mode = "immutable=1" if _has_closed_log(path) else "mode=ro"
    uri = f"{path.resolve().as_uri()}?{mode}"
    with closing(sqlite3.connect(uri, timeout=_LOCK_WAIT_S, uri=True)) as database:
        database.execute("BEGIN")
        database.execute("SELECT count(*) FROM sqlite_master").fetchall()  # takes the lock
        yield database


def check_integrity(database: sqlite3.Connection) -> None:
    """Raise sqlite3.DatabaseError unless every page and index is well formed."""
    (result,) = database.execute("PRAGMA integrity_check(1)").fetchone()
    if result != "ok":
        raise sqlite3.DatabaseError(result.splitlines()[-1])


def format_of(database: sqlite3.Connection) -> int:
    """0 for a database that has no tables yet."""
    version: int = database.execute("PRAGMA user_version").fetchone()[0]
    return version


def copy_database(source: sqlite3.Connection, target: Path) -> None:
    target.touch(mode=0o600)
    with closing(connect(target)) as copy:
        source.backup(copy)


def has_content(path: Path) -> bool:
    return path.is_file() and path.stat().st_size > 0


def _has_closed_log(path: Path) -> bool:
    """Then nobody is writing, and SQLite must not create the log: it may lack the right."""
    with path.open("rb") as file:
        uses_log = file.read(19)[18:] == b"\x02"
    return uses_log and not path.with_name(f"{path.name}-wal").exists()
