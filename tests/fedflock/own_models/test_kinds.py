"""Ordinary PyTorch models train, resume, predict and export."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import fedflock
from fedflock.trained.export import export_model
from fedflock_client.learners.trainer import Trainer
from fedflock_common.data.datasets import Samples, Scaling
from fedflock_common.models.builtin import build_model, get_weights
from fedflock_common.models.evaluation import evaluate
from fedflock_common.models.fingerprint import difference, fingerprint, reference_fingerprint
from fedflock_common.models.training import Training
from tests.fedflock.own_models import zoo
from tests.fedflock.own_models.conftest import ZOO
from tests.processes import read_rounds

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::RuntimeWarning")]

TOKENS = ["Tokens", "CastTokens", "Mixed"]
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


@pytest.mark.parametrize("name", [*STATEFUL, "Sparse"])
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


def test_other_code_for_integers_is_noticed(tmp_path):
    (tmp_path / "old.py").write_text(ZOO.read_text().replace("words(x)[:, 0]", "words(x)[:, 1]"))
    ours = reference_fingerprint(f"{ZOO}:CastTokens", (6,), 2)
    assert difference(ours, fingerprint(f"{ZOO}:CastTokens", (6,), 2)) is None
    assert "other outputs" in difference(
        ours, fingerprint(f"{tmp_path}/old.py:CastTokens", (6,), 2)
    )
