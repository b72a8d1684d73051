"""Frozen layers cross a device's link at most once, whatever restarts or breaks."""

import asyncio

import numpy as np
import pytest
from safetensors.numpy import save_file

from fedflock_client.frozen_cache import FrozenCache
from fedflock_client.learners import worker
from fedflock_common.tensors.weights import decode
from fedflock_common.wire.orders import FEATURES, FROZEN_BASE
from fedflock_server.rounds import synchronous_round
from tests.server.rpc.harness import MEDIUM, Field, outcomes, until, workflow

pytestmark = pytest.mark.slow

BASE_BYTES = 4 * 128 * (3 * 28 * 28 + 1)
OWN_COPY = """
import torch
from torch import nn

def build(shape, outputs):
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 2000), nn.Linear(2000, 4), nn.Linear(4, 10))
    nn.init.normal_(model[1].weight, generator=torch.Generator().manual_seed(1))
    model[:3].requires_grad_(False)
    return model
"""


def frozen(**keys):
    return workflow(**MEDIUM | {"freeze": "dense1", "max_rounds": 2} | keys)


def start(field, name="a", **options):
    return field.device(name, real=True, data_folder=field.folder / "data", **options)


def downloads(rounds):
    return [round["devices"][0]["bytes_down"] for round in rounds]


async def run_again(field, settings, out="out", **options):
    """A new server and a new device, which have only their folders from before."""
    await field.close()
    again = Field(field.folder)
    again.out = field.folder / out
    field.stack.push_async_callback(again.close)
    await again.serve(settings)
    start(again, **options)
    return await again.finish()


async def test_it_is_kept_through_restarts_and_runs_and_only_damage_is_fetched_again(field):
    await field.serve(frozen())
    start(field)
    first, usual = downloads(await field.finish())
    assert BASE_BYTES < first - usual < BASE_BYTES + 1000 and usual < BASE_BYTES / 20
    base = {name: tensor for name, tensor in field.model.items() if name.startswith("dense1")}
    assert len(base) == 2

    assert downloads(await run_again(field, frozen(max_rounds=3)))[2] == usual
    assert all(np.array_equal(field.model[name], base[name]) for name in base)

    save_file(base, field.folder / "base.safetensors")
    cached = sorted((field.folder / "state-a" / "frozen").iterdir(), key=lambda p: p.stat().st_size)
    bias = next(path for path in cached if path.read_bytes() == base["dense1.bias"].tobytes())
    bias.write_bytes(bytes(512))
    other_run = frozen(weights="base.safetensors", max_rounds=1, top={"seed": 5})
    assert downloads(await run_again(field, other_run, "other")) == [usual + 512]


async def test_the_server_writes_it_once(field):
    await field.serve(frozen(max_rounds=3))
    start(field)
    await field.finish()
    checkpoints = field.out / "state" / "checkpoints"
    (base,) = (checkpoints / "frozen").iterdir()
    assert decode(base.read_bytes()).keys() == {"dense1.weight", "dense1.bias"}
    assert all(p.stat().st_size < BASE_BYTES / 20 for p in checkpoints.glob("*.safetensors"))
    assert "whole" not in vars(field.run.builder.model_version("task", 3))


async def test_a_device_fetches_only_what_differs_from_its_own_copy(field):
    (code := field.folder / "net.py").write_text(OWN_COPY)
    await field.serve(workflow(model="net.py:build", max_rounds=2))
    start(field, models=[f"{code}:build"])
    first, usual = downloads(await field.finish())
    random_bytes = 4 * (2000 + 2000 * 4 + 4)
    assert random_bytes < first - usual < random_bytes + 1000


async def test_a_download_that_a_deadline_cancels_is_resumed(field, monkeypatch):
    stored, append = [], FrozenCache.append

    def counted(self, parts, offset, piece):
        stored.append(len(piece) * (self._folder.parent.name == "state-a"))
        append(self, parts, offset, piece)

    monkeypatch.setattr(FrozenCache, "append", counted)
    await field.serve(frozen(devices=2, deadline_s=0.4, max_rounds=1000))
    start(field, link="8 Mbit/s")
    start(field, "quick")
    await until(lambda: any(outcomes(each).get("a") == "accepted" for each in field.rounds))
    assert "late" in [outcomes(each).get("a") for each in field.rounds]
    assert BASE_BYTES < sum(stored) < BASE_BYTES + 1000


async def test_the_usual_deadline_allows_for_it(field, monkeypatch):
    monkeypatch.setattr(synchronous_round, "SHORTEST_DEADLINE_S", 2.8)
    await field.serve(frozen(devices=2, max_rounds=1))
    start(field, link="3 Mbit/s")  # the base alone takes 3.2 s
    start(field, "quick")
    assert outcomes((await field.finish())[0]) == {"a": "accepted", "quick": "accepted"}


async def test_a_cache_that_cannot_be_written_is_named(field, caplog):
    (field.folder / "state-a").mkdir()
    (field.folder / "state-a" / "frozen").touch()
    await field.serve(frozen())
    start(field)
    assert (await asyncio.shield(field.server.ended)).status == "failed"
    assert "cannot keep frozen layers in" in caplog.text


async def test_masked_rounds_fetch_it_once_too(field):
    await field.serve(frozen(devices=3, privacy={"secure_aggregation": True}))
    for name in "abc":
        start(field, name)
    first, usual = downloads(rounds := await field.finish())
    assert BASE_BYTES < first - usual < BASE_BYTES + 1000
    assert all(each["bytes_up"] < BASE_BYTES / 20 for each in rounds[0]["devices"])


async def test_a_second_task_on_the_same_base_fetches_none_of_it(field):
    settings = frozen(top={"scheduler": "heft"})
    settings["tasks"]["child"] = settings["tasks"]["task"] | {"init_from": "task"}
    await field.serve(settings)
    start(field)
    _, usual, *child = downloads(await field.finish())
    assert child == [usual, usual]
    assert len(list((field.out / "state" / "checkpoints" / "frozen").iterdir())) == 1


@pytest.mark.parametrize("codec", ["none", "8bit"])
async def test_an_older_device_is_sent_it_with_its_first_model(field, monkeypatch, codec):
    monkeypatch.setattr(worker, "FEATURES", FEATURES - {FROZEN_BASE})
    await field.serve(frozen(codec=codec))
    start(field)
    first, usual = downloads(await field.finish())
    assert first > BASE_BYTES > 20 * usual
    assert not (field.folder / "state-a" / "frozen").exists()


async def test_masked_devices_agree_on_the_base_that_they_have_fetched(field):
    await field.serve(frozen(devices=3, privacy={"secure_aggregation": True}, deadline_s=80))
    for name in "abc":
        start(field, name)
    assert [set(outcomes(each).values()) for each in await field.finish()] == [{"accepted"}] * 2
