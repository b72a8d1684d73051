"""`status`, `report` and JSON logs, on the folders of simulations and of servers."""

import csv
import json
import re
import shutil
import sqlite3
from contextlib import closing

import pytest
import yaml

import fedflock
from fedflock_common.errors import FedflockError, InputError
from fedflock_server.web.document import write_report
from fedflock_server.web.folder import RunFolder
from tests.server.rpc.harness import workflow

pytestmark = pytest.mark.slow

IRIS = {"dataset": "iris", "model": "mlp", "selector": "random", "devices_per_round": 2}
MISSED = {
    "fleet": {"devices": 4},
    "tasks": {
        "=1+1": {
            **IRIS,
            "max_rounds": 2,
            "target_accuracy": 1,
            "training": {"learning_rate": 1e-9},
        },
        "<script>": {**IRIS, "after": "=1+1"},
    },
}


@pytest.fixture(scope="module")
def missed(tmp_path_factory):
    return fedflock.simulate(MISSED, tmp_path_factory.mktemp("runs") / "run").folder


@pytest.fixture
def run(missed, tmp_path):
    return shutil.copytree(missed, tmp_path / "run")


def test_a_missed_target_has_a_report_that_can_be_written_again(run, terminals):
    first = (report := run / "report.html").read_text()
    assert "A target was missed" in first and "That blocked &lt;script&gt;." in first
    assert "Copyright 2012" in first and "Licensed under the MIT license" in first
    files = set(run.rglob("*"))
    report.unlink()
    assert "run/report.html" in terminals.run("report", "run")
    assert report.read_text() == first and set(run.rglob("*")) == files

    devices = RunFolder(run).view().status.devices
    fedflock.simulate(MISSED, run)  # it is over, and meets no device
    assert "nothing is left to train" in report.read_text()
    assert RunFolder(run).view().status.devices == devices != []


def test_the_status_of_a_finished_folder_extends_its_summary(run, terminals):
    status = json.loads(terminals.run("status", "run", "--json", "--watch"))
    for task in status["tasks"].values():
        assert task.pop("remaining_s") is None
    assert terminals.summary("run").items() <= status.items()
    assert sum(device["rounds"] for device in status["devices"]) == 4
    verdicts = sorted(device["why"].partition(" (")[0] for device in status["devices"])
    assert verdicts == ["chosen", "chosen", "passed over", "passed over"]


def test_a_run_that_was_shared_without_its_state_still_has_a_report(run):
    shutil.rmtree(run / "state")
    assert "was last in" in write_report(run).read_text()
    assert not (run / "state").exists()


def test_a_run_that_stops_early_reports_why_until_it_is_resumed(tmp_path):
    settings = workflow(2, dataset="iris", deadline_s=1e-6)
    with pytest.raises(FedflockError, match="keeps starting again"):
        fedflock.simulate(settings, tmp_path)
    assert "keeps starting again" in (tmp_path / "report.html").read_text()
    fedflock.simulate(settings, tmp_path, set={"tasks.task.deadline_s": 100})
    assert "keeps starting again" not in (tmp_path / "report.html").read_text()


def test_a_report_that_cannot_be_written_does_not_fail_the_run(tmp_path, caplog):
    (tmp_path / "report.html").mkdir()
    assert fedflock.simulate(workflow(dataset="iris"), tmp_path).summary.status == "completed"
    assert "there is no report: cannot write" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("summary.json", "[]", "summary.json is damaged"),
        ("summary.json", '{"format": 2}', "has format 2.*upgrade"),
        ("rounds.jsonl", "{}\n", "line 1: this is not a round"),
        ("state/run.db", "x" * 200, "run.db is damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused_by_name(run, name, content, message):
    (run / name).write_text(content)
    with pytest.raises(InputError, match=message):
        RunFolder(run).view()


def test_a_newer_snapshot_is_refused(run):
    with closing(sqlite3.connect(run / "state/run.db")) as database, database:
        database.execute("REPLACE INTO run VALUES ('scene', ?)", (b'{"format": 2}',))
    with pytest.raises(InputError, match="upgrade fedflock"):
        RunFolder(run).view()


def test_watching_outlasts_a_killed_server_and_ends_with_the_run(terminals):
    terminals.workflow(workflow(dataset="iris", max_rounds=2))
    server = terminals.server("--page", "off")
    server.says("listening on")
    watcher = terminals.start("status", "out", "--watch")
    watcher.says("Waiting for devices")
    server.kill()
    watcher.says("No server answers")
    assert "watch it" not in server.output

    server = terminals.server("--json-logs", "--page", "127.0.0.1:0")
    client = terminals.client("pi", "--name", 'a"\n', env={"FEDFLOCK_JSON_LOGS": "1"})
    assert (server.wait(), client.wait(), watcher.wait()) == (0, 0, 0)
    assert "Every task completed" in watcher.output
    lines = [json.loads(line) for line in (client.output + server.output).splitlines()]
    assert all(line.keys() - {"summary"} == {"time", "level", "message"} for line in lines)
    assert any(line["message"].startswith('a" joined') for line in lines)
    assert lines[-1]["summary"] == terminals.summary()


def test_an_error_is_a_json_line_too(terminals):
    line = terminals.run("simulate", "\x1b[2J.yaml", "--json-logs", status=2)
    assert json.loads(line)["level"] == "error" and "\x1b" not in line


def test_a_studys_tables_hold_names_as_text(terminals):
    terminals.workflow(MISSED)
    study = {"workflow": "workflow.yaml", "seeds": [0], "methods": {"@<script>": {}}}
    (path := terminals.folder / "study.yaml").write_text(yaml.safe_dump(study))
    printed = terminals.run("compare", "study.yaml", "--out", "study")
    assert not list(terminals.folder.rglob("report.html"))
    with (terminals.folder / "study/runs.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [row["task"] for row in rows] == ["'=1+1", "<script>"]
    assert "'@<script>" in (terminals.folder / "study/summary.csv").read_text()

    path.write_text(yaml.safe_dump(study | {"methods": {"\x1b[2J": {}}}))
    printed += terminals.run("compare", "study.yaml", "--out", "study", status=2)
    assert not re.search("\x1b", printed)
