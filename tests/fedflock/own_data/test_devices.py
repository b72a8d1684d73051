"""Real devices that bring their own files, and a server that has none."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open

from fedflock_common.data.datasets import load
from tests.processes import free_port

pytestmark = pytest.mark.slow

TASK = {"dataset": {"label": "fault"}, "model": "models.py:build", "selector": "random"}
MODEL = ("--model", "models.py:build")


def layout(terminals, task):
    with safe_open(terminals.folder / f"out/models/{task}.safetensors", "np") as file:
        return json.loads(file.metadata()["layout"])


def test_classes_and_columns_match_by_name_and_misfits_are_told_why(terminals, readings):
    task = TASK | {"target_accuracy": 0.95, "training": {"learning_rate": 0.003}}
    terminals.workflow(
        {"fleet": {"devices": 5}, "join_wait_s": 8, "min_devices": 3, "tasks": {"a": task}}
    )
    files = {
        "north": readings("north.csv", ("ok", "hot")),
        "south": readings("south.csv", ("loose", "ok"), ("fault", "shake", "heat")),
        "west": readings("west.csv", ("hot", "loose")),
    }
    server = terminals.server()
    good = [terminals.client(name, "--data", f"a={file}", *MODEL) for name, file in files.items()]
    short = readings("short.csv", columns=("heat", "fault"))
    lacking = terminals.client("lacking", "--data", f"a={short}", *MODEL)
    unnamed = terminals.client("unnamed", "--data", "a=north.csv")
    assert (lacking.wait(), unnamed.wait()) == (2, 2)
    assert "shake" in lacking.output
    assert "add --model models.py:build" in unnamed.output
    assert [each.wait() for each in (server, *good)] == [0] * 4
    assert layout(terminals, "a")["classes"] == ["hot", "loose", "ok"]
    assert terminals.summary()["tasks"]["a"]["test_balanced_accuracy"] > 0.9


def test_another_model_is_reported_by_tensor_and_a_hot_device_declines(terminals, readings):
    terminals.workflow({"fleet": {"devices": 4}, "tasks": {"a": TASK | {"max_rounds": 2}}})
    server, data = terminals.server(), ("--data", f"a={readings('all.csv')}")
    for name in ("one", "two"):
        terminals.client(name, *data, *MODEL)
    terminals.client("odd", *data, "--model", "a=models.py:narrow")
    terminals.client("full", *data, *MODEL, "--min-memory", 10**9)
    assert server.wait() == 0
    assert re.search(r"odd failed: .* differs .* tensor 'body\.\d\.\w+' has shape", server.output)
    assert re.search(r"full declines work.*MB of memory free", server.output)


def test_the_layout_outlives_the_server_and_a_task_waits_for_its_first_device(terminals, readings):
    task = TASK | {"model": "mlp", "max_rounds": 2, "max_samples": 10}
    terminals.workflow(
        {
            "fleet": {"devices": 1},
            "join_wait_s": 2,
            "tasks": {"a": task, "b": task | {"after": "a"}},
        }
    )
    server = terminals.server()
    first = terminals.client("first", "--data", f"a={readings('two.csv', ('ok', 'hot'))}")
    server.says("b: waiting for a device that has data for it")
    server.kill()
    server = terminals.server("--set", "tasks.a.max_rounds=4")
    late = terminals.client("late", "--data", f"a={readings('all.csv')}", "--data", "b=all.csv")
    assert [each.wait() for each in (server, first, late)] == [0, 0, 0]
    assert "left out 70 samples of classes that the task does not have" in late.output
    assert [len(layout(terminals, task)["classes"]) for task in "ab"] == [2, 3]


def test_a_late_device_whose_data_will_not_do_waits_for_another(terminals, readings):
    task = TASK | {"model": "mlp", "max_rounds": 8}
    tasks = {"a": task | {"max_rounds": 1}, "b": task | {"after": "a"}}
    terminals.workflow({"fleet": {"devices": 3}, "join_wait_s": 1, "tasks": tasks})
    server = terminals.server()
    terminals.client("first", "--data", f"a={readings('all.csv')}")
    server.says("b: waiting for a device")
    terminals.client("hot", "--data", f"b={readings('hot.csv', ['hot'])}")
    server.says("It waits for more devices")
    server.says("hot joined")
    terminals.client("ok", "--data", f"b={readings('ok.csv', ['ok'])}", "--speed", 60)
    assert server.wait() == 0
    assert layout(terminals, "b")["classes"] == ["hot", "ok"]
    assert {device["id"] for device in terminals.rounds()[-1]["devices"]} == {"hot", "ok"}


def test_a_restart_while_a_device_prepares_is_noticed(terminals, readings):
    (terminals.folder / "slow.py").write_text(
        "import pathlib, time\nfrom torch import nn\n"
        "def build():\n"
        "    print('building', flush=True)\n"
        "    while not pathlib.Path('go').exists():\n"
        "        time.sleep(0.05)\n"
        "    return nn.Linear(2, 3)\n"
    )
    (terminals.folder / "quick.py").write_text(
        "from torch import nn\nbuild = lambda: nn.Linear(2, 3)"
    )
    task = TASK | {"model": "quick.py:build", "max_rounds": 1}
    terminals.workflow({"fleet": {"devices": 1}, "tasks": {"a": task}})
    server = terminals.server()
    device = terminals.client(
        "d", "--data", f"a={readings('all.csv')}", "--model", "a=slow.py:build"
    )
    device.says("building")
    server.kill()
    server = terminals.server()
    server.says("listening")
    (terminals.folder / "go").touch()
    assert (server.wait(), device.wait()) == (0, 0)


def test_uci_har_is_learned_with_one_person_on_each_device(terminals):
    if not (folder := os.environ.get("FEDFLOCK_DATA")):
        pytest.skip("it needs the real datasets: set FEDFLOCK_DATA")
    har = load("har", Path(folder), seed=0)
    people = np.unique(har.subjects)[:6]
    task = {"dataset": {}, "model": "cnn1d", "target_accuracy": 0.85, "max_rounds": 40}
    terminals.workflow({"fleet": {"devices": len(people)}, "tasks": {"har": task}})
    server = terminals.server()
    for person in people:
        own = har.train.subset(np.flatnonzero(har.subjects == person))
        np.savez(terminals.folder / f"{person}.npz", x=own.inputs, y=own.labels)
        terminals.client(f"person-{person}", "--data", f"har={person}.npz")
    assert server.wait() == 0
    assert terminals.summary()["tasks"]["har"]["test_accuracy"] > 0.75


def test_the_tutorial_runs_as_written(tmp_path):
    page = (Path(__file__).parents[3] / "docs/tutorial.md").read_text()
    page = page.replace("7461", str(free_port()))
    script = ["set -e"]
    for before, language, code in re.findall(r"(.*?)```(\w+)\n(.*?)```", page, re.DOTALL):
        if named := re.search(r"this as `(.+?)`", before):
            (tmp_path / named[1]).write_text(code)
        elif language == "python":
            script.append(f"python - <<'END'\n{code}END")
        elif "pip install" not in code:
            script.append(code)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    (tmp_path / "steps.sh").write_text("\n".join(script))
    with (tmp_path / "log").open("w") as log:
        steps = ["timeout", "280", "bash", "steps.sh"]  # it ends the background commands too
        done = subprocess.run(
            steps, cwd=tmp_path, env=os.environ | {"PATH": path}, stdout=log, stderr=log
        )
    assert done.returncode == 0, (tmp_path / "log").read_text()
    summary = json.loads((tmp_path / "result/summary.json").read_text())
    assert summary["status"] == "completed"
    assert min(task["test_accuracy"] for task in summary["tasks"].values()) > 0.8
    assert (tmp_path / "digits.onnx").exists()
