"""`fedflock simulate` with real worker processes gives what it gives without them."""

import json
import os
import re
import shutil
import signal
import threading
from contextlib import suppress
from hashlib import sha256
from itertools import zip_longest
from pathlib import Path

import psutil
import pytest
import yaml

import fedflock
from fedflock_common.errors import InputError
from fedflock_common.tensors.weights import decode
from tests.processes import wait_for

DIGITS = {"dataset": "digits", "model": "mlp", "max_rounds": 4, "devices_per_round": 4}
APP = {"app": "apps.py:Blobs", "max_rounds": 3, "devices_per_round": 4}
UNEQUAL = {
    "devices": 6,
    "partition": {"dirichlet": 3},
    "samples_per_second": [100, 400, 900],
    "links": ["200kbit", "2Mbit"],
}


def name_simulation():
    os.environ["SIMULATION_PID"] = str(os.getpid())


def start_thread():
    """A process with another thread cannot fork."""
    threading.Thread(target=threading.Event().wait, daemon=True).start()


@pytest.fixture
def simulate(terminals, tmp_path):
    shutil.copy(Path(__file__).with_name("parallel_apps.py"), tmp_path / "apps.py")

    def simulate(out, tasks, *options, before=name_simulation, **keys):
        workflow = {"fleet": UNEQUAL, "clusters": 1, "scheduler": "heft", "tasks": tasks} | keys
        (tmp_path / f"{out}.yaml").write_text(yaml.safe_dump(workflow))
        words = "simulate", f"{out}.yaml", "--out", out, *options
        return terminals.start(*words, before=before)

    return simulate


def results(folder):
    """The rounds, the summary, and digests of every model and of devices' own layers."""
    tensors = {
        # Personal layers are in a file with a random name.
        re.sub("[0-9a-f]{32}", "", str(path.relative_to(folder))): {
            name: sha256(each.tobytes()).hexdigest()
            for name, each in decode(path.read_bytes()).items()
        }
        for part in ("models", "state/devices")
        for path in (folder / part).rglob("*.safetensors")
    }
    return (folder / "rounds.jsonl").read_text(), (folder / "summary.json").read_text(), tensors


def assert_same_results(folder):
    """Line by line, since pytest takes minutes to show how two long texts differ."""
    (*texts, tensors), (*others, other_tensors) = (results(folder / f"jobs-{n}") for n in "12")
    for line, other in zip_longest("".join(texts).splitlines(), "".join(others).splitlines()):
        assert line == other
    assert tensors == other_tensors


def share_in_workers(command):
    done, total = re.search(r"workers computed (\d+) of (\d+) orders", command.output).groups()
    return int(done) / int(total)


@pytest.mark.slow
def test_workers_change_no_bit_of_any_kind_of_task_even_when_it_is_resumed(simulate, tmp_path):
    tasks = {
        "late": DIGITS | {"selector": "random", "codec": "topk", "deadline_s": 3, "quorum": 0.2},
        "adaptive": DIGITS | {"model": "apps.py:with_dropout", "augment": {"noise": 0.1}},
        "masked": DIGITS | {"privacy": {"secure_aggregation": True}},
        "frozen": DIGITS | {"freeze": ["dense1"], "selector": "fedmix"},
        "personal": APP | {"personal": ["head"]},
        "asynchronous": DIGITS | {"asynchronous": True},
    }
    dropout = {"simulation": {"dropout": {"present_s": 20, "absent_s": 2}}}
    for more_rounds in ([], ["--set=tasks.*.max_rounds=6"]):
        one, two = (
            simulate(f"jobs-{n}", tasks, f"--jobs={n}", *more_rounds, **dropout) for n in "12"
        )
        assert (one.wait(), two.wait()) == (0, 0), two
        assert_same_results(tmp_path)
        assert share_in_workers(two) > 0.7 and "not all workers" not in two.output, two
    rounds = map(json.loads, results(tmp_path / "jobs-2")[0].splitlines())
    outcomes = {device["outcome"] for each in rounds for device in each["devices"]}
    assert outcomes >= {"accepted", "late", "lost"}
    assert len(results(tmp_path / "jobs-2")[2]) > len(tasks) + UNEQUAL["devices"]


