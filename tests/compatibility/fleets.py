"""Made-up tables, and the ways in which these tests start servers and devices."""

import csv
import io
import json
import random
import socket

from tests.processes import wait_for

PATIENT = {"deadline_s": 80, "report_window_s": 80, "quorum": 1}
"""With these keys a task waits for every device, however busy the machine is."""

_CENTRES = {"ok": (20, 1), "worn": (30, 4), "broken": (40, 1)}


def write_table(path, rows, seed):
    """`state` is a class that is easy to learn, and `wear` a number."""
    draws = random.Random(seed)
    lines = ["heat,shake,mode,wear,state"]
    for row in range(rows):
        state = list(_CENTRES)[row % 3]
        heat, shake = (draws.gauss(centre, centre / 12) for centre in _CENTRES[state])
        mode = draws.choice(["auto", "manual"])
        lines.append(f"{heat:.2f},{shake:.2f},{mode},{2 * heat + 5 * shake:.1f},{state}")
    path.write_text("\n".join(lines) + "\n")


def classes(**keys):
    return {"label": "state", "ignore": ["wear"], **keys}


def numbers(**keys):
    return {"label": "wear", "ignore": ["state"], **keys}


def one_thread():
    """For `before`. On a busy machine, torch's threads spend their time waiting for each other."""
    import torch

    torch.set_num_threads(1)


def start_server(terminals, workflow, out, *arguments, page="off", before=one_thread):
    """It returns once the server listens. Its invite is in `invite`."""
    where = ("--listen", terminals.address, "--page", page, "--invite-file", "invite")
    server = terminals.start("server", workflow, "--out", out, *where, *arguments, before=before)
    server.says("listening on")
    return server


def start_device(terminals, name, tasks, *arguments, table=None, **options):
    """Its table is NAME.csv, and its credential is in state-NAME. It declines no work."""
    data = [word for task in tasks for word in ("--data", f"{task}={table or name}.csv")]
    willing = ("--max-temperature", 1000, "--min-battery", 0, "--min-memory", 0, "--threads", 1)
    own = ("--name", name, "--state", f"state-{name}", "--server", terminals.address)
    return terminals.start("client", *own, *data, *willing, *arguments, **options)


def wait_for_rounds(terminals, command, out, number):
    """By summary.json, which is the last file that a round writes."""

    def enough():
        tasks = terminals.summary(out)["tasks"] if terminals.rounds(out) else {}
        return sum(task["rounds"] for task in tasks.values()) >= number

    wait_for(lambda: enough() or not command.running, command)
    assert enough(), command.output


def read_status(terminals, run, *arguments, **options):
    return json.loads(terminals.run("status", run, "--json", *arguments, **options))


def read_stopped_status(terminals, run, **options):
    """It dials a port that is held and refuses, since the run's old port may be anyone's now."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{held.getsockname()[1]}"
        return read_status(terminals, run, "--server", address, **options)


def read_predictions(terminals, task, **options):
    printed = terminals.run("predict", "finished", task, "new.csv", "--probabilities", **options)
    return list(csv.DictReader(io.StringIO(printed)))
