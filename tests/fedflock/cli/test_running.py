"""`demo` and `run`, through the installed command."""

import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
import yaml

from tests.processes import read_rounds, wait_for
from tests.server.rpc.harness import workflow

pytestmark = pytest.mark.slow

FEDFLOCK = Path(sys.executable).with_name("fedflock")
TWO_AT_ONCE = {
    "fleet": {"devices": 2},
    "tasks": {name: {"dataset": name, "model": "mlp"} for name in ("iris", "wine")},
}


def family(pid):
    return psutil.Process(pid).children(recursive=True)


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def started(folder, *arguments, **options):
    process = subprocess.Popen([FEDFLOCK, *arguments], cwd=folder, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def test_the_demo_reaches_its_targets_beside_a_users_own_server_py(tmp_path):
    for name in ("server", "common", "edge_client"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")

    result = subprocess.run([FEDFLOCK, "demo"], cwd=tmp_path, capture_output=True, text=True)

    assert (result.returncode, result.stderr) == (0, ""), result.stdout
    out = tmp_path / "runs" / "demo-1"
    tasks = json.loads((out / "summary.json").read_text())["tasks"]
    assert all(task["validation_accuracy"] >= task["target_accuracy"] for task in tasks.values())
    assert {path.stem for path in (out / "models").iterdir()} == set(tasks) and len(tasks) == 4
    assert "ppo" in {task["assigned_by"] for task in tasks.values()}
    assert "(6 devices connected)" in result.stdout
    assert "The models are in runs/demo-1/models" in result.stdout
    assert re.search(r"watch it at http://127\.0\.0\.1:\d+\n", result.stdout)
    assert "The report is runs/demo-1/report.html" in result.stdout
    assert "digits: round 1, accuracy" in result.stdout and "\x1b" not in result.stdout


def test_ctrl_c_in_a_terminal_and_sigkill_leave_no_process_and_the_run_resumes(terminals):
    folder, rounds = terminals.folder, terminals.rounds
    fleet = {"fleet": {"devices": 2, "samples_per_second": 2000}}
    terminals.workflow(workflow(2, fleet, max_rounds=14))
    command = ("run", "workflow.yaml", "--out", "out")

    screen, terminal = pty.openpty()
    env, shown = {**os.environ, "TERM": "xterm", "NO_COLOR": "1"}, b""
    options = {"stdout": terminal, "stderr": terminal, "env": env, "start_new_session": True}
    with started(folder, *command, **options) as process, os.fdopen(screen, "rb", 0) as reader:
        os.close(terminal)
        while not re.search(rb"task\S* .* round \d+ +accuracy 0\.\d+ .*running", shown):
            shown += reader.read(4096)
        children = family(process.pid)
        os.killpg(process.pid, signal.SIGINT)
        with suppress(OSError):  # how a terminal says that its last writer has gone
            while text := reader.read(4096):
                shown += text
        assert process.wait() == 130
    assert len(children) == 3 and not any(map(alive, children))
    assert b"repeat the command with --out out" in shown and b"Traceback" not in shown
    assert shown.rfind(b"\x1b[?25h") > shown.rfind(b"\x1b[?25l") >= 0  # the cursor is back

    assert "It was interrupted" in (folder / "out/report.html").read_text()

    kept = rounds()
    second = terminals.start(*command)
    wait_for(lambda: len(rounds()) > len(kept), second)
    children = family(second.pid)
    second.kill()
    wait_for(lambda: not any(map(alive, children)))

    kept = rounds()
    assert "resuming out" in terminals.run(*command)
    assert rounds()[: len(kept)] == kept
    assert [round["round"] for round in rounds()] == list(range(1, 15))
    assert {each["id"] for round in rounds() for each in round["devices"]} == {
        "device-1",
        "device-2",
    }


def test_a_server_that_is_killed_takes_the_schedulers_training_with_it(terminals):
    terminals.workflow(TWO_AT_ONCE)
    server = terminals.server()
    terminals.client("a"), terminals.client("b")
    server.says("training the scheduler")
    (planner,) = family(server.pid)
    spent_s = planner.cpu_times().user
    server.kill()

    def ended():
        with suppress(psutil.NoSuchProcess):
            assert planner.cpu_times().user < spent_s + 1
        return not alive(planner)

    wait_for(ended)


def test_a_missed_target_exits_with_1_and_more_rounds_may_follow(terminals):
    terminals.workflow(workflow(target_accuracy=0.8, training={"learning_rate": 0.003}))
    server, client = terminals.server(), terminals.client("pi")
    assert (server.wait(), client.wait()) == (1, 0)
    assert "repeat the command with a higher max_rounds" in server.output
    assert "the run is over: target missed" in client.output

    other = terminals.server("--set", "tasks.task.training.epochs=2")
    assert other.wait() == 2 and "training.epochs was 1, and is now 2" in other.output

    longer = ("--set", "tasks.task.max_rounds=100")
    server, client = terminals.server(*longer), terminals.client("pi")
    assert (server.wait(), client.wait()) == (0, 0)
    finished = read_rounds(terminals.folder / "out")
    assert terminals.server(*longer).wait() == 0
    assert terminals.rounds() == finished


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run missing.yaml", "missing.yaml: No such file"),
        ("run typo.yaml", "did you mean"),
        ("run workflow.yaml --set fleet.devices=500", "use `fedflock simulate`"),
        ("run workflow.yaml --out typo.yaml", "cannot keep a run in typo.yaml"),
        ("server workflow.yaml --listen 7461", "write HOST:PORT"),
        ("server workflow.yaml --listen 127.0.0.1:0 --advertise 0.0.0.0", "cannot be dialled"),
        ("server workflow.yaml --listen 127.0.0.1:0 --keys typo.yaml", "cannot keep the fleet's"),
        ("server workflow.yaml --listen 127.0.0.1:0 --invite-file no/file", "cannot write no/file"),
        ("run workflow.yaml --page 7462", "--page 7462: write HOST:PORT"),
        ("status", "there is no run in runs/"),
        ("report .", "run's folder"),
        ("client", "has not joined a fleet yet"),
        ("client --join hello", "that is not an invite"),
        ("client --join ff1-abc", "cut short or damaged"),
        ("client --join-file .", "Is a directory"),
        ("client --state typo.yaml", "cannot keep a device's state"),
        ("invite --expires soon", "--expires"),
        ("devices typo.yaml", "typo.yaml"),
    ],
)
def test_bad_input_exits_with_2_and_names_the_cause(terminals, line, message):
    terminals.workflow(workflow())
    (terminals.folder / "typo.yaml").write_text(yaml.safe_dump(workflow(max_round=3)))
    errors = re.findall("^error: .*", terminals.run(*line.split(), status=2), re.MULTILINE)
    assert len(errors) == 1 and message in errors[0]
