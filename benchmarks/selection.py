"""Milliseconds to choose 100 of 10,000 devices: python -m benchmarks.selection

It times the selector's `choose` inside the real coordinator, and the coordinator's describing of
the candidates before it. Each is a median over the rounds.
"""

import time
from statistics import median

import numpy as np

from fedflock_common.models.score import Score
from fedflock_common.models.training import WorkMetrics
from fedflock_common.wire.orders import Report, ShardSummary, Transfer
from fedflock_server.coordinator import Coordinator
from fedflock_server.rounds.task import TaskRun
from fedflock_server.selection import SELECTORS
from fedflock_server.state import commands, events
from fedflock_server.state.run_state import RunState
from fedflock_server.workflow import Workflow

DEVICES, COHORT_SIZE, ROUNDS = 10_000, 100, 6


def timed(owner: type, method: str) -> list[float]:
    taken, plain = [], getattr(owner, method)

    def wrapper(*arguments):
        started = time.perf_counter()
        result = plain(*arguments)
        taken.append(time.perf_counter() - started)
        return result

    setattr(owner, method, wrapper)
    return taken


def run_rounds(selector: str, devices: int, cohort_size: int, rounds: int) -> list[commands.Commit]:
    task = {
        "dataset": "mnist",
        "model": "mlp",
        "devices_per_round": cohort_size,
        "max_rounds": rounds,
    }
    workflow = Workflow.model_validate(
        {"fleet": {"devices": devices}, "tasks": {"a": task | {"selector": selector}}}
    )
    coordinator = Coordinator(workflow, RunState(), model_bytes={"a": 10**6}, clock="virtual")
    rng, commits = np.random.default_rng(0), []
    pending: list[events.Event] = []
    for id in workflow.fleet.ids:
        labels = tuple(rng.multinomial(500, rng.dirichlet([0.3] * 10)).tolist())
        pace = (1 / rng.choice([150, 600, 3000]),)
        held = ShardSummary(samples=500, labels=labels, seconds_per_sample=pace)
        pending.append(events.Joined(id, {"a": held}))
    while pending:
        for command in coordinator.handle(pending.pop(), 0.0):
            if isinstance(command, commands.Send):
                moved, metrics = (
                    Transfer(10**6, rng.uniform(0.1, 2)),
                    WorkMetrics(500, 1, *rng.random(3)),
                )
                done = {"status": "done", "metrics": metrics, "download": moved, "upload": moved}
                report = Report(order=command.order.id, **done)
                pending.append(events.Reported(command.device, report))
            elif isinstance(command, commands.Aggregate):
                pending.append(events.Evaluated(task="a", validation=Score(2, 1.0, (2,), (1,))))
            elif isinstance(command, commands.Commit):
                commits.append(command)
    return commits


def choosing_ms(selector: str) -> tuple[float, float]:
    taken, described = timed(SELECTORS[selector], "choose"), timed(TaskRun, "candidates")
    run_rounds(selector, DEVICES, COHORT_SIZE, ROUNDS)
    return 1000 * median(taken[1:]), 1000 * median(described)


if __name__ == "__main__":
    for name in ("adaptive", "random", "fedcsga", "fedmix", "oort"):
        print("{}: choosing {:.1f}, describing {:.1f}".format(name, *choosing_ms(name)), flush=True)
