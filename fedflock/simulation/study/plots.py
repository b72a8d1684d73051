"""Plots accuracy against rounds and time: a figure for each setting, a row for each task."""

import io
from collections.abc import Sequence
from typing import Final

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator
from numpy.typing import NDArray

from fedflock.simulation.study.estimates import margin_factor
from fedflock.simulation.study.results import TaskResult
from fedflock.simulation.study.tables import ByMethod

Floats = NDArray[np.float64]

_POINTS = 400
_LINEAR_RATIO = 10
"""If one method takes more than this many times another's time, the time axis is logarithmic."""
_DASHES: Final = ("-", "--", ":", "-.")


def mean_curve(tasks: Sequence[TaskResult], by_time: bool) -> tuple[Floats, Floats, Floats]:
    """Return the x values, the mean score (a fraction in percent), and half of its 95% interval.

    A run that has ended stays in the mean with its last accuracy. Two seeds get no interval,
    since it would cover the whole plot.
    """
    ends = [task.seconds if by_time else range(1, len(task.seconds) + 1) for task in tasks]
    first, last = max(each[0] for each in ends), max(each[-1] for each in ends)
    grid = np.linspace(first, last, _POINTS if by_time else int(last), dtype=np.float64)
    curves = min(task.scale for task in tasks) * np.array(
        [
            np.take(task.accuracies, np.searchsorted(each, grid, side="right") - 1)
            for task, each in zip(tasks, ends, strict=True)
        ]
    )
    seeds = len(tasks)
    margin = margin_factor(seeds) * curves.std(axis=0, ddof=1) if seeds > 2 else 0 * grid
    return grid, curves.mean(axis=0), margin


@matplotlib.rc_context({"text.parse_math": False, "font.size": 9})  # $ in a name is not math
def plot(title: str, methods: ByMethod) -> bytes:
    """Return the figure as a PNG. At least one of the methods must have a result."""
    image = io.BytesIO()
    draw_figure(title, methods).savefig(image, format="png", dpi=90)
    return image.getvalue()


def draw_figure(title: str, methods: ByMethod) -> Figure:
    names = list(dict.fromkeys(name for runs in methods.values() for r in runs for name in r.tasks))
    figure = Figure(figsize=(11, 1.2 + 2.6 * len(names)), layout="constrained")
    rows = figure.subplots(len(names), 2, sharey="row", squeeze=False)
    legend = {}
    for number, (method, runs) in enumerate(methods.items()):
        style = Line2D([], [], color=f"C{number % 10}", linestyle=_DASHES[number // 10 % 4])
        if runs:
            legend[f"{method} ({len(runs)})"] = style
        for name, (by_round, by_time) in zip(names, rows, strict=True):
            if tasks := [r.tasks[name] for r in runs if name in r.tasks and r.tasks[name].seconds]:
                _draw(by_round, style, *mean_curve(tasks, by_time=False))
                _draw(by_time, style, *mean_curve(tasks, by_time=True))
    for name, (by_round, by_time) in zip(names, rows, strict=True):
        task = next(r.tasks[name] for runs in methods.values() for r in runs if name in r.tasks)
        unit = ", %" if task.is_fraction else ""
        by_round.set(xlabel="round", ylabel=f"{name}: validation {task.metric}{unit}")
        by_round.xaxis.set_major_locator(MaxNLocator(integer=True))
        by_time.set(xlabel="simulated seconds since the task began")
        ends_s = [np.max(line.get_xdata()) for line in by_time.lines]
        if ends_s and max(ends_s) > _LINEAR_RATIO * min(ends_s) > 0:
            by_time.set_xscale("log")
            by_time.xaxis.set_major_formatter("{x:g}")
            by_time.xaxis.set_minor_formatter("")
    figure.suptitle(title)
    handles, labels = list(legend.values()), list(legend)
    figure.legend(handles, labels, loc="outside right upper", title="method (seeds)")
    return figure


def _draw(axes: Axes, style: Line2D, x: Floats, mean: Floats, margin: Floats) -> None:
    color, dashes = style.get_color(), style.get_linestyle()
    axes.plot(x, mean, color=color, linestyle=dashes, linewidth=1, marker="o", ms=3, markevery=[-1])
    # Keep the band out of the axis limits: with few seeds it is far wider than the curves' spread.
    limits = axes.dataLim.frozen()
    axes.fill_between(x, mean - margin, mean + margin, color=color, alpha=0.08, linewidth=0)
    axes.dataLim.set(limits)
    axes.grid(alpha=0.3)
