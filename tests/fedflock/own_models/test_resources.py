"""Models fit the memory that the batch size implies, and run on the device that works."""

from contextlib import closing

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

import fedflock
from fedflock.cli import app
from fedflock_client.learners import worker
from fedflock_client.options import DeviceOptions
from fedflock_common.config.compute import DEVICE_VARIABLE
from fedflock_common.data.own_data import OwnData, open_source
from fedflock_common.models import devices
from fedflock_common.models.builtin import build_model, get_weights
from fedflock_common.models.evaluation import scoring_batch_size
from fedflock_common.models.training import Training
from fedflock_common.wire.orders import BASE_FEATURES, FEATURES, ShardSummary
from fedflock_common.wire.v1.fleet_pb2 import GetTasksResponse
from fedflock_server.jobs.run import Run, open_store
from fedflock_server.state.events import Joined
from fedflock_server.workflow.reading import check_workflow
from tests.fedflock.own_models.conftest import ZOO
from tests.fedflock.trained.runs import store

pytestmark = pytest.mark.slow


@pytest.fixture
def negotiate(tmp_path, rows, monkeypatch):
    """Opens a run, and fixes its layout as if one device had described `data`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(DEVICE_VARIABLE, "auto")
    devices._warn_once.cache_clear()
    np.savez("large.npz", x=np.zeros((4, 1, 96, 96), np.uint8), y=[0, 1, 0, 1])

    def run(model, data="rows.npz", has_older=False, **task):
        workflow = check_workflow({"tasks": {"t": {"dataset": data, "model": model} | task}}, {})
        with closing(open_store(workflow, tmp_path / "out", "wall")) as opened:
            run = Run(workflow, opened, {}, "wall")
            if "t" not in run.models:
                described = open_source(data, tmp_path, OwnData(), False).describe()
                run.builder.negotiate_layout("t", {"d": described}, has_older)
        return run

    return run


def prepared(run):
    device = worker.TorchWorker(
        DeviceOptions(data={"t": "rows.npz"}, models=[run.workflow.tasks["t"].model], threads=1)
    )
    assert device.prepare(GetTasksResponse(tasks=[run.task_message("t")]))["t"].samples
    return device


@pytest.mark.parametrize("dataset", ["rows.npz", {"path": "rows.npz", "validation": "rows.npz"}])
def test_scoring_needs_no_more_memory_than_a_batch(simulate, dataset):
    assert simulate("Cramped", dataset=dataset, training={"batch_size": 8}).status == "completed"


@pytest.mark.parametrize(
    ("model", "side", "batch", "scored"),
    [("resnet18", 224, 32, 32), ("resnet18", 32, 8, 8), ("resnet18", 32, 32, 128)],
)
def test_only_small_samples_are_scored_in_larger_batches(model, side, batch, scored):
    assert scoring_batch_size(model, (3, side, side), [Training(batch_size=batch)]) == scored


def test_a_lack_of_memory_is_explained(simulate, negotiate):
    with pytest.raises(fedflock.InputError, match=r"memory ran out while building zoo\.py:huge"):
        simulate("huge", out="huge")
    with pytest.raises(fedflock.InputError, match=r"batches of 32; lower training\.batch_size"):
        prepared(negotiate(f"{ZOO}:Cramped"))


@pytest.mark.parametrize("model", ["mlp", f"{ZOO}:plain"], ids=["built-in", "own"])
def test_a_gpu_that_fails_the_trial_gives_way_to_the_cpu(negotiate, monkeypatch, caplog, model):
    """torch's meta device stands in for the GPU: it takes a model, and gives no result back."""
    run = negotiate(model)
    monkeypatch.setattr(devices, "compute_device", lambda: torch.device("meta"))
    assert prepared(run).capabilities().compute == "cpu"
    assert "does not run on the GPU" in caplog.text
    assert "meta tensor" in caplog.text


@pytest.mark.parametrize(("choice", "expected"), [("cpu", "cpu"), ("CUDA", "cuda"), ("", "cuda")])
def test_a_visible_gpu_is_used_unless_the_cpu_is_chosen(monkeypatch, choice, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setenv(DEVICE_VARIABLE, choice)
    assert devices.compute_device().type == expected


def test_asking_for_a_gpu_that_is_absent_draws_a_warning(negotiate, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    refused = CliRunner().invoke(app, ["client", "--device", "gpu"]).exception
    assert "--device: unknown device 'gpu'" in str(refused)
    CliRunner().invoke(app, ["predict", "nowhere", "t", "rows.npz", "--device", "cuda"])
    assert devices.with_fallback(str) == "cpu"
    assert "--device is cuda, but torch" in caplog.text


def test_the_generator_of_a_gpu_is_seeded_and_restored(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: "before")
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: calls.append(state))
    monkeypatch.setattr(torch.cuda, "manual_seed", calls.append)
    with devices.seeded(5, torch.device("cuda", 0)):
        assert calls == [5]
    assert calls == [5, "before"]


def stem(run):
    return run.models["t"].state["conv.weight"].shape[-1]


def test_resnet_is_strided_for_large_images_and_needs_devices_that_know_it(negotiate):
    assert stem(run := negotiate("resnet18", "large.npz")) == 7
    assert run.task_message("t").layout.strided_stem
    shards = {"t": ShardSummary(samples=4, seconds_per_sample=(1.0,))}
    for features, tasks in ((FEATURES, ["t"]), (BASE_FEATURES, [])):
        assert list(run.admit(Joined(device="d", shards=shards, features=features)).shards) == tasks


def test_resnet_keeps_its_stem_for_released_devices_models_and_weights(negotiate, tmp_path):
    run = negotiate("resnet18", "large.npz", has_older=True)
    assert stem(run) == 3
    layout = run.models["t"].data.layout
    assert "strided_stem" not in layout.model_dump_json()

    released = build_model("resnet18", layout.shape, 2, 0, strided_stem=False)
    store(tmp_path / "released", "t", "resnet18", layout, released)
    loaded = fedflock.load_model("released", "t").module
    np.testing.assert_equal(get_weights(loaded), get_weights(released))
    (tmp_path / "out").rename("first")
    assert stem(negotiate("resnet18", "large.npz", weights="released/models/t.safetensors")) == 3


def test_released_devices_get_observers_that_they_can_load(negotiate):
    state = negotiate(f"{ZOO}:python_observers", has_older=True).models["t"].state
    assert np.isfinite(state["1.weight_fake_quant.activation_post_process.min_val"]).all()
