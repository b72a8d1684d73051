"""Tables, CSV and curves, from results that are small enough to work out by hand."""

import csv
import io
from pathlib import Path

import pytest

from fedflock.simulation.study.plan import Study
from fedflock.simulation.study.plots import draw_figure, mean_curve, plot
from fedflock.simulation.study.results import RunResult, TaskResult
from fedflock.simulation.study.tables import group, markdown, runs_csv, summary_csv


def task(accuracies=(0.2, 0.6), seconds=(1, 2), test=0.5):
    return TaskResult(
        status="completed",
        test_accuracy=test,
        seconds=seconds,
        accuracies=accuracies,
        training_shares=[1],
        notes={},
    )


def result(method, seed, seconds=10, status="completed", setting="", **tasks):
    return RunResult(
        id=f"{method}{seed}",
        setting=setting,
        method=method,
        seed=seed,
        status=status,
        completion_s=seconds,
        bytes_up=0,
        bytes_down=0,
        tasks=tasks or {"t": task()},
    )


def study(methods=("old", "new"), **keys):
    return Study(workflow=Path(), methods=list(methods), **keys)


def table(results, **keys):
    """The cells of each method's row."""
    lines = [line for line in markdown(study(**keys), results).splitlines() if line[:1] == "|"]
    rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:])
    return {name: cells for name, *cells in rows}


def test_intervals_are_students_and_differences_are_paired():
    old = [result("old", seed, seconds) for seed, seconds in enumerate([100, 200, 300])]
    new = [result("new", seed, seconds) for seed, seconds in [(2, 278), (0, 82), (1, 180)]]
    rows = table(old + new)
    assert rows["old"][:4] == ["3 of 3", "0", "200.0 ± 248.4", ""]  # 4.303 x 100 / sqrt(3)
    assert rows["new"][3] == "-10.0% ± 2.5"  # -18, -20 and -22, over 200


def test_seeds_that_have_not_run_are_counted_and_not_paired():
    rows = table([result("old", 0, 10), result("old", 1, 99), result("new", 0, 12)])
    assert rows["new"][:4] == ["1 of 3", "0", "12.0", "+20.0%"]
    assert table([result("old", 0)])["new"][:3] == ["0 of 3", "", ""]
    assert table([result("old", 0), result("new", 1)])["new"][3] == ""


@pytest.mark.parametrize(
    ("old", "new", "cells"),
    [
        ("completed", "target_missed", ["1", "≥ 50.0", "≥ +150.0%"]),
        ("completed", "failed", ["1", "≥ 50.0", "≥ +150.0%"]),
        ("target_missed", "completed", ["0", "50.0 ± 508.2", "≤ +150.0%"]),
        ("target_missed", "target_missed", ["1", "≥ 50.0", "?"]),
    ],
)
def test_a_run_that_missed_its_target_stays_in_the_mean(old, new, cells):
    results = [result("old", 0, 20), result("old", 1, 20, old)]
    results += [result("new", 0, 10), result("new", 1, 90, new)]
    assert table(results)["new"][1:4] == cells


def test_a_blocked_task_stays_in_the_mean_accuracy():
    blocked = task([], [], test=None)
    results = [result("old", 0, a=task(test=0.8), b=blocked)]
    assert table(results)["old"][6] == "≥ 40.0"
    assert runs_csv(results).splitlines()[2].endswith(",b,completed,0,,,,accuracy")
    assert plot("", group(study(), results)[""]).startswith(b"\x89PNG")


def test_rounds_to_an_accuracy_count_its_first_crossing_or_else_every_round():
    wavering = task([0.1, 0.5, 0.4, 0.7], [1, 2, 3, 4])
    never = task([0.1, 0.2, 0.3, 0.4], [1, 2, 3, 4])
    results = [
        result("old", 0, t=wavering),
        result("new", 0, t=wavering),
        result("new", 1, t=never),
    ]
    rows = table(results, reach=0.5)
    assert (rows["old"][-1], rows["new"][-1]) == ("2.0", "≥ 3.0")


@pytest.mark.parametrize("name", ["=1+1", "+1", "-1", "@SUM(A1)", " =1", '=a,"b"'])
def test_a_name_stays_text_in_a_spreadsheet(name):
    results = [result(name, 0, 10, setting=name, **{name: task()}), result("b", 0, 5, setting=name)]
    whole = study([name, "b"], settings={name: {}})
    run = next(csv.DictReader(io.StringIO(runs_csv(results))))
    means = list(csv.DictReader(io.StringIO(summary_csv(whole, results))))
    assert {run["setting"], run["method"], run["task"], means[0]["method"]} == {f"'{name}"}
    assert means[4]["vs_first_mean"] == "-50.0"  # and a number stays a number


def test_a_name_stays_text_in_a_table_and_a_plot():
    name = "a|<b> $^$"
    results = [result(name, 0, **{name: task()})]
    assert r"| a\|\<b\> \$^\$ |" in markdown(study([name]), results)
    assert plot(name, group(study([name]), results)[""]).startswith(b"\x89PNG")


def test_a_run_that_ended_early_stays_in_the_mean_curve():
    tasks = [task([0.2, 0.8], [1, 2]), task([0.2, 0.4, 0.6], [2, 4, 6])]
    tasks.append(task([0.2, 0.6, 0.7], [1, 3, 6]))
    rounds, mean, margin = mean_curve(tasks, by_time=False)
    assert (rounds.tolist(), mean.tolist()) == ([1, 2, 3], pytest.approx([20, 60, 70]))
    assert margin == pytest.approx([0, 49.7, 24.8], abs=0.1)
    seconds, mean, _ = mean_curve(tasks, by_time=True)
    assert (seconds[0], seconds[-1]) == (2, 6)
    assert mean[[0, seconds.searchsorted(5), -1]] == pytest.approx([40, 60, 70])


@pytest.mark.parametrize(("slowest_s", "scale"), [(20, "linear"), (21, "log")])
def test_the_time_axis_is_logarithmic_if_one_method_is_far_slower(slowest_s, scale):
    results = [result("old", 0), result("new", 0, t=task(seconds=(1, slowest_s)))]
    by_round, by_time = draw_figure("", group(study(), results)[""]).axes
    assert (by_round.get_xscale(), by_time.get_xscale()) == ("linear", scale)
