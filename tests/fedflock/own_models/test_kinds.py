"""Ordinary PyTorch models train, resume, predict and export."""

import json
from collections import deque

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import fedflock
from fedflock.trained.export import export_model
from fedflock_client.learners.trainer import Trainer
from fedflock_common.data.datasets import Samples, Scaling
from fedflock_common.data.own_data import OwnData, negotiate_layout, open_source
from fedflock_common.data.own_data.conversion import Conversion
from fedflock_common.models.builtin import build_model, get_weights
from fedflock_common.models.evaluation import evaluate
from fedflock_common.models.fingerprint import difference, fingerprint, reference_fingerprint
from fedflock_common.models.training import Training
from fedflock_server.aggregation.screening import Workload, judge, measure
from fedflock_server.jobs.task_warnings import TaskWarnings
from fedflock_server.jobs.unit_checks import UnitChecks
from tests.fedflock.own_models import zoo
from tests.fedflock.own_models.conftest import ZOO
from tests.processes import read_rounds

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]

TOKENS = ["Tokens", "CastTokens", "Padded", "Mixed"]
STATEFUL = ["fused_observers", "python_observers", "Buffers"]
OTHERS = ["Tied", "Sparse", "Auxiliary", "Named", "Half", "Squeezed", "lazy"]


def saved():
    return load_file("out/models/t.safetensors")


def outcomes(folder):
    return {device["outcome"] for round in read_rounds(folder) for device in round["devices"]}


@pytest.mark.parametrize("name", [*TOKENS, *STATEFUL, *OTHERS])
def test_it_trains_resumes_predicts_and_exports(simulate, rows, tmp_path, name):
    data = "ids.npz" if name in TOKENS else "rows.npz"
    task = {"dataset": data, "training": {"learning_rate": 0.1, "batch_size": 16}}
    simulate(name, **task)
    summary = simulate(name, max_rounds=8, **task)
    assert (summary.status, list(summary.warnings)) == ("completed", [])
    assert outcomes(tmp_path / "out") == {"accepted"}

    model, inputs = fedflock.load_model("out", "t"), rows[data]
    predicted = [int(each.value) for each in model.predict(data)]
    assert (predicted == np.load(data)["y"]).mean() > 0.85
    assert [int(model.predict(row)[0].value) for row in inputs[:3]] == predicted[:3]

    export_model(model, "torch", tmp_path / "t.pt")
    if name != "Buffers":  # torch itself cannot load a buffer into one that is None
        (fresh := getattr(zoo, name)((6,), 2)).load_state_dict(torch.load("t.pt"))
        np.testing.assert_equal(get_weights(fresh), saved())


@pytest.mark.parametrize("name", ["python_observers", "Buffers", "Sparse"])
@pytest.mark.parametrize(
    "task",
    [
        {"codec": "none", "selector": "random", "clip_norm": 1000},
        {"codec": "16bit", "training": {"optimizer": "adam"}, "server_optimizer": "fedadam"},
        {"codec": "8bit", "training": {"proximal_mu": 0.1}, "aggregation": "robust"},
        {"codec": "topk", "training": {"weight_decay": 0.01}, "selector": "random"},
    ],
    ids=lambda task: task["codec"],
)
def test_it_works_with_each_codec_and_optimizer(simulate, tmp_path, name, task):
    assert simulate(name, **task).status == "completed"
    assert outcomes(tmp_path / "out") == {"accepted"}
    assert all(np.isfinite(tensor).all() for key, tensor in saved().items() if key != "mask")


def test_buffers_keep_their_meaning(simulate):
    simulate("Buffers", selector="random", max_rounds=1)
    module = fedflock.load_model("out", "t").module
    assert module.seed.item() == 2**62 + 1
    assert (module.gain.dtype, module.phase.dtype) == (torch.bfloat16, torch.complex64)
    assert module.centre.shape == (6,)
    assert (module.least < -1).all()
    assert 5000 < module.count < 8000
    assert not {"last_batch", "graph", "_extra_state"} & saved().keys()


@pytest.mark.parametrize("name", ["fused_observers", "python_observers"])
def test_observers_are_calibrated_by_the_training_data_alone(simulate, name):
    simulate(name, selector="random")
    assert 2 < saved()["0.activation_post_process.activation_post_process.max_val"] < 4


@pytest.mark.parametrize("name", ["fused_observers", "python_observers", "FirstBatch"])
def test_trials_and_scoring_leave_no_trace(rows, name):
    torch.manual_seed(3)
    untouched = getattr(zoo, name)((6,), 2)
    model = build_model(f"{ZOO}:{name}", (6,), 2, seed=3)
    samples = Samples(rows["rows.npz"], np.zeros(280, np.int64), Scaling(np.float32(0), 1))
    trainer = Trainer(model, samples)
    trainer.calibrate(Training())
    trainer.score(get_weights(model), 1, 8, seed=0)
    evaluate(model, samples)
    batch = torch.from_numpy(rows["rows.npz"][:5])
    assert torch.equal(model.train()(batch), untouched.train()(batch))
    np.testing.assert_equal(get_weights(model), get_weights(untouched))