@pytest.mark.slow
def test_workers_that_are_not_forked_read_the_data_and_share_the_scoring(simulate, tmp_path):
    for name, rows in (("train", 300), ("validation", 700)):
        lines = (f"{n % 7 + n % 2},{n * 37 % 11 / 3},{'ab'[n % 2]}" for n in range(rows))
        (tmp_path / f"{name}.csv").write_text("\n".join(["x,y,label", *lines]))
    data = {"path": "train.csv", "validation": "validation.csv", "label": "label"}
    tasks = {"t": DIGITS | {"dataset": data}}
    one, two = (simulate(f"jobs-{n}", tasks, f"--jobs={n}", before=start_thread) for n in "12")
    assert (one.wait(), two.wait()) == (0, 0), two
    assert_same_results(tmp_path)
    assert share_in_workers(two) > 0.7 and "not all workers" not in two.output, two
    assert "parts of the server's scoring" in two.output


@pytest.mark.slow
def test_faults_of_users_code_and_a_dead_worker_are_named_and_change_nothing(simulate, tmp_path):
    tasks = {n: APP | {"app": f"apps.py:{n}"} for n in ("Counting", "Crashing", "Failing")}
    tasks["Failing"] |= {"selector": "random", "max_rounds": 8}
    sites = ["s3://sites/steady"] * 3 + ["s3://sites/growing"] + ["s3://sites/steady"] * 2
    tasks["Growing"] = APP | {"app": "apps.py:Growing", "data": sites, "devices_per_round": 6}
    one, two = (simulate(f"jobs-{n}", tasks, f"--jobs={n}") for n in "12")
    assert (one.wait(), two.wait()) == (0, 0), two
    assert_same_results(tmp_path)
    assert re.search("Counting: not all workers are used, .* keeps state", two.output), two
    assert re.search(r"worker process \d+ was ended by signal 9", two.output), two
    assert re.search(r'ZeroDivisionError .* no such batch. File "apps.py"', two.output), two


@pytest.mark.slow
def test_a_devices_privacy_ledger_counts_what_workers_have_spent(simulate, tmp_path):
    tasks = {"t": DIGITS | {"privacy": {"epsilon": 8}, "max_rounds": 3, "devices_per_round": 2}}
    command = simulate("out", tasks, "--jobs=2", fleet={"devices": 2})
    assert command.wait() == 0 and share_in_workers(command) > 0.5, command
    spent = [json.loads(line)["epsilon"] for line in results(tmp_path / "out")[0].splitlines()]
    assert 0 < spent[0] < spent[1] < spent[2] <= 8


@pytest.mark.slow
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_no_worker_outlives_the_simulation(simulate, number, status):
    def is_running(process):
        with suppress(psutil.NoSuchProcess):
            return process.status() != psutil.STATUS_ZOMBIE

    command = simulate("out", {"t": DIGITS | {"max_rounds": 10_000}}, "--jobs=2")
    command.says("round 2")
    workers = psutil.Process(command.pid).children()
    assert len(workers) == 2
    command.signal(number)
    assert command.wait() == status
    wait_for(lambda: not any(map(is_running, workers)), command)


@pytest.mark.parametrize("option", [{"jobs": 0}, {"jobs": 2.5}, {"threads": 5000}, {"ray": ""}])
def test_a_wrong_option_is_refused_before_anything_is_written(tmp_path, option):
    with pytest.raises(InputError, match=f"{next(iter(option))} must be"):
        fedflock.simulate({"tasks": {"t": DIGITS}}, tmp_path / "out", **option)
    assert not (tmp_path / "out").exists()
