import shutil
import threading
from contextlib import closing

import pytest

from fedflock_common.errors import FedflockError, InputError
from fedflock_server.fleet.access.keys import open_keys
from fedflock_server.jobs import backup
from fedflock_server.jobs.backup import back_up
from fedflock_server.jobs.store import Store
from tests.damage import DAMAGES, contents
from tests.server.jobs.store_writer import checkpoint, commits, write
from tests.server.jobs.test_store import assert_complete, rounds_held


def test_copies_taken_while_rounds_commit_all_resume(tmp_path):
    run, held, may_commit = tmp_path / "run", [], threading.Semaphore(0)
    first = threading.Event()

    def committed(_):
        first.set()
        may_commit.acquire()

    writer = threading.Thread(target=write, args=(run, 30, committed))
    writer.start()
    first.wait()
    try:
        for number in range(6):
            may_commit.release(4)
            held.append(back_up(run, tmp_path / f"copy-{number}"))
    finally:
        may_commit.release(30)
        writer.join()
    for number, rounds in enumerate(held):
        copy = tmp_path / f"copy-{number}"
        assert rounds_held(copy) == rounds < 30
        write(copy, 30)
        assert_complete(copy, 30)


def test_checkpoints_that_the_server_deletes_during_the_copy_are_still_in_it(tmp_path, monkeypatch):
    def commit_and_write_all(*arguments):
        for commit in commits(5)[1:]:
            store.commit(commit, checkpoint(commit.round.round))
        write_all(*arguments)

    write_all = backup._write_all
    monkeypatch.setattr(backup, "_write_all", commit_and_write_all)
    with closing(Store(tmp_path / "run")) as store:
        store.put("settings", b'{"seed": 0}')
        store.commit(commits(5)[0], checkpoint(1))
        assert back_up(tmp_path / "run", tmp_path / "copy") == 1
    assert (rounds_held(tmp_path / "run"), rounds_held(tmp_path / "copy")) == (5, 1)


@pytest.mark.parametrize("keys", ["run/state/keys", "elsewhere"])
def test_the_copy_admits_the_same_devices_and_keeps_its_secrets_private(tmp_path, keys):
    write(tmp_path / "run")
    with open_keys(tmp_path / keys) as old:
        old.registry.enrol(old.registry.invite(1, 60), bytes(range(16)), "pi")
        back_up(tmp_path / "run", tmp_path / "copy", tmp_path / keys if "/" not in keys else None)
    copied = tmp_path / "copy/state/keys"
    assert {path.stat().st_mode & 0o077 for path in [copied.parent, *copied.iterdir()]} == {0}
    with open_keys(copied) as new:
        assert new.registry.check("pi", bytes(range(16)))
        assert new.authority.certificate == old.authority.certificate


def test_nothing_is_overwritten_and_a_run_that_cannot_resume_leaves_no_copy(tmp_path):
    write(run := tmp_path / "run")
    back_up(run, tmp_path / "copy")
    before = contents(tmp_path / "copy")
    with pytest.raises(InputError, match="exists; name a new or empty folder"):
        back_up(run, tmp_path / "copy")
    assert contents(tmp_path / "copy") == before
    with pytest.raises(FedflockError, match="cannot copy"):
        back_up(run, run / "summary.json" / "copy")
    shutil.rmtree(tmp_path / "copy")
    for path in run.rglob("*.safetensors"):
        DAMAGES["second half zeroed"](path)
    with pytest.raises(InputError, match=f"no backup was made: cannot resume: {run}/state"):
        back_up(run, tmp_path / "copy")
    assert list(tmp_path.iterdir()) == [run]
