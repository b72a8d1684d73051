"""`fedflock compare` simulates each method, setting and seed, and tabulates the results."""

import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedflock.cli.options import Data, Set
from fedflock_common.errors import FedflockError, InputError, require_extra
from fedflock_common.io.text import count, printable

if TYPE_CHECKING:
    from fedflock.simulation.study.folder import StudyFolder
    from fedflock.simulation.study.workers import Outcomes


def compare(
    study: Annotated[Path, typer.Argument(help="The study file.")],
    out: Annotated[
        Path | None, typer.Option(help="The folder for results. By default runs/<study>.")
    ] = None,
    data: Data = None,
    changes: Set = None,
    method: Annotated[list[str] | None, typer.Option(help="Run only these methods.")] = None,
    setting: Annotated[list[str] | None, typer.Option(help="Run only these settings.")] = None,
    seed: Annotated[list[int] | None, typer.Option(help="Run only these seeds.")] = None,
    jobs: Annotated[
        int | None, typer.Option(min=1, help="Parallel runs. By default one per core, up to 8.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Spread the runs over this Ray cluster.")
    ] = None,
    no_run: Annotated[bool, typer.Option("--no-run", help="Only tabulate saved results.")] = False,
) -> None:
    """Compare methods in the simulator, over settings and seeds. Repeat it to resume."""
    require_extra("server", "scipy", "matplotlib")
    from fedflock.simulation.study.folder import open_folder
    from fedflock.simulation.study.plan import load_plan
    from fedflock.simulation.study.workers import in_processes, on_ray
    from fedflock_server.workflow.reading import parse_overrides

    plan = load_plan(study, parse_overrides(changes or []))
    wanted = plan.only(setting or [], method or [], seed or [])
    out = out or Path("runs", study.stem)
    data = data and data.absolute()
    failures = 0
    with open_folder(plan, out) as folder:
        done = len(folder.current())
        if others := len(folder.results) - done:
            _say(f"{count(others, 'result')} of other workflows or names: kept, but not shown")
        trials = [trial for trial in wanted if not no_run and trial.id not in folder.results]
        _say(f"{done} of {count(len(plan.trials), 'run')} done; {len(trials)} to run now, in {out}")
        if trials and ray is not None:
            failures = _collect(on_ray(trials, ray, data), folder, len(trials))
        elif trials:
            jobs = jobs or min(os.cpu_count() or 1, 8)
            failures = _collect(in_processes(trials, folder.runs, data, jobs), folder, len(trials))
        folder.write_plots()
        typer.echo(folder.write_tables(), nl=False)
    if failures:
        raise FedflockError(f"{count(failures, 'run')} broke off; repeat the command to try again")


def _collect(outcomes: "Outcomes", folder: "StudyFolder", total: int) -> int:
    """Save the results and return the number of failed runs. Bad input stops the whole study."""
    failures = 0
    with closing(outcomes):
        for number, (trial, outcome) in enumerate(outcomes, 1):
            if isinstance(outcome, InputError):
                raise InputError(f"{trial}: {outcome}")
            if isinstance(outcome, FedflockError):
                failures += 1
                _say(f"[{number}/{total}] {trial}: broke off: {outcome}")
            else:
                folder.add(outcome)
                _say(f"[{number}/{total}] {trial}: {outcome.status.replace('_', ' ')}")
    return failures


def _say(text: str) -> None:
    typer.echo(printable(text), err=True)
