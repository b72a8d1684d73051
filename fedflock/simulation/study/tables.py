"""A study's figures, as a table to read and as CSV."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import fmean

from fedflock.simulation.study.estimates import Estimate, Figure, difference, mean
from fedflock.simulation.study.plan import Study
from fedflock.simulation.study.results import Result
from fedflock_common.io.spreadsheet import Cell, to_csv

ByMethod = Mapping[str, Sequence[Result]]

_KEY = """\
Means over seeds ± half of the 95% interval. "vs first" pairs each run with the first method's
run of the same seed. ≥ and ≤ mark a mean that holds a run which fell short, at the value where
that run stopped; ? means that both sides did.
"""


@dataclass(frozen=True)
class _Metric:
    name: str
    measure: Callable[[Result], Figure]
    in_percent: bool = True
    """Whether it is compared with the baseline as a ratio, rather than in its own unit."""
    table_compares: bool = False

    def of(self, results: Iterable[Result]) -> dict[int, Figure]:
        return {result.seed: self.measure(result) for result in results}

    def estimates(self, methods: ByMethod, method: str) -> tuple[Estimate, Estimate | None]:
        first, figures = next(iter(methods)), self.of(methods[method])
        baseline = self.of(methods[first] if method != first else [])
        return mean(figures), difference(figures, baseline, percent=self.in_percent)


def _metrics(study: Study) -> list[_Metric]:
    metrics = [
        _Metric("seconds", lambda r: _cost(r, r.completion_s), table_compares=True),
        _Metric("rounds", lambda r: _cost(r, sum(len(t.seconds) for t in r.tasks.values()))),
        _Metric("MB sent", lambda r: _cost(r, (r.bytes_up + r.bytes_down) / 1e6)),
        _Metric("test accuracy %", _accuracy, in_percent=False, table_compares=True),
    ]
    if study.reach:
        metrics.append(_Metric(f"rounds to {study.reach * 100:g}%", partial(_reach, study.reach)))
    return metrics


def _cost(result: Result, value: float) -> Figure:
    return Figure(value, cut_short=result.status != "completed")


def _accuracy(result: Result) -> Figure:
    """The mean over the tasks. One that was never tested counts as 0, which makes it a bound."""
    accuracies = [task.test_accuracy for task in result.tasks.values()]
    return Figure(100 * fmean(each or 0 for each in accuracies), cut_short=None in accuracies)


def _reach(accuracy: float, result: Result) -> Figure:
    rounds, cut_short = 0, False
    for task in result.tasks.values():
        first = next((n for n, got in enumerate(task.accuracies, 1) if got >= accuracy), None)
        rounds += first or len(task.accuracies)
        cut_short |= first is None
    return Figure(rounds, cut_short)


def group(study: Study, results: Iterable[Result]) -> dict[str, ByMethod]:
    """By setting, then by method, in the study's order."""
    groups: dict[str, dict[str, list[Result]]] = {
        setting: {method: [] for method in study.methods} for setting in study.settings
    }
    for result in results:
        groups[result.setting][result.method].append(result)
    return dict(groups)


def markdown(study: Study, results: Sequence[Result]) -> str:
    parts = []
    for setting, methods in group(study, results).items():
        if setting:
            parts.append(f"## {_plain(setting)}\n")
        parts.append(_aligned(list(_rows(study, methods))))
    return "\n".join([*parts, _KEY])


def _rows(study: Study, methods: ByMethod) -> Iterator[list[str]]:
    metrics = _metrics(study)
    header = ["method", "seeds run", "missed"]
    for metric in metrics:
        header += [metric.name, "vs first"] if metric.table_compares else [metric.name]
    yield header
    for method, results in methods.items():
        row = [_plain(method), f"{len(results)} of {len(study.seeds)}"]
        if results:
            row.append(str(sum(result.status != "completed" for result in results)))
            for metric in metrics:
                own, versus = metric.estimates(methods, method)
                row.append(_spell(own))
                if metric.table_compares:
                    row.append(_spell(versus, "+", "%" if metric.in_percent else ""))
        yield row + [""] * (len(header) - len(row))


def _spell(estimate: Estimate | None, sign: str = "", unit: str = "") -> str:
    if estimate is None:
        return ""
    if estimate.bound == "unknown":
        return "?"
    size = abs(estimate.mean)
    digits = 0 if size >= 1000 else 3 if size < 1 and not sign else 1
    text = {"at least": "≥ ", "at most": "≤ "}.get(estimate.bound, "")
    text += f"{estimate.mean:{sign}.{digits}f}{unit}"
    return text if estimate.margin is None else f"{text} ± {estimate.margin:.{digits}f}"


def _aligned(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, row, widths))} |\n" for row in rows)


def _plain(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def summary_csv(study: Study, results: Sequence[Result]) -> str:
    """The table unrounded: a row for each setting, method and metric."""
    parts = ["mean", "margin", "bound", "seeds"]
    rows: list[Sequence[Cell]] = [
        ["setting", "method", "metric", *parts, *(f"vs_first_{part}" for part in parts)]
    ]
    for setting, methods in group(study, results).items():
        for method in filter(methods.get, methods):
            for metric in _metrics(study):
                pair = metric.estimates(methods, method)
                cells = [getattr(estimate, part, None) for estimate in pair for part in parts]
                rows.append([setting, method, metric.name, *cells])
    return to_csv(rows)


def runs_csv(results: Sequence[Result]) -> str:
    """A row for each task of each run."""
    run_keys = ["setting", "method", "seed", "status", "completion_s", "bytes_up", "bytes_down"]
    task_keys = ["task", "task_status", "rounds", "task_s", "validation_accuracy", "test_accuracy"]
    rows: list[Sequence[Cell]] = [run_keys + task_keys]
    for result in results:
        for name, task in result.tasks.items():
            last = [task.seconds[-1], task.accuracies[-1]] if task.seconds else [None, None]
            run = [getattr(result, key) for key in run_keys]
            rows.append([*run, name, task.status, len(task.seconds), *last, task.test_accuracy])
    return to_csv(rows)
