"""Partitions one source of a user's data over an emulated fleet."""

from fedflock_common.data.datasets.partition import partition_indices
from fedflock_common.data.own_data import Source, open_source
from fedflock_common.errors import InputError, naming_task
from fedflock_server.workflow import Workflow


def partition_own_data(workflow: Workflow, name: str) -> tuple[Source, dict[str, Source]]:
    """Return the whole, and the part of each device that gets any.

    The devices of `fedflock run` take the same parts.
    """
    task, fleet = workflow.tasks[name], workflow.fleet
    if not (task.own_data and task.own_data.path):
        raise InputError(
            f"{name}: an emulated fleet needs dataset.path, to partition over its devices; "
            "only real devices bring their own data"
        )
    with naming_task(name):
        source = open_source(task.own_data.path, workflow.folder, task.own_data, task.regression)
        parts = partition_indices(
            source.strata, source.subjects, fleet.partition, fleet.devices, workflow.seed
        )
    owned = zip(fleet.ids, parts, strict=True)
    return source, {id: source.take(part) for id, part in owned if len(part)}
