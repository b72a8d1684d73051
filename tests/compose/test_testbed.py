"""The compose testbed on a real Docker engine."""

import json
import os
import subprocess
import sys
import urllib.request
from statistics import median

import pytest
import yaml

from tests.compose.engine import Project, docker
from tests.netns import upload_errors

# The first test also makes the images.
pytestmark = pytest.mark.timeout(3600)

UPLINK = 400_000
FLEET = {
    "fleet": {"devices": 2, "links": [f"{UPLINK // 1000}kbit", {"rate": {"trace": "../2Mbit"}}]},
    "tasks": {
        "$parity": {
            "dataset": {"path": "log.csv", "label": "y"},
            "model": "net.py:build",
            "selector": "random",
            "devices_per_round": 2,
        }
    },
}

# Some 70 kB of weights.
NET = """
from torch import nn
def build(shape, outputs):
    return nn.Sequential(nn.Linear(shape[0], 4400), nn.ReLU(), nn.Linear(4400, outputs))
"""


def give_to_a_user(*paths):
    """Root's own files would hide a result that stayed root's."""
    for path in paths if os.geteuid() == 0 else ():
        os.chown(path, 1234, 1234)
    return paths[0].stat().st_uid


def owners(folder):
    return {path.lstat().st_uid for path in (folder, *folder.rglob("*"))}


def rounds(run):
    path = run / "rounds.jsonl"
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    return [json.loads(line) for line in lines if line.endswith("\n")]


def exit_codes(project):
    states = {name: one["State"] for name, one in project.containers().items()}
    return {name: "runs" if s["Running"] else s["ExitCode"] for name, s in states.items()}


def invite_of(project, checkout):
    mounts = project.containers()["server"]["Mounts"]
    volume = next(mount["Name"] for mount in mounts if mount["Destination"] == "/shared")
    image = f"fedflock-server:{checkout.environment['FEDFLOCK_TAG']}"
    options = ("--rm", "--network=none", f"--volume={volume}:/shared", "--entrypoint=cat")
    return docker("run", *options, image, "/shared/invite")


def test_the_demo_reaches_its_targets_and_ends(checkout):
    user = give_to_a_user(checkout.folder / "fedflock/demo.yaml")
    with checkout.project() as project:
        project.start("--build")
        assert project.wait() == 0
        containers = project.containers()
        assert exit_codes(project) == dict.fromkeys(containers, 0)
        assert invite_of(project, checkout) not in project.log()

    run = checkout.folder / "runs/testbed-1"
    summary = json.loads((run / "summary.json").read_text())
    assert summary["status"] == "completed"
    for name, task in summary["tasks"].items():
        assert task["validation_accuracy"] >= task["target_accuracy"]
        assert (run / "models" / f"{name}.safetensors").is_file()
    assert "Every task completed" in (run / "report.html").read_text()
    assert owners(run.parent) == {user}

    devices = [one for name, one in containers.items() if name.startswith("device-")]
    assert len(devices) >= 4 and all(one["HostConfig"]["NanoCpus"] for one in devices)
    for one in (containers["server"], *devices):
        assert one["Config"]["User"] == "10001:10001" and not one["HostConfig"]["CapAdd"]


@pytest.fixture
def fleet(checkout, tmp_path):
    """A generated file for own data and code in a private folder with an awkward name."""
    (workflow := tmp_path / "my $HOME: #1" / "flow.yaml").parent.mkdir(mode=0o700)
    workflow.write_text(yaml.safe_dump(FLEET))
    workflow.with_name("net.py").write_text(NET)
    rows = "".join(f"{n * 37 % 100 / 7},{n % 2}\n" for n in range(100))
    workflow.with_name("log.csv").write_text(f"x,y\n{rows}")
    (trace := tmp_path / "2Mbit").write_text("6\n")
    trace.chmod(0o600)
    give_to_a_user(workflow, workflow.parent, trace)
    file = tmp_path / "compose.yml"
    options = ["--file", file, "--cpus", "1", "--set", "tasks.$parity.max_rounds=9999"]
    subprocess.run([sys.executable, "-m", "fedflock", "testbed", workflow, *options], check=True)
    return file


def test_a_restarted_device_is_still_shaped_and_an_interrupted_run_resumes(checkout, fleet):
    run = fleet.parent / "runs/testbed-1"
    with Project(fleet, checkout.environment) as project:
        project.start()
        project.wait_until(lambda: rounds(run))
        page = project.compose("port", "server", "7462")
        assert page.startswith("127.0.0.1:")
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(f"http://{page}/metrics", timeout=60) as reply:
            assert b'fedflock_task_rounds_total{task="$parity"}' in reply.read()
        project.compose("restart", "device-1")
        # The round under way may hold an update that was sent before the restart.
        later = len(rounds(run)) + 1
        project.wait_until(lambda: len(upload_errors(rounds(run)[later:], "device-1", UPLINK)) > 2)
        assert median(upload_errors(rounds(run)[later:], "device-1", UPLINK)) < 0.15
        for service in ("server", "device-1", "shaper-1"):
            kind, *check = project.containers()[service]["Config"]["Healthcheck"]["Test"]
            project.execute(service, *(["sh", "-c"] if kind == "CMD-SHELL" else []), *check)

        project.compose("stop")
        project.wait()
        committed = rounds(run)
        assert owners(run) == {(fleet.parent / "2Mbit").stat().st_uid}
        project.start()
        project.wait_until(lambda: len(rounds(run)) > len(committed))
        assert rounds(run)[: len(committed)] == committed


def test_a_bad_channel_is_named_and_ends_the_run(checkout, fleet):
    (fleet.parent / "runs/testbed-9").mkdir()
    fleet.write_text(fleet.read_text().replace("400kbit", "400"))
    with Project(fleet, checkout.environment) as project:
        project.start()
        project.wait()
        project.wait_until(lambda: "runs" not in exit_codes(project).values(), even_after_up=True)
        assert exit_codes(project)["shaper-1"] == 2
        assert "needs a unit" in project.compose("logs", "shaper-1")
    assert (fleet.parent / "runs/testbed-10").is_dir()
