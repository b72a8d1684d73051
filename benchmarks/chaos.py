"""A workflow on a real server and eight real clients, while they are killed, frozen and cut off.

    .venv/bin/python benchmarks/chaos.py --csv benchmarks/results/chaos.csv

Faults follow a seeded plan, and then stop; the run must complete with no round lost or repeated.
The exit status is 1 if a figure misses its limit.
"""

import argparse
import csv
import heapq
import itertools
import random
import signal
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from fedflock.testbed.relay import Relay
from fedflock_common.links import Link
from tests.processes import Terminals

DEVICES = [f"pi-{number}" for number in range(1, 9)]
LINKS = ("wifi", "lte", "wifi", "3g")
SPEEDS = (100, 120, 150)
TASKS = {
    "first": ("fedmix", []),
    "left": ("fedcsga", ["first"]),
    "right": ("oort", ["first"]),
    "last": ("random", ["left", "right"]),
}
ROUNDS_A_MINUTE = 8
"""Of each task: enough to outlast the faults."""
FAULTS = {
    # How many in a minute, and the longest time until each is undone.
    "server kills": (2.6, 4),
    "device kills": (3.5, 15),
    "device freezes": (3.5, 25),
    "link cuts": (5, 0),
    "link black holes": (2, 25),
}


def workflow(rounds):
    shared = {"dataset": "digits", "model": "mlp", "devices_per_round": 3, "max_rounds": rounds}
    tasks = {name: {**shared, "selector": s, "after": after} for name, (s, after) in TASKS.items()}
    return {
        "fleet": {"devices": len(DEVICES)},
        "min_devices": len(DEVICES),
        "join_wait_s": 3,  # or a restarted server would spend most of its short life waiting
        "clustering": "representative",
        "tasks": tasks,
    }


class Fleet:
    def __init__(self, terminals, stack):
        self.terminals, self.killed, self.down = terminals, [], set()
        self.restarts_s = []
        self.relays = {
            name: stack.enter_context(
                Relay(terminals.address, Link.model_validate(link).channel(0, name))
            )
            for name, link in zip(DEVICES, itertools.cycle(LINKS))
        }
        self.processes = {}
        for name in ["server", *DEVICES]:
            self.start(name)

    def start(self, name):
        if name == "server":
            self.processes[name] = self.terminals.server()
            self.restarts_s.append(time.monotonic())
            return
        index = DEVICES.index(name)
        options = ("--shard", index + 1, "--speed", SPEEDS[index % len(SPEEDS)])
        address = self.relays[name].address
        self.processes[name] = self.terminals.client(name, "--server", address, *options)

    def strike(self, fault, name):
        """Returns what undoes it."""
        process = self.processes[name]
        if fault.endswith("kills"):
            self.killed.append(process)
            process.kill()
            return lambda: self.start(name)
        if fault == "device freezes":
            process.signal(signal.SIGSTOP)
            return lambda: process.signal(signal.SIGCONT)
        if fault == "link cuts":
            self.relays[name].cut()
        else:
            self.relays[name].black_hole(True)
        return lambda: self.relays[name].black_hole(False)

    def over(self):
        return "server" not in self.down and not self.processes["server"].running


class Ledger:
    """Watches rounds.jsonl, which must only ever grow."""

    def __init__(self, terminals):
        self._terminals, self.rounds, self.lost, self.commits_s = terminals, [], 0, []

    def look(self):
        rounds = self._terminals.rounds()
        self.lost += sum(a != b for a, b in zip(self.rounds, rounds, strict=False))
        self.lost += max(0, len(self.rounds) - len(rounds))
        if len(rounds) > len(self.rounds):
            self.commits_s.append(time.monotonic())
        self.rounds = rounds


