import shutil
import sqlite3
from contextlib import closing

import pytest

from fedflock_common.io.database import connect, reading


@pytest.mark.parametrize("earlier_mode", ["DELETE", "WAL"])
def test_a_commit_is_in_the_one_file_and_needs_no_shared_memory(tmp_path, earlier_mode):
    with closing(sqlite3.connect(tmp_path / "db")) as earlier:
        earlier.executescript(f"PRAGMA journal_mode = {earlier_mode}; CREATE TABLE t (n)")
    with closing(connect(tmp_path / "db")) as database:
        database.executescript("INSERT INTO t VALUES (1)")
        assert database.execute("PRAGMA fullfsync").fetchone() == (1,)
        assert {path.name for path in tmp_path.iterdir()} == {"db", "db-journal"}
        shutil.copy(tmp_path / "db", tmp_path / "copy")
    with reading(tmp_path / "copy") as copy:
        assert copy.execute("SELECT n FROM t").fetchall() == [(1,)]


def test_a_reader_rolls_back_a_commit_that_was_interrupted(tmp_path):
    (live := tmp_path / "live").mkdir()
    with closing(connect(live / "db")) as database:
        database.executescript("CREATE TABLE t (n); INSERT INTO t VALUES (1); PRAGMA cache_size=1")
        database.executemany("INSERT INTO t VALUES (?)", [(bytes(4000),)] * 50)  # spills to disk
        shutil.copytree(live, tmp_path / "killed")
    with reading(tmp_path / "killed/db") as killed:
        assert killed.execute("SELECT n FROM t").fetchall() == [(1,)]
