"""Has a release make the files in stored/NAME: `python -m tests.compatibility.make_stored NAME`."""

import base64
import json
import re
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
import tarfile
import tempfile
from contextlib import closing
from datetime import datetime, timezone
from pathlib import Path

import yaml

from tests.compatibility import fleets, served
from tests.compatibility.releases import HERE, RELEASES
from tests.processes import Terminals

FAR_OFF = datetime(9000, 1, 1, tzinfo=timezone.utc).timestamp()
TEST_KEYS = "These are test keys. They are public and protect nothing: use them for no fleet.\n"

_ON_SERVER = {"validation": "validation.csv", "test": "test.csv"}
_FAULTS = {"dataset": fleets.classes(**_ON_SERVER), "model": "mlp", **fleets.PATIENT}
WORKFLOWS = {
    "finished": {
        "fleet": {"devices": 3},
        "join_wait_s": 80,
        "scheduler": "heft",
        "tasks": {
            "faults": _FAULTS | {"max_rounds": 3, "selector": "random", "training": {"epochs": 5}},
            "wear": {
                "after": "faults",
                "dataset": fleets.numbers(),
                "model": "mlp",
                "loss": "mse",
                "max_rounds": 2,
                **fleets.PATIENT,
            },
        },
    },
    "killed": {
        "fleet": {"devices": 2},
        "join_wait_s": 80,
        "tasks": {"faults": _FAULTS | {"max_rounds": 7}},
    },
    "simulated": {
        "fleet": {
            "devices": 8,
            "partition": {"dirichlet": 1},
            "samples_per_second": [150, 600, 3000],
            "links": ["wifi", "lte"],
        },
        "clusters": 2,
        "scheduler": "heft",
        "tasks": {
            "faults": {
                "dataset": fleets.classes(path="fleet.csv", **_ON_SERVER),
                "model": "mlp",
                "selector": "fedmix",
                "devices_per_round": 3,
                "max_rounds": 12,
                "training": {"epochs": 6, "batch_size": 4, "learning_rate": 0.0005},
            }
        },
    },
}
TABLES = {"pump": 63, "fan": 42, "sold": 42, "validation": 30, "test": 30, "fleet": 240, "new": 6}


def finish_a_run(terminals, **by):
    """It enrols three devices with the keys that the killed run then uses."""
    keys = ("--keys", "killed/state/keys")
    server = fleets.start_server(terminals, "finished.yaml", "finished", *keys, **by)
    devices = [
        fleets.start_device(terminals, name, ["faults", "wear"], "--join-file", "invite", **by)
        for name in ("pump", "fan", "sold")
    ]
    assert [each.wait() for each in (server, *devices)] == [0] * 4


def kill_a_server(terminals, **by):
    folder = terminals.folder
    server = fleets.start_server(terminals, "killed.yaml", "killed", **by)
    terminals.run("devices", "killed", "--revoke", "sold", **by)
    for name, life in (("open", "30d"), ("expired", "1s")):
        invite = terminals.run("invite", "killed", "--expires", life, **by)
        (folder / f"invite-{name}").write_text(invite)
    for name in ("pump", "fan"):
        fleets.start_device(terminals, name, ["faults"], "--speed", 40, **by)
    fleets.wait_for_rounds(terminals, server, "killed", 3)
    terminals.close()
    assert (folder / "killed/state/run.db-wal").stat().st_size

    # An invite lasts a year at most. This is the one value that the release did not write.
    with closing(sqlite3.connect(folder / "killed/state/keys/registry.db")) as registry, registry:
        last = "SELECT max(expires) FROM invites"
        registry.execute(f"UPDATE invites SET expires = ? WHERE expires = ({last})", (FAR_OFF,))
    (folder / "killed/state/keys/README").write_text(TEST_KEYS)


def stop_a_simulation(terminals, **by):
    """Returns the rounds that the release adds when it goes on, in a copy."""
    simulation = terminals.start("simulate", "simulated.yaml", "--out", "simulated", **by)
    fleets.wait_for_rounds(terminals, simulation, "simulated", 4)
    simulation.signal(signal.SIGTERM)
    assert simulation.wait() == 130
    shutil.copytree(terminals.folder / "simulated", terminals.folder / "continued")
    terminals.run("simulate", "simulated.yaml", "--out", "continued", **by)
    return terminals.rounds("continued")[len(terminals.rounds("simulated")) :]


