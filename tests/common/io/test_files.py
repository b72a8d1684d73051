import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import pytest

from fedflock_common.io.files import try_lock, write_atomically, write_secret

HOLDERS = {
    "current": """
import pathlib, sys
from fedflock_common.io.files import try_lock
lock = try_lock(pathlib.Path(sys.argv[1]))
print("held" if lock else "database is locked", flush=True)
sys.stdin.read()
""",
    "fedflock 0.1": """
import sqlite3, sys
lock = sqlite3.connect(sys.argv[1] + "/lock", timeout=0)
try:
    lock.execute("PRAGMA journal_mode = OFF")
    lock.execute("BEGIN EXCLUSIVE")
    print("held", flush=True)
except sqlite3.OperationalError as error:
    print(error, flush=True)
sys.stdin.read()
""",
}


@contextmanager
def other_process(version, folder):
    """Yields the outcome of another process's attempt to lock `folder`, and then kills it."""
    command = [sys.executable, "-c", HOLDERS[version], folder]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, **pipes, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.kill()


def test_a_write_that_fails_leaves_the_old_content_and_no_draft(tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError("the disk is gone")

    write_atomically(tmp_path / "file", b"old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="gone"):
        write_atomically(tmp_path / "file", b"new")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"old"}


def test_a_secret_is_private_whatever_lay_there_before(tmp_path):
    for name in ("key", ".key.draft"):
        write_atomically(tmp_path / name, b"public", mode=0o666)
    write_secret(tmp_path / "key", b"secret")
    assert (tmp_path / "key").stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "key").read_bytes() == b"secret"


def test_a_folder_has_one_owner_at_a_time(tmp_path):
    first = try_lock(tmp_path / "new")
    assert try_lock(tmp_path / "new") is None
    first.close()
    try_lock(tmp_path / "new").close()


def test_another_thread_can_release_the_lock(tmp_path):
    lock = try_lock(tmp_path)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lock.close).result()
    try_lock(tmp_path).close()


@pytest.mark.parametrize("version", HOLDERS)
def test_another_process_holds_the_lock_until_it_is_killed(tmp_path, version):
    with other_process(version, tmp_path) as outcome:
        assert outcome == "held"
        assert try_lock(tmp_path) is None
    try_lock(tmp_path).close()


@pytest.mark.parametrize("version", HOLDERS)
def test_another_process_is_excluded_until_the_lock_is_closed(tmp_path, version):
    with closing(try_lock(tmp_path)):
        assert try_lock(tmp_path) is None  # a failed attempt must not release the POSIX lock
        with other_process(version, tmp_path) as outcome:
            assert outcome == "database is locked"
    with other_process(version, tmp_path) as outcome:
        assert outcome == "held"


def test_on_macos_a_durable_write_also_flushes_the_drives_cache(tmp_path, monkeypatch):
    fcntl, calls = pytest.importorskip("fcntl"), []
    monkeypatch.setattr(sys, "platform", "darwin")
    monkeypatch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
    monkeypatch.setattr(fcntl, "fcntl", lambda _, command: calls.append(command))
    write_atomically(tmp_path / "file", b"new")
    assert calls == [51, 51]  # the file and its folder