@pytest.mark.parametrize(("name", "is_trained"), [("Auxiliary", True), ("Named", False)])
def test_only_outputs_that_exist_for_training_add_to_the_loss(rows, name, is_trained):
    model = build_model(f"{ZOO}:{name}", (6,), 2, seed=0)
    samples = Samples(rows["rows.npz"], np.zeros(280, np.int64), Scaling(np.float32(0), 1))
    start = get_weights(model)
    trained, _ = Trainer(model, samples).train(start, Training(), seed=0)
    assert (trained["main.bias"] != start["main.bias"]).all()
    assert (trained["side.bias"] != start["side.bias"]).all() == is_trained


def test_batches_of_one_sample_train(simulate):
    assert simulate("Squeezed", max_rounds=1, training={"batch_size": 1}).status == "completed"


@pytest.mark.parametrize(
    ("name", "unscaled"), [("CastTokens", 6), ("Tokens", 6), ("Mixed", 1), ("plain", 0), ("mlp", 0)]
)
def test_only_inputs_that_the_model_reads_as_integers_stay_unscaled(simulate, name, unscaled):
    simulate(name, dataset="ids.npz", max_rounds=1)
    layout = fedflock.load_model("out", "t").layout
    assert layout.mean[:unscaled] == (0,) * unscaled
    assert layout.deviation[:unscaled] == (1,) * unscaled
    assert all(12 < mean < 17 for mean in layout.mean[unscaled:])
    assert ("integer_inputs" in json.loads(layout.model_dump_json())) == bool(unscaled)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (0.5, "reads integers, but the data has fractions"),
        (30, "too large for the model's embedding"),
        (1 << 25, "too large to reach the model exactly"),
    ],
)
def test_unsuitable_integers_are_explained(simulate, rows, change, message):
    np.savez("bad.npz", x=rows["ids.npz"] + change, y=np.arange(280) % 2)
    with pytest.raises(fedflock.InputError, match=message):
        simulate("Tokens", dataset="bad.npz")


def test_integers_of_another_range_are_not_taken_for_other_units(tmp_path):
    rng, spec, described = np.random.default_rng(0), OwnData(), {}
    for device, highest in {"a": 50, "b": 50, "c": 50, "d": 5000}.items():
        np.savez(tmp_path / "a.npz", x=rng.integers(highest, size=(200, 6)), y=np.arange(200) % 2)
        source = open_source("a.npz", tmp_path, spec, False)
        described[device] = source.describe()
    scaled = negotiate_layout(spec, False, described, None)
    for layout, faults in ((scaled, ["d"]), (scaled.with_integer_inputs(tuple(range(6))), [])):
        (checks := UnitChecks(TaskWarnings("t", [], deque()), True)).screen(layout, described)
        assert list(checks.faults) == faults

    mixed = scaled.with_integer_inputs((0,))
    converted = Conversion(gains=[100] * 6, offsets=[0] * 6).applied_to(
        source.samples(mixed), mixed
    )
    assert (converted.batch(np.arange(200))[0][:, 0] == converted.inputs[:, 0]).all()


def test_counts_that_grow_with_a_device_s_data_are_no_fault():
    base = {"count": np.zeros(1, np.float32)}
    sizes = {
        device: measure({"count": np.float32([32 * steps])}, base, (), Workload(steps))
        for device, steps in {"a": 10, "b": 10, "large": 300}.items()
    }
    assert not any(each.fault or each.ignore_buffers for each in judge(sizes, {}).values())


@pytest.mark.parametrize("name", ["fused_observers", "Mixed"])
def test_the_onnx_export_predicts_as_the_model_does(simulate, rows, tmp_path, name):
    onnxruntime = pytest.importorskip("onnxruntime")
    simulate(name, dataset=(data := "ids.npz" if name in TOKENS else "rows.npz"))
    export_model(model := fedflock.load_model("out", "t"), "onnx", tmp_path / "t.onnx")
    inputs = model.prepare(rows[data])
    (exported,) = onnxruntime.InferenceSession("t.onnx").run(None, {"input": inputs})
    np.testing.assert_allclose(exported, model.outputs(inputs), atol=0.02)


def test_other_code_for_integers_is_noticed(tmp_path):
    (tmp_path / "old.py").write_text(ZOO.read_text().replace("words(x)[:, 0]", "words(x)[:, 1]"))
    ours = reference_fingerprint(f"{ZOO}:CastTokens", (6,), 2)
    assert difference(ours, fingerprint(f"{ZOO}:CastTokens", (6,), 2)) is None
    assert "other outputs" in difference(
        ours, fingerprint(f"{tmp_path}/old.py:CastTokens", (6,), 2)
    )
