"""The ways in which tests damage a file."""

import pytest


def _zero(path, start, end):
    data = bytearray(path.read_bytes())
    first, last = int(start * len(data)), int(end * len(data))
    data[first:last] = bytes(last - first)
    path.write_bytes(data)


DAMAGES = {
    "missing": lambda path: path.unlink(),
    "empty": lambda path: path.write_bytes(b""),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "first half zeroed": lambda path: _zero(path, 0, 0.5),
    "second half zeroed": lambda path: _zero(path, 0.5, 1),
}
each_damage = pytest.mark.parametrize("damage", DAMAGES.values(), ids=DAMAGES)


def contents(folder):
    """Every file but the locks and SQLite's shared memory, which hold no data."""
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {
        path.relative_to(folder): path.read_bytes()
        for path in sorted(paths)
        if not path.name.startswith("lock") and not path.name.endswith("-shm")
    }
