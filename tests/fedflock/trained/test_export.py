import json
import sys
from dataclasses import replace

import numpy as np
import onnxruntime
import pytest
import torch

from fedflock import load_model
from fedflock.trained.export import export_model
from fedflock_common.errors import FedflockError, InputError
from fedflock_common.models.builtin import build_model

pytestmark = pytest.mark.slow

ROWS = [{"temp": temp, "mode": "a"} for temp in (5, 48, None, 53, 95)]


@pytest.mark.parametrize("task", ["faults", "wear", "photos", "signals"])
def test_onnxruntime_gives_the_same_outputs(run, tmp_path, task):
    model = load_model(run, task)
    given = {"photos": run.parent / "photos", "signals": run.parent / "a.npz"}.get(task, ROWS)
    sidecar = export_model(model, "onnx", tmp_path / "model.onnx")

    session = onnxruntime.InferenceSession((tmp_path / "model.onnx").read_bytes())
    (outputs,) = session.run(None, {"input": model.prepare(given)})

    expected = [list(p.probabilities.values()) or [p.value] for p in model.predict(given)]
    assert outputs == pytest.approx(np.array(expected), rel=1e-5, abs=1e-5)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["classes"]) == list(model.classes)
    assert metadata["fedflock"] == sidecar.read_text()
    assert b"trained/model.py" not in (tmp_path / "model.onnx").read_bytes()


def test_a_graph_that_differs_from_the_model_is_not_written(run, tmp_path):
    class Noisy(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + 5 * torch.randn_like(x[:, :1])

    model = replace(load_model(run, "wear"), module=Noisy(3, 1))
    with pytest.raises(FedflockError, match="gives other outputs than the model"):
        export_model(model, "onnx", tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_the_state_dict_and_its_json_file_are_enough_to_predict(run, terminals, tmp_path):
    assert "wrote new/m.pt" in terminals.run("export", run, "faults", "--to", "new/m.pt")

    sidecar = json.loads((tmp_path / "new/m.pt.json").read_text())
    module = build_model(sidecar["model"], tuple(sidecar["shape"]), len(sidecar["classes"]), 1)
    module.load_state_dict(torch.load(tmp_path / "new/m.pt", weights_only=True))
    row = torch.tensor([[{"temp": 53.0, "mode=a": 1.0}.get(name, 0) for name in sidecar["inputs"]]])
    logits = module((row - torch.tensor(sidecar["mean"])) / torch.tensor(sidecar["deviation"]))

    (expected,) = load_model(run, "faults").predict(ROWS[3])
    probabilities = dict(zip(sidecar["classes"], logits.softmax(1)[0].tolist(), strict=True))
    assert probabilities == pytest.approx(expected.probabilities)


def test_an_export_never_replaces_the_runs_model(run, tmp_path):
    for path in (run / "models" / "faults.safetensors", tmp_path):
        with pytest.raises(InputError, match="cannot export to"):
            export_model(load_model(run, "faults"), "torch", path)


def test_the_format_follows_the_files_name_and_a_missing_extra_is_named(run, terminals):
    arguments = ("export", run, "faults", "--to", "m.ONNX")
    assert "pip install '.[onnx]'" in terminals.run(*arguments, status=2, before=hide_onnx)


def hide_onnx():
    sys.modules["onnx"] = None
