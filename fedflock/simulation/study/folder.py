"""A study's output folder. Resuming and every other file in it derive from `results.jsonl`."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedflock.simulation.study import plots, tables
from fedflock.simulation.study.plan import Plan, slug
from fedflock.simulation.study.results import RunResult, read_results, write_results
from fedflock_common.errors import InputError
from fedflock_common.io.files import try_lock, write_atomically


class StudyFolder:
    """Stores a study's results in its output folder, and writes the tables and plots from them."""

    def __init__(self, plan: Plan, path: Path) -> None:
        self._plan, self._path = plan, path
        self.runs = path / "runs"
        self.results = read_results(path / "results.jsonl")
        """This includes runs that the study no longer asks for, which are kept but not shown."""

    def add(self, result: RunResult) -> None:
        self.results[result.id] = result
        write_results(self._path / "results.jsonl", self.results.values())
        self.write_tables()

    def current(self) -> list[RunResult]:
        return [self.results[t.id] for t in self._plan.trials if t.id in self.results]

    def write_tables(self) -> str:
        """Write the Markdown table and the CSV files, and return the Markdown."""
        study, results = self._plan.study, self.current()
        table = tables.markdown(study, results)
        self._write("table.md", table.encode())
        self._write("summary.csv", tables.summary_csv(study, results).encode())
        self._write("runs.csv", tables.runs_csv(results).encode())
        return table

    def write_plots(self) -> None:
        groups = tables.group(self._plan.study, self.current())
        for number, (setting, methods) in enumerate(groups.items(), 1):
            name = slug(f"accuracy {number} {setting}" if setting else "accuracy") + ".png"
            if any(methods.values()):
                self._write(name, plots.plot(setting, methods))
            else:  # an existing plot is stale: it shows another workflow's runs
                (self._path / name).unlink(missing_ok=True)

    def _write(self, name: str, data: bytes) -> None:
        write_atomically(self._path / name, data, durable=False)


@contextmanager
def open_folder(plan: Plan, path: Path) -> Iterator[StudyFolder]:
    try:
        if (lock := try_lock(path / "runs")) is None:
            raise InputError(f"another fedflock is running in {path}; choose another --out")
        with lock:
            yield StudyFolder(plan, path)
    except OSError as error:
        raise InputError(f"cannot keep a study in {path}: {error.strerror or error}") from error
