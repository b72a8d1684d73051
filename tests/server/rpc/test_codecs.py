"""Codecs and sized work between real processes."""

import re

import pytest

from tests.processes import wait_for

pytestmark = pytest.mark.slow

TASK = {"dataset": "digits", "model": "mlp", "selector": "random", "max_rounds": 6}


@pytest.mark.parametrize(("codec", "up", "down"), [("16bit", 0.56, 0.56), ("topk", 0.11, 0.25)])
def test_a_codec_learns_with_fewer_bytes(terminals, codec, up, down):
    terminals.workflow({"fleet": {"devices": 2}, "tasks": {"task": TASK | {"codec": codec}}})
    server = terminals.server()
    for name in "ab":
        terminals.client(name)
    assert server.wait() == 0
    size = (terminals.folder / "out/models/task.safetensors").stat().st_size
    last = terminals.rounds()[-1]
    assert last["validation_accuracy"] > 0.85
    for device in last["devices"]:
        assert (device["codec"], device["outcome"]) == (codec, "accepted")
        assert device["bytes_up"] < up * size
        assert device["bytes_down"] < down * size


def test_a_device_wants_room_for_the_model_unpacked(terminals):
    (terminals.folder / "wide.py").write_text(
        "from torch.nn import Flatten, Linear, Sequential\n"
        "def build(shape, n): return Sequential(Flatten(), Linear(64, 10_000), Linear(10_000, n))"
    )
    task = TASK | {"model": "wide.py:build", "codec": "8bit"}  # 3 MB, and a quarter of that packed
    terminals.workflow({"fleet": {"devices": 1}, "tasks": {"task": task}})
    server = terminals.server()
    terminals.client("a", "--model", "wide.py:build", "--min-memory", 10**9)
    wait_for(lambda: re.search(r"and wants \d+", server.output), server)
    assert f"and wants {10**9 + 3 * 3}" in server.output


def test_adaptive_with_top_k_outlives_a_restart_of_either_end(terminals):
    task = TASK | {"selector": "adaptive", "codec": "topk", "max_rounds": 16}
    terminals.workflow({"fleet": {"devices": 2}, "tasks": {"task": task}})
    server = terminals.server()
    first, second = (terminals.client(name, "--speed", 1500) for name in "ab")
    wait_for(lambda: len(terminals.rounds()) >= 3, server)
    first.kill()
    terminals.client("a", "--speed", 1500)
    wait_for(lambda: len(terminals.rounds()) >= 7, server)
    server.kill()
    restarted = terminals.server()
    assert (restarted.wait(), second.wait()) == (0, 0)
    assert "failed" not in server.output + restarted.output
    assert terminals.rounds()[-1]["validation_accuracy"] > 0.9
