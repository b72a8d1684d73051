"""The runtime's contract. Each test runs over gRPC and in the simulator, with real training."""

import asyncio
import csv
import itertools
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from fedflock import FedflockError
from fedflock.simulation.simulator import simulate
from fedflock.testbed import launcher
from fedflock_client.device import run_device
from fedflock_client.learners.shard import Shard
from fedflock_common.config.seeds import derive_seed
from fedflock_common.tensors.weights import decode
from fedflock_common.wire.join_tokens import format_join_token
from fedflock_server.aggregation import SERVER_OPTIMIZERS
from fedflock_server.jobs.run import open_run
from fedflock_server.rpc.listener import ListenOptions
from fedflock_server.rpc.serving import serving
from fedflock_server.runtime.runtime import Runtime
from fedflock_server.workflow import Workflow
from tests.processes import PATIENCE_S, read_rounds

SELECTORS = """
from fedflock import Choice, Memory, Selector

class Log(Memory):
    losses: dict = {}

class Recorder(Selector):
    memory: Log = Log()
    _scale: int = 0

    def choose(self, round):
        self._scale = round.number
        notes = {"entries": sum(map(len, self.memory.losses.values()))}
        return Choice({device.id: "all train" for device in round.members}, notes=notes)

    def appraise(self, updates, rng):
        return {id: [0] * self._scale for id in updates.devices}

    def learn(self, round, results):
        for result in results:
            self.memory.losses.setdefault(result.id, []).extend(result.appraisal)

class Everyone(Selector):
    enough: int | None = None
    momentum: float = 0.0
    overlap: bool = False
    fails_in: int = 0

    def choose(self, round):
        if round.number == self.fails_in:
            raise ValueError("no choice")
        reasons = {device.id: "all train" for device in round.members}
        return Choice(reasons, self.enough, momentum=self.momentum, overlap=self.overlap)
"""
TOO_SLOW = [10**6, 10**6, 1]
"""The third device needs ten minutes for a round."""


def everyone(**options):
    return {"name": "mine.py:Everyone", **options}


def simulated(workflow, out):
    simulate(workflow, out, out, report=False)


def over_grpc(workflow, out):
    async def serve(run):
        async with serving(run, ListenOptions()) as server:
            invite = format_join_token(server.invite(3, 3600))
            options = launcher._devices(run, out, invite, {})
            devices = [asyncio.create_task(run_device(each)) for each in options]
            try:
                await asyncio.wait_for(asyncio.shield(server.ended), PATIENCE_S)
            finally:
                for device in devices:
                    device.cancel()
                await asyncio.gather(*devices, return_exceptions=True)

    with open_run(workflow, out, out) as run:
        asyncio.run(serve(run))


@dataclass
class Finished:
    out: Path

    @property
    def rounds(self):
        return read_rounds(self.out)

    @property
    def model(self):
        return decode((self.out / "models/t.safetensors").read_bytes())

    def by_round(self, key):
        return [[device[key] for device in round["devices"]] for round in self.rounds]


@pytest.fixture
def run_with(tmp_path, monkeypatch):
    """Runs one task on three devices, and checks that the runtime ends with no update held."""
    (tmp_path / "mine.py").write_text(SELECTORS)
    runtimes, start, folders = [], Runtime.__init__, itertools.count()

    def remember(runtime, *arguments):
        start(runtime, *arguments)
        runtimes.append(runtime)

    def run(driver, out=None, speeds=(), **keys):
        task = {"dataset": "digits", "model": "mlp", "selector": everyone(), "max_rounds": 3}
        fleet = {"devices": 3, "partition": {"dirichlet": 5}, "samples_per_second": speeds}
        settings = {"fleet": fleet, "min_devices": 3, "tasks": {"t": task | keys}}
        out = out or tmp_path / f"out-{next(folders)}"
        driver(Workflow.model_validate(settings, context={"folder": tmp_path}), out)
        assert runtimes[-1]._updates == {}
        assert len(runtimes[-1].run.models["t"].versions) == 1
        return Finished(out)

    monkeypatch.setattr(Runtime, "__init__", remember)
    return run


@pytest.fixture(params=[over_grpc, simulated], ids=["grpc", "simulator"])
def run(request, run_with):
    return lambda **keys: run_with(request.param, **keys)


def assert_same_run(one, other):
    for key in ("id", "outcome", "samples", "loss"):
        assert one.by_round(key) == other.by_round(key)
    for key in ("validation_samples", "validation_loss"):
        assert [r[key] for r in one.rounds] == [r[key] for r in other.rounds]
    np.testing.assert_equal(one.model, other.model)


