import csv
import os
import shutil

import numpy as np
import pytest
import torch
from PIL import Image

from fedflock import load_model, simulate
from fedflock_common.errors import InputError
from fedflock_common.models.builtin import build_model
from tests.common.data.own_data.reading import written
from tests.fedflock.trained.runs import store

COOL, HOT = "-1", "=1+1"


def values(predictions):
    return [each.value for each in predictions]


def test_every_form_of_the_same_rows_gets_the_same_answers(run, tmp_path):
    model = load_model(str(run), "faults")
    assert (model.classes, model.columns) == ((COOL, HOT), ["mode=a", "mode=b", "temp"])
    array = np.array([[1, 0, 10.5], [0, 1, 90]])
    np.save(tmp_path / "a.npy", array)
    np.savez(tmp_path / "a.npz", x=array, y=[0, 1])
    expected = model.predict(array)
    assert values(expected) == [COOL, HOT]
    assert sum(expected[0].probabilities.values()) == pytest.approx(1)
    for given in (
        written(tmp_path / "labelled.csv", "temp,fault,mode\n10.5,,a\n90,other,b\n"),
        str(written(tmp_path / "german.csv", "Neu\r\n\r\nMODE;Temp\r\nA;10,5\r\nb;90\r\n")),
        tmp_path / "a.npy",
        tmp_path / "a.npz",
        [{"Temp": 10.5, "mode": "a", "id": 1}, {"mode": "B", "temp": "90"}],
        array.tolist(),
        torch.tensor(array),
    ):
        assert [p.probabilities for p in model.predict(given)] == [
            p.probabilities for p in expected
        ]
    assert values(model.predict(array[1]) + model.predict({"temp": 90, "mode": None})) == [HOT] * 2


def test_a_regression_answers_in_the_labels_units_for_every_batch(run):
    model = load_model(run, "wear")
    temps = [*np.linspace(20, 80, 300), None]
    predictions = model.predict([{"temp": temp, "mode": "a"} for temp in temps])
    assert values(predictions) == pytest.approx([*np.linspace(1200, 1800, 300), 1495], abs=60)
    assert ([each.item for each in predictions], model.classes) == (list(range(301)), ())


def test_a_row_without_numbers_keeps_its_place_and_is_named(run, tmp_path, caplog):
    path = written(tmp_path / "a.csv", "temp,mode\n-,\n90,a\n")
    assert [each.item for each in load_model(run, "faults").predict(path)] == [2, 3]
    assert "no numbers in 1 row, the first being row 2" in caplog.text


def test_images_and_signals_are_predicted_from_files_and_arrays(run, tmp_path):
    model = load_model(run, "photos")
    Image.new("RGB", (300, 200), "#e01010").save(tmp_path / "a.JPG")
    Image.new("RGBA", (5, 9), "blue").save(tmp_path / "b.png")
    written(tmp_path / ".DS_Store", "")
    assert [(each.item, each.value) for each in model.predict(tmp_path)] == [
        (str(tmp_path / "a.JPG"), "red"),
        (str(tmp_path / "b.png"), "blue"),
    ]
    assert values(model.predict(tmp_path / "b.png")) == ["blue"]
    assert values(model.predict(Image.new("RGB", (16, 16), "red"))) == ["red"]
    with pytest.raises(InputError, match=r"cannot read the image .*c\.jpg"):
        model.predict(written(tmp_path / "c.jpg", "no"))
    assert values(load_model(run, "signals").predict(np.full((2, 16), 9))) == ["high"]


@pytest.mark.parametrize(
    ("task", "given", "message"),
    [
        ("faults", [{"temp": 1, "mode": "a"}, {"tmp": 1, "mode": "a"}], "row 1, must name 'temp'"),
        ("faults", [{"temp": "warm", "mode": "a"}], "row 0, column 'temp': 'warm'"),
        ("faults", np.ones((2, 4)), "size 4, but the task takes 3"),
        ("faults", [], "holds no samples"),
        ("faults", [[1], [2, 3]], "not a path, list of dicts or array"),
        ("faults", "gone.csv", "gone.csv: No such file"),
        ("faults", "photos", "takes a table with named columns, not images"),
        ("photos", "a.csv", "takes images"),
        ("photos", np.full((3, 16, 16), 0.5), "from 0 to 255"),
        ("signals", [{"a": 1}], "takes arrays"),
    ],
)
def test_input_that_does_not_fit_is_explained(run, monkeypatch, task, given, message):
    monkeypatch.chdir(run.parent)
    with pytest.raises(InputError, match=message):
        load_model(run, task).predict(given)