def torment(fleet, ledger, seconds, rng):
    """Returns how many faults of each kind struck, and for how long they went on."""
    started, order, struck = time.monotonic(), itertools.count(), Counter()
    plan = [
        (rng.uniform(0, seconds), next(order), fault, None)
        for fault, (a_minute, _) in FAULTS.items()
        for _ in range(round(a_minute * seconds / 60))
    ]
    heapq.heapify(plan)
    while not fleet.over() and (plan or time.monotonic() < started + seconds):
        ledger.look()
        now = time.monotonic() - started
        if not plan or plan[0][0] > now:
            time.sleep(0.2)
            continue
        _, _, what, name = heapq.heappop(plan)
        if name:
            what()
            fleet.down.remove(name)
            continue
        victims = [n for n in (["server"] if "server" in what else DEVICES) if n not in fleet.down]
        if not victims:
            heapq.heappush(plan, (now + 2, next(order), what, None))
            continue
        fleet.down.add(name := rng.choice(victims))
        undo = fleet.strike(what, name)
        struck[what] += 1
        heapq.heappush(plan, (now + rng.uniform(0, FAULTS[what][1]), next(order), undo, name))
    return struck, time.monotonic() - started


def waits_for_a_commit(restarts_s, commits_s):
    """After each restart, unless another came first."""
    for start, end in itertools.pairwise([*restarts_s[1:], float("inf")]):
        yield from [commit - start for commit in commits_s if start < commit < end][:1]


def measure(folder, minutes, seed):
    """Rows of a figure's name, its value, its limit and whether it keeps it."""
    rounds = max(1, round(ROUNDS_A_MINUTE * minutes))
    with closing(Terminals(folder)) as terminals, ExitStack() as stack:
        terminals.workflow(workflow(rounds))
        fleet, ledger = Fleet(terminals, stack), Ledger(terminals)
        started = time.monotonic()
        give_up_s = started + 300 + 180 * minutes
        while not (ledger.rounds or fleet.over() or time.monotonic() > give_up_s):
            time.sleep(0.2)
            ledger.look()
        struck, faulty_s = torment(fleet, ledger, 60 * minutes, random.Random(seed))
        while not fleet.over() and time.monotonic() < give_up_s:
            time.sleep(0.2)
            ledger.look()
        ledger.look()
        whole_s, summary = time.monotonic() - started, terminals.summary()
        spared = [each for each in terminals.commands if each not in fleet.killed]
        crashes = sum(not each.running and each.status != 0 for each in spared)
        tracebacks = sum("Traceback" in each.output for each in terminals.commands)

    seen = Counter((line["task"], line["round"]) for line in ledger.rounds)
    missing = sum((task, n + 1) not in seen for task in TASKS for n in range(rounds))
    outcomes = Counter(each["outcome"] for line in ledger.rounds for each in line["devices"])
    waits = list(waits_for_a_commit(fleet.restarts_s, ledger.commits_s)) or [float("nan")]
    at_least = {
        "seconds of faults": (round(faulty_s), 60 * minutes),
        "server kills": (struck["server kills"], 2 * minutes),
        "device kills and freezes": (
            struck["device kills"] + struck["device freezes"],
            5 * minutes,
        ),
        "link cuts and black holes": (struck["link cuts"] + struck["link black holes"], 1),
    }
    none = {
        "rounds lost or changed": ledger.lost + missing,
        "rounds repeated": sum(seen.values()) - len(seen),
        "processes that failed by themselves": crashes,
        "tracebacks": tracebacks,
    }
    others = {
        "rounds committed": len(ledger.rounds),
        "seconds in all": round(whole_s),
        "median seconds from a restart to a commit": round(statistics.median(waits), 1),
        "most seconds from a restart to a commit": round(max(waits), 1),
        **{f"updates {outcome}": number for outcome, number in sorted(outcomes.items())},
        "lowest test accuracy": round(
            min(task["test_accuracy"] or 0 for task in summary["tasks"].values()), 3
        ),
    }
    return [
        ("status", summary["status"], "completed", summary["status"] == "completed"),
        *((name, got, f">= {least:g}", got >= least) for name, (got, least) in at_least.items()),
        *((name, got, 0, got == 0) for name, got in none.items()),
        *((name, got, "", True) for name, got in others.items()),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=10, help="how long the faults go on")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--csv", type=Path, help="write the figures here too")
    options = parser.parse_args()
    folder = Path(tempfile.mkdtemp(prefix="fedflock-chaos-"))
    print(f"the run and every process's log are in {folder}", flush=True)
    rows = measure(folder, options.minutes, options.seed)
    for name, value, limit, kept in rows:
        print(f"{name:44}{value!s:>10}  {limit!s:10}{'' if kept else 'MISSED'}")
    if options.csv:
        with options.csv.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerows([("figure", "measured", "limit", "ok"), *rows])
    return 0 if all(kept for *_, kept in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
