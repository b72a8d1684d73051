"""The real server and real agents in one event loop, over TLS, each device behind a relay."""

import asyncio
import threading
import time
from contextlib import AsyncExitStack
from dataclasses import dataclass

import numpy as np
import yaml

from fedflock.testbed.relay import Relay
from fedflock_client.device import run_device
from fedflock_client.options import DeviceOptions
from fedflock_common.links import Link
from fedflock_common.models.training import WorkMetrics
from fedflock_common.tensors.weights import decode
from fedflock_common.wire.join_tokens import format_join_token
from fedflock_common.wire.orders import ShardSummary
from fedflock_common.wire.v1.fleet_pb2 import Capabilities
from fedflock_server.jobs.run import open_run
from fedflock_server.rpc.listener import ListenOptions
from fedflock_server.rpc.serving import serving
from fedflock_server.workflow import load_workflow
from tests.processes import PATIENCE_S, read_rounds

MEDIUM = {"dataset": "blood", "model": "mlp"}
"""1.2 MB: several windows, and spooled on disk. It needs `write_blood`."""
LARGE = {"dataset": "digits", "model": "resnet18"}
"""45 MB, with BatchNorm."""


def workflow(devices=1, top=None, **task):
    """One task, named `task`, that takes every device in each round."""
    usual = {"dataset": "digits", "model": "mlp", "selector": "random", "max_rounds": 1}
    settings = {"fleet": {"devices": devices}, "min_devices": devices, **(top or {})}
    return {**settings, "tasks": {"task": usual | task}}


def write_blood(folder, samples=8):
    """Noise in the shape of BloodMNIST."""
    rng, arrays = np.random.default_rng(0), {}
    for part, size in {"train": samples, "val": 8, "test": 8}.items():
        arrays[f"{part}_images"] = rng.integers(256, size=(size, 28, 28, 3), dtype=np.uint8)
        arrays[f"{part}_labels"] = np.arange(size)[:, None] % 8
    folder.mkdir(exist_ok=True)
    np.savez(folder / "bloodmnist.npz", **arrays)
    return folder


def channel(link):
    return Link.model_validate(link).channel(0, "device")


def shifted(weights, step):
    return {name: np.asarray(w + step, w.dtype) for name, w in weights.items()}


def assert_moved(before, after, step):
    assert before.keys() == after.keys()
    for name, tensor in shifted(before, step).items():
        np.testing.assert_allclose(after[name], tensor, atol=1e-5, err_msg=name)


def outcomes(round):
    return {device["id"]: device["outcome"] for device in round["devices"]}


async def until(condition):
    give_up_s = time.monotonic() + PATIENCE_S
    while not (result := condition()):
        assert time.monotonic() < give_up_s, "waited in vain"
        await asyncio.sleep(0.01)
    return result


class ScriptedWorker:
    """Its training adds `step` to every weight, or is `script(order, weights)`."""

    def __init__(self, step=0.01, samples=100, script=None, free_rounds=float("inf"), features=()):
        self.free_rounds = free_rounds
        """In any later round it goes on training until this is raised."""
        self.received = []
        """The model of each training order."""
        self._script = script or (lambda _, weights: shifted(weights, step))
        self._samples, self._features = samples, features

    def release(self):
        self.free_rounds = float("inf")

    def capabilities(self):
        return Capabilities(machine="scripted", cores=1, compute="cpu", features=self._features)

    def prepare(self, tasks):
        return {
            task.name: ShardSummary(
                samples=self._samples, seconds_per_sample=(1e-4,) * len(task.training)
            )
            for task in tasks.tasks
        }

    def perform(self, order, weights, stop: threading.Event):
        metrics = WorkMetrics(self._samples, 1e-4 * self._samples, 1.0, 1.0, 1.0)
        if order.work != "train":
            return (None if order.work == "probe" else weights), metrics
        self.received.append(weights)
        while order.round > self.free_rounds and not stop.wait(0.01):
            pass
        return self._script(order, weights), metrics


@dataclass
class Device:
    worker: ScriptedWorker
    relay: Relay | None
    task: asyncio.Task

    async def refusal(self):
        """The error with which it gives up."""
        await until(self.task.done)
        return str(self.task.exception())


class Field:
    def __init__(self, folder):
        self.folder, self.out = folder, folder / "out"
        self.stack = AsyncExitStack()
        self.keepalive_s, self.invite = 20.0, None
        self._devices = []

    async def serve(self, settings, **endpoint):
        (path := self.folder / "workflow.yaml").write_text(yaml.safe_dump(settings))
        data, where = write_blood(self.folder / "data"), ListenOptions(**endpoint)
        self.run = self.stack.enter_context(open_run(load_workflow(path), self.out, data))
        self.server = await self.stack.enter_async_context(serving(self.run, where))
        self.address, self.keepalive_s = f"127.0.0.1:{self.server.port}", where.keepalive_s
        self.invite = self.server.invite(100, 3600)

    def device(self, name, worker=None, *, link=None, idle_timeout_s=None, real=False, **options):
        """With a `link` it dials through a relay. If `real`, it trains with PyTorch."""
        relay = None
        if link:
            relay = Relay(self.address, channel(link), idle_timeout_s=idle_timeout_s)
            options["server"] = self.stack.enter_context(relay).address
        usual = {
            "join": format_join_token(self.invite) if self.invite else None,
            "state": self.folder / f"state-{name}",
            "keepalive_s": self.keepalive_s,
            "threads": 1,
        }
        worker = None if real else worker or ScriptedWorker()
        task = asyncio.create_task(run_device(DeviceOptions(name=name, **usual | options), worker))
        self._devices.append(task)
        return Device(worker, relay, task)

    def connected(self, name):
        return name in self.run.coordinator.roster.connected

    async def finish(self):
        """The rounds of a run that has completed."""
        summary = await asyncio.wait_for(asyncio.shield(self.server.ended), PATIENCE_S)
        assert summary.status == "completed"
        return self.rounds

    @property
    def rounds(self):
        return read_rounds(self.out)

    @property
    def model(self):
        return decode((self.out / "models" / "task.safetensors").read_bytes())

    @property
    def model_bytes(self):
        return self.run.coordinator.tasks["task"].model_bytes

    async def close(self):
        for task in self._devices:
            task.cancel()
        await asyncio.gather(*self._devices, return_exceptions=True)
        await self.stack.aclose()
