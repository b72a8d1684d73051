"""Chooses how a task's devices hold samples back, and says when trained samples will be scored."""

from pathlib import Path

from fedflock_common.data.own_data import Layout, OwnData
from fedflock_common.data.own_data.names import name_key, positions
from fedflock_common.data.own_data.spec import Split
from fedflock_server.jobs.starting_weights import read_origin
from fedflock_server.workflow import Task

BUILT_IN = "built-in"
"""In place of `split_record`, for a model of a built-in dataset."""
_TOO_HIGH = "so samples that the model has trained on may be scored, and the scores be too high"


def choose_split(task: Task, has_older_devices: bool) -> Split:
    """A fleet with devices of release 0.1.0 splits as they do, so that all split alike.

    A run from earlier weights does not, since one such device would spoil every other's scores.
    """
    assert task.own_data
    return task.own_data.split or (
        "random" if has_older_devices and not task.weights else "content"
    )


def split_record(spec: OwnData, split: Split | None) -> str:
    """What a model's file records of the split, such as `time by timestamp`."""
    by = f" by {name_key(spec.split_column)}" if spec.split_column else ""
    return f"{split or 'none'}{by}"


def warm_start_warning(task: Task, folder: Path, layout: Layout, record: str) -> str | None:
    """Warn if the task's `weights` may have trained on samples that this run holds back."""
    old, old_record = read_origin(task.weights, folder) if task.weights else (None, None)
    if old is None or record == "none" or old_record == BUILT_IN or not _same_problem(old, layout):
        return None
    if old_record != record:
        cause = f"with the split `{old_record or 'random'}`, and this run has `{record}`"
    elif record == "random":
        cause = "with a random split, which changes with the data and the seed"
    elif record == "content" and _column_keys(old) != _column_keys(layout):
        cause = "on other columns, and the columns decide which rows are held back"
    elif record == "content" and positions(old.missing).keys() != positions(layout.missing).keys():
        cause = "with other `missing` values, and the values decide which rows are held back"
    else:
        return None
    return (
        f"{task.weights} was trained {cause}. If that was on the same data, other samples are held "
        f"back now, {_TOO_HIGH}. Start once without `weights`, or put new validation data on the "
        "server"
    )


def older_device_warning(id: str, split: Split) -> str:
    others = ", and so does the whole fleet in this run" if split == "random" else ""
    return (
        f"{id} has an older fedflock, which holds samples back at random{others}. That is drawn "
        f"anew when the data changes, {_TOO_HIGH}. Upgrade fedflock on the device"
    )


def changed_data_warning(id: str) -> str:
    return (
        f"the data on {id} has changed, and this run holds samples back at random, {_TOO_HIGH}. "
        "Start a new run with another --out, and leave `split` unset"
    )


def _same_problem(old: Layout, new: Layout) -> bool:
    if old.kind != new.kind or (old.columns and not _column_keys(old) & _column_keys(new)):
        return False
    if old.classes or new.classes:
        return bool(positions(old.classes).keys() & positions(new.classes).keys())
    return name_key(old.label or "") == name_key(new.label or "")


def _column_keys(layout: Layout) -> set[str]:
    return {name_key(column.name) for column in layout.columns}
