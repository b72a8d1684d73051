"""`results.jsonl`: a line for each finished run, with all that tables and plots need."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from statistics import fmean

from pydantic import BaseModel, ConfigDict, ValidationError

from fedflock.simulation.study.plan import Trial
from fedflock_common.errors import InputError
from fedflock_common.io.files import write_atomically
from fedflock_server.state.records import RoundRecord, RunStatus, Summary, TaskStatus
from fedflock_server.workflow import Task


class TaskResult(BaseModel):
    model_config = ConfigDict(ser_json_inf_nan="constants")  # a selector may note anything

    status: TaskStatus
    test_accuracy: float | None
    """The mean over the last `test_rounds` rounds."""
    seconds: list[float]
    """When each round ended, counted from the task's start."""
    accuracies: list[float]
    """On validation data, after each round."""
    training_shares: list[float]
    """Of the devices chosen, the share that had drawn each of the training settings."""
    notes: dict[str, float]
    """The means of the selector's own figures."""


class Result(BaseModel):
    id: str
    setting: str
    method: str
    seed: int
    status: RunStatus
    completion_s: float
    bytes_up: int
    bytes_down: int
    tasks: dict[str, TaskResult]


def condense(trial: Trial, summary: Summary, folder: Path) -> Result:
    """From the folder of a run that has ended."""
    with (folder / "rounds.jsonl").open("rb") as lines:
        records = [RoundRecord.model_validate_json(line) for line in lines]
    specs = trial.workflow().tasks
    return Result(
        id=trial.id,
        setting=trial.setting,
        method=trial.method,
        seed=trial.seed,
        status=summary.status,
        completion_s=summary.completion_s or 0.0,
        bytes_up=summary.bytes_up,
        bytes_down=summary.bytes_down,
        tasks={
            name: _condense_task(
                specs[name], task.status, task.started_s, [r for r in records if r.task == name]
            )
            for name, task in summary.tasks.items()
        },
    )


def _condense_task(
    spec: Task, status: TaskStatus, started_s: float | None, rounds: Sequence[RoundRecord]
) -> TaskResult:
    last = (getattr(r, f"test_{spec.metric}") for r in rounds[-spec.test_rounds :])
    tested = [accuracy for accuracy in last if accuracy is not None]
    drawn = Counter(device.setting for r in rounds for device in r.devices)
    notes = sorted({name for r in rounds for name in r.notes})
    return TaskResult(
        status=status,
        test_accuracy=round(fmean(tested), 6) if tested else None,
        seconds=[float(f"{r.finished_s - (started_s or 0):.5g}") for r in rounds],
        accuracies=[round(getattr(r, f"validation_{spec.metric}"), 5) for r in rounds],
        training_shares=[
            round(drawn[n] / (drawn.total() or 1), 4) for n in range(len(spec.training))
        ],
        notes={
            name: float(f"{fmean(r.notes[name] for r in rounds if name in r.notes):.5g}")
            for name in notes
        },
    )


def read_results(path: Path) -> dict[str, Result]:
    """By the id of their trial."""
    results = {}
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        if not line.strip():
            continue
        try:
            result = Result.model_validate_json(line)
        except ValidationError:
            raise InputError(
                f"{path}:{number}: this is no run's result; delete the line to repeat its run"
            ) from None
        results[result.id] = result
    return results


def write_results(path: Path, results: Iterable[Result]) -> None:
    """In an order that does not depend on which run ended first."""
    ordered = sorted(results, key=lambda r: (r.setting, r.method, r.seed, r.id))
    write_atomically(path, "".join(f"{r.model_dump_json()}\n" for r in ordered).encode())
