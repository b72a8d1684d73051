"""Where no shell has expanded it, `~` is the home folder all the same."""

import pytest
from typer.testing import CliRunner

import fedflock
from fedflock.cli import app
from fedflock_common.data import datasets


@pytest.fixture
def home(tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.chdir(tmp_path)
    return home


def test_a_run_from_python_is_kept_where_load_model_looks(home):
    (home / "flow.yaml").write_text("tasks: {t: {dataset: iris, model: mlp, max_rounds: 1}}")
    result = fedflock.simulate("~/flow.yaml", "~/run")
    assert result.folder == home / "run"
    assert fedflock.load_model("~/run", "t").classes == ("setosa", "versicolor", "virginica")


def test_a_command_reads_the_data_variable_as_a_device_does(home, monkeypatch):
    (home / "flow.yaml").write_text("tasks: {t: {dataset: mnist, model: mlp}}")
    (home / "sets").mkdir()
    monkeypatch.setenv("FEDFLOCK_DATA", "~/sets")
    fetched = []
    monkeypatch.setattr(datasets, "fetch", lambda name, folder: fetched.append(folder))
    CliRunner().invoke(app, ["testbed", str(home / "flow.yaml")])
    assert fetched == [home.resolve() / "sets"]
