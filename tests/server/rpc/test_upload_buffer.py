"""The files in which large updates wait are used again, and given back when a task ends."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from fedflock_common.tensors.weights import encode
from fedflock_common.wire.transfer import describe
from fedflock_server.rpc.upload_buffer import BufferFiles, UploadBuffer
from tests.server.rpc.harness import MEDIUM, ScriptedWorker, until, workflow

pytestmark = pytest.mark.skipif(not Path("/proc/self/fd").exists(), reason="it needs Linux")


def nameless_files(folder):
    found = 0
    for descriptor in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            target = str(descriptor.readlink())
            found += target.startswith(str(folder)) and target.endswith("(deleted)")
    return found


def spooled(files, value, size):
    weights = {"w": np.full(size, value, np.float32)}
    spool = UploadBuffer(describe(blob := encode(weights)), files, "none", weights)
    spool.add(0, blob)
    spool.check()
    return spool


def test_a_file_is_used_again_only_once_its_update_is_dropped_and_shows_nothing_of_it(tmp_path):
    files = BufferFiles(tmp_path)
    kept, dropped = spooled(files, 1, 400_000), spooled(files, 2, 500_000)
    del dropped
    shorter = spooled(files, 3, 300_000)

    assert nameless_files(tmp_path) == 2
    assert kept.read()["w"].tolist() == [1] * 400_000
    assert shorter.read()["w"].tolist() == [3] * 300_000


@pytest.mark.slow
async def test_files_do_not_grow_with_the_rounds_and_go_when_their_task_ends(field):
    settings = workflow(devices=2, max_rounds=12, deadline_s=60, codec="none", **MEDIUM)
    settings["tasks"]["next"] = workflow(max_rounds=13, after="task")["tasks"]["task"]
    await field.serve(settings)
    workers = [field.device(name, ScriptedWorker(free_rounds=11)).worker for name in "ab"]
    await until(lambda: len(field.rounds) == 11)
    assert 2 <= nameless_files(field.out) <= 4

    for worker in workers:
        worker.free_rounds = 12
    await until(lambda: len(field.rounds) == 24)
    assert nameless_files(field.out) == 0