def test_a_model_that_cannot_be_loaded_is_explained(run, tmp_path):
    with pytest.raises(InputError, match="did you mean 'faults'"):
        load_model(run, "fault")
    with pytest.raises(InputError, match="is not a run's folder"):
        load_model(tmp_path, "faults")
    with pytest.raises(InputError, match=r"does not fit the model mlp: tensor 'conv1.bias'"):
        load_model(run, "photos", "mlp")
    shutil.copytree(run / "models", tmp_path / "models")
    path = tmp_path / "models" / "faults.safetensors"
    whole = path.read_bytes()
    for content, message in {
        whole[:-9]: "cannot read",
        whole.replace(b'"format":"1"', b'"format":"2"'): "not written by this version",
        whole.replace(b"table", b"cable"): "damaged layout: kind",
    }.items():
        written(path, content)
        with pytest.raises(InputError, match=message):
            load_model(tmp_path, "faults")


def test_an_own_model_is_built_from_its_file_wherever_that_now_is(run, tmp_path):
    code = "from torch import nn\ndef build(shape, outputs): return nn.Linear(shape[0], outputs)\n"
    name = f"{written(tmp_path / 'models.py', code)}:build"
    module = build_model(name, (3,), 2, 5)
    store(tmp_path, "own", name, load_model(run, "faults").layout, module)
    assert torch.equal(load_model(tmp_path, "own").module.weight, module.weight)
    moved = (tmp_path / "models.py").rename(tmp_path / "moved.py")
    with pytest.raises(InputError, match="no such file; say where it is with --model"):
        load_model(tmp_path, "own")
    assert torch.equal(load_model(tmp_path, "own", f"{moved}:build").module.weight, module.weight)


@pytest.mark.slow
def test_the_command_prints_only_csv_in_which_text_stays_text(run, terminals, tmp_path):
    written(tmp_path / "new.csv", "mode,temp\na,5\n\nnew,95\n")

    output = terminals.run("predict", run, "faults", "new.csv", "--probabilities", before=split)

    assert "does not know 'new'" in output
    header, *rows = csv.reader((tmp_path / "stdout").read_text().splitlines())
    assert header == ["row", "prediction", "probability", "p(-1)", "p(=1+1)"]
    assert [row[:2] for row in rows] == [["2", "-1"], ["4", "'=1+1"]]
    assert rows[1][2] == rows[1][4] > "0.5"
    assert terminals.run("predict", run, "wear", "new.csv").count("row,prediction\n2,1") == 1
    written(tmp_path / "new.csv", "mode,tmp\na,5\n")
    assert "has no column 'temp'" in terminals.run("predict", run, "wear", "new.csv", status=2)


def split():
    """Send standard output to a file of its own."""
    os.dup2(os.open("stdout", os.O_WRONLY | os.O_CREAT), 1)


def test_the_models_of_a_real_run_predict(run, tmp_path):
    from sklearn.datasets import load_iris

    training = {"epochs": 5, "learning_rate": 0.1}
    common = {"model": "mlp", "selector": "random", "max_rounds": 5, "training": training}
    table = {"path": str(run.parent / "a.csv"), "label": "wear", "ignore": "fault"}
    tasks = {
        "iris": {"dataset": "iris", **common},
        "wear": {"dataset": table, "loss": "mse", **common},
    }
    simulate({"fleet": {"devices": 2, "partition": "iid"}, "tasks": tasks}, tmp_path)

    iris = load_iris()
    rows = [dict(zip(iris.feature_names, row, strict=True)) for row in iris.data]
    answers = values(load_model(tmp_path, "iris").predict(rows))
    assert np.mean(answers == iris.target_names[iris.target]) > 0.85
    wear = load_model(tmp_path, "wear").predict([{"temp": t, "mode": "a"} for t in (20, 80)])
    assert values(wear) == pytest.approx([1200, 1800], abs=80)