def make_runs(terminals, **by):
    """Returns what the release says of them."""
    for seed, (name, rows) in enumerate(TABLES.items()):
        fleets.write_table(terminals.folder / f"{name}.csv", rows, seed)
    for name, workflow in WORKFLOWS.items():
        (terminals.folder / f"{name}.yaml").write_text(yaml.safe_dump(workflow))
    finish_a_run(terminals, **by)
    kill_a_server(terminals, **by)
    continuation = stop_a_simulation(terminals, **by)
    for run in ("killed", "simulated"):
        task = terminals.summary(run)["tasks"]["faults"]
        assert task["rounds"] == len(terminals.rounds(run)) <= task["max_rounds"] - 3, run
    statuses = {}
    for run in WORKFLOWS:  # of a copy, since a reader of SQLite may write to its files
        copy = shutil.copytree(terminals.folder / run, terminals.folder / "copies" / run)
        statuses[run] = fleets.read_stopped_status(terminals, copy, **by)
    tasks = WORKFLOWS["finished"]["tasks"]
    predictions = {task: fleets.read_predictions(terminals, task, **by) for task in tasks}
    later = {str(each["round"]): each for each in continuation}
    return {"status": statuses, "predictions": predictions, "continuation": later}


def pack(folder, archive):
    """In an archive, since git keeps neither the mode 0600 nor an empty folder."""
    kept = [*WORKFLOWS, "*.yaml", "*.csv", "state-*", "invite-*"]
    tops = sorted(path for pattern in kept for path in folder.glob(pattern))
    with tarfile.open(archive, "w:xz", format=tarfile.USTAR_FORMAT) as packed:
        for path in (each for top in tops for each in (top, *sorted(top.rglob("*")))):
            if path.name == "report.html":  # megabytes of plotly.js
                continue
            if path.is_file():
                check_anonymous(path)
            packed.add(path, path.relative_to(folder), recursive=False, filter=_without_owner)


def _without_owner(entry):
    entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
    return entry


def check_anonymous(path):
    content = path.read_bytes()
    if path.suffix == ".safetensors":  # a short name may turn up among the weights by chance
        content = content[: 8 + int.from_bytes(content[:8], "little")]
    for ticket in re.findall(rb"ff1-([\w-]+)", content):
        content += base64.urlsafe_b64decode(ticket + b"==")
    folders = (tempfile.gettempdir(), Path.home(), HERE.parents[1], sys.prefix)
    patterns = [re.escape(f"{each}/") for each in folders]
    patterns += [
        rf"\b{re.escape(socket.gethostname())}\b",
        r"\b(?!127\.|0\.0\.0\.0)\d+(\.\d+){3}:\d",
    ]
    found = re.search("|".join(patterns).encode(), content)
    assert not found, f"{path} holds {found[0]}"


def write_json(path, areas):
    """With a line for each subject."""
    blocks = []
    for area, subjects in areas.items():
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in subjects.items()]
        blocks.append(f" {json.dumps(area)}: {{\n" + ",\n".join(lines) + "\n }")
    path.write_text("{\n" + ",\n".join(blocks) + "\n}\n")
    check_anonymous(path)


def describe_surface(source, terminals):
    script = [sys.executable, HERE / "surface.py"]
    areas = json.loads(subprocess.check_output(script, env=source.environment))
    assert Path(areas.pop("origin")).is_relative_to(source.folder)
    areas |= served.describe(terminals, before=source.take_over)
    return {
        area: {subject: list(dict.fromkeys(facts)) for subject, facts in sorted(subjects.items())}
        for area, subjects in areas.items()
    }


def main(name):
    release = {each.name: each for each in RELEASES}[name]
    release.stored.mkdir(parents=True, exist_ok=True)
    assert not any(release.stored.iterdir()), "what a release stored is never made again"
    with tempfile.TemporaryDirectory() as scratch:
        source = release.check_out(Path(scratch, "source"))
        for part in ("runs", "served"):
            Path(scratch, part).mkdir()
        with closing(Terminals(Path(scratch, "runs"))) as terminals:
            expected = make_runs(terminals, before=source.take_over)
            assert all(source.ran(terminals, command) for command in terminals.commands)
        pack(terminals.folder, release.stored / "files.tar.xz")
        write_json(release.stored / "expected.json", expected)
        with closing(Terminals(Path(scratch, "served"))) as terminals:
            write_json(release.stored / "surface.json", describe_surface(source, terminals))
    (release.stored / "README").write_text(f"files.tar.xz holds keys and credentials.\n{TEST_KEYS}")


if __name__ == "__main__":
    main(*sys.argv[1:])