@pytest.mark.parametrize(
    "keys",
    [
        {},
        {"codec": "topk"},
        {"selector": everyone(momentum=0.5, overlap=True), "work_plan": "equal"},
    ],
    ids=["plain", "codec", "overlap"],
)
def test_both_send_the_same_bytes_and_train_the_same_model(run_with, keys):
    real, virtual = run_with(over_grpc, **keys), run_with(simulated, **keys)
    assert real.by_round("samples") == virtual.by_round("samples")
    # They train on different threads, which may round differently.
    for key, tolerance in {"loss": 1e-4, "bytes_down": 0.01, "bytes_up": 0.01}.items():
        np.testing.assert_allclose(real.by_round(key), virtual.by_round(key), rtol=tolerance)
    for name, tensor in real.model.items():
        assert np.abs(tensor - virtual.model[name]).mean() < 1e-6


def test_both_build_the_same_shards_from_own_data_and_evaluate_on_devices(run_with, tmp_path):
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        rows = ([n % 7 + n % 3, n % 11, "abc"[n % 3]] for n in range(300))
        csv.writer(file).writerows([["x", "y", "label"], *rows])
    real, virtual = (
        run_with(each, dataset={"path": "rows.csv"}) for each in (over_grpc, simulated)
    )
    assert real.by_round("samples") == virtual.by_round("samples")
    for one, other in zip(real.rounds, virtual.rounds, strict=True):
        assert one["validation_samples"] == other["validation_samples"] > 0
        # The order in which devices describe their data changes the scaling's last bits.
        assert one["validation_loss"] == pytest.approx(other["validation_loss"], rel=1e-3)


def test_a_device_that_is_not_needed_is_cancelled(run):
    finished = run(speeds=TOO_SLOW, selector=everyone(enough=2), max_rounds=1)
    assert finished.by_round("outcome") == [["accepted", "accepted", "surplus"]]


@pytest.mark.slow
def test_a_device_past_its_deadline_is_left_out_of_the_model(run):
    finished = run(speeds=TOO_SLOW, deadline_s=3, max_rounds=1)
    ((*others, slow),) = finished.by_round("outcome")
    assert others == ["accepted", "accepted"] and slow in ("late", "lost")
    without = run(speeds=TOO_SLOW, selector=everyone(enough=2), max_rounds=1)
    np.testing.assert_equal(finished.model, without.model)


def test_reaching_the_target_discards_the_round_that_was_overlapping(run):
    finished = run(selector=everyone(overlap=True), target_accuracy=0.2, max_rounds=9)
    np.testing.assert_equal(finished.model, run(max_rounds=1).model)


def test_a_bad_update_is_rejected_and_its_device_serves_the_next_round(run, monkeypatch):
    perform = Shard.perform

    def spoil(shard, order, *arguments):
        weights, metrics = perform(shard, order, *arguments)
        if order.seed == derive_seed(0, "t", 1, "device-2", "train"):
            weights["output.bias"][0] = np.nan
        return weights, metrics

    monkeypatch.setattr(Shard, "perform", spoil)
    finished = run(max_rounds=2)
    assert finished.by_round("outcome") == [["accepted", "rejected", "accepted"], ["accepted"] * 3]
    problem = "its update was refused: tensor 'output.bias' holds NaN or infinity"
    assert finished.by_round("problem")[0] == [None, problem, None]


def test_frozen_layers_are_sent_once(run):
    first, second, third = run(model="lenet", freeze="conv2").by_round("bytes_down")
    assert second == third and all(map(int.__lt__, second, first))


def test_a_selector_keeps_its_attributes_through_a_round_and_its_memory_through_a_restart(run):
    first = run(selector="mine.py:Recorder")
    resumed = run(out=first.out, selector="mine.py:Recorder", max_rounds=4)
    assert [round["notes"]["entries"] for round in resumed.rounds] == [0, 3, 9, 18]


def test_an_error_ends_the_run_and_keeps_its_committed_rounds(run, tmp_path):
    with pytest.raises(FedflockError, match=r"selector mine.py:Everyone failed.*no choice"):
        run(out=tmp_path / "out", selector=everyone(fails_in=3))
    assert [round["round"] for round in read_rounds(tmp_path / "out")] == [1, 2]


@pytest.mark.parametrize(
    "keys",
    [{"selector": everyone(momentum=0.5, overlap=True)}]
    + [{"server_optimizer": name} for name in SERVER_OPTIMIZERS],
    ids=["momentum", *SERVER_OPTIMIZERS],
)
@pytest.mark.slow
def test_a_resumed_run_equals_an_unbroken_one(run, keys):
    resumed = run(out=run(max_rounds=2, **keys).out, max_rounds=4, **keys)
    assert_same_run(resumed, run(max_rounds=4, **keys))
