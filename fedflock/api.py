"""The commands as functions, for scripts and notebooks. Progress goes to the logger `fedflock`."""

import asyncio
import socket
from collections.abc import Coroutine, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fedflock_common.errors import require_server

if TYPE_CHECKING:
    from fedflock_server.state.records import RoundRecord, Summary
    from fedflock_server.workflow import Workflow

T = TypeVar("T")
PathLike = str | Path


@dataclass(frozen=True)
class Result:
    folder: Path
    """Give it to `load_model`."""
    summary: "Summary"

    def rounds(self) -> "list[RoundRecord]":
        from fedflock_server.state.records import RoundRecord

        lines = (self.folder / "rounds.jsonl").read_bytes().splitlines()
        return [RoundRecord.model_validate_json(line) for line in lines]


def run(
    workflow: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    data: PathLike | None = None,
    seed: int | None = None,
    set: Mapping[str, Any] | None = None,
) -> Result:
    """`fedflock run`. The workflow is a file, or a mapping of the same keys.

    A missed target is a status in the result. Bad input raises `InputError`, and a run that cannot
    go on `FedflockError`. The same `out` resumes.
    """
    settings = _read(workflow, seed, set)
    from fedflock.testbed.launcher import for_local_fleet, run_locally
    from fedflock_common.data.datasets import data_folder
    from fedflock_server.jobs.run import open_run

    out, data = Path(out).expanduser(), data_folder(data)
    with open_run(for_local_fleet(settings), out, data) as opened:
        return Result(out, _wait(run_locally(opened, data)))


def simulate(
    workflow: PathLike | Mapping[str, Any],
    out: PathLike,
    *,
    data: PathLike | None = None,
    seed: int | None = None,
    set: Mapping[str, Any] | None = None,
) -> Result:
    """`fedflock simulate`, with the arguments of `run`."""
    settings = _read(workflow, seed, set)
    from fedflock.simulation import simulator
    from fedflock_common.data.datasets import data_folder

    out = Path(out).expanduser()
    return Result(out, simulator.simulate(settings, out, data_folder(data)))


def join(
    invite: str | None = None,
    *,
    data: Mapping[str, PathLike] | None = None,
    models: Mapping[str, str] | None = None,
    state: PathLike | None = None,
    name: str | None = None,
) -> str:
    """`fedflock client`: be a device until the run is over, and return the run's status.

    `data` and `models` (each `file.py:build`) go by task. The invite is needed only the first time.
    """
    from fedflock_client.device import run_device
    from fedflock_client.options import DeviceOptions

    options = DeviceOptions(
        join=invite,
        data={task: str(Path(path).expanduser()) for task, path in (data or {}).items()},
        models=[f"{task}={reference}" for task, reference in (models or {}).items()],
        state=Path(state).expanduser() if state else None,
        name=name or socket.gethostname(),
    )
    return _wait(run_device(options))


def _read(
    workflow: PathLike | Mapping[str, Any], seed: int | None, changes: Mapping[str, Any] | None
) -> "Workflow":
    require_server()
    from fedflock_server.workflow.reading import check_workflow, load_workflow

    changes = {**(changes or {}), **({} if seed is None else {"seed": seed})}
    if isinstance(workflow, Mapping):
        return check_workflow(workflow, changes)
    return load_workflow(Path(workflow).expanduser(), changes)


def _wait(work: Coroutine[Any, Any, T]) -> T:
    """On a thread of its own, since a notebook's already runs an event loop."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)
    try:
        with ThreadPoolExecutor(1) as thread:
            try:
                return thread.submit(loop.run_until_complete, task).result()
            finally:
                loop.call_soon_threadsafe(task.cancel)  # if we were interrupted
    finally:
        loop.close()
