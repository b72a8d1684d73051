"""Atomic file writes and folder locks."""

import os
from contextlib import ExitStack
from pathlib import Path

from filelock import FileLock, Timeout


def write_atomically(path: Path, data: bytes, *, mode: int = 0o644, durable: bool = True) -> None:
    """Replace the file atomically. With `durable`, the new content also survives a power cut."""
    draft = path.with_name(f".{path.name}.draft")
    draft.unlink(missing_ok=True)  # a leftover file would keep its old permissions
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


def try_lock(folder: Path) -> ExitStack | None:
    """Lock `folder` until the result is closed or the process dies. Return None if it is locked."""
    folder.mkdir(parents=True, exist_ok=True, mode=0o700)
    lock = FileLock(folder / "lock.flock", timeout=0, mode=0o600, thread_local=False)
    with ExitStack() as held:
        try:
            held.enter_context(lock)
        except Timeout:
            return None
        # fedflock 0.1 holds a POSIX lock on `lock`, which flock does not see. Closing any
        # descriptor of that file drops a process's POSIX locks, so only the holder opens it.
        if os.name == "posix":
            legacy = held.enter_context((folder / "lock").open("ab"))
            try:
                os.lockf(legacy.fileno(), os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                return None
        return held.pop_all()
