"""Files that survive a crash whole, and folders that one process owns."""

import os
import sqlite3
from pathlib import Path


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    """Leave the old content or the new, never a part. If `durable`, also through a power cut."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)  # a leftover would keep its own mode
    try:
        with open(draft, "xb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable and os.name == "posix":
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def write_secret(path: Path, data: bytes) -> None:
    write_atomically(path, data, mode=0o600)


def try_lock(folder: Path) -> sqlite3.Connection | None:
    """Own `folder` until the result is closed or the process dies. None if another owns it."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    # SQLite's lock works on every system, and leaves nothing stale behind.
    lock = sqlite3.connect(folder / "lock", timeout=0, check_same_thread=False)
    try:
        lock.execute("PRAGMA journal_mode = OFF")
        lock.execute("BEGIN EXCLUSIVE")
    except sqlite3.OperationalError as error:
        lock.close()
        if "locked" in str(error):
            return None
        raise
    return lock
