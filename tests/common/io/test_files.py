import os

import pytest

from fedflock_common.io.files import try_lock, write_atomically, write_secret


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
