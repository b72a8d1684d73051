"""The simulated devices, each with its partition of every task's data."""

from collections.abc import Mapping

from fedflock.simulation.apps import fleet_learners
from fedflock.simulation.compiled_lenet import compile_lenet
from fedflock.simulation.device import SimulatedDevice
from fedflock.simulation.timing import DeviceTiming
from fedflock.simulation.trainer import SimulatedShardBuilder
from fedflock.simulation.wrapping import statistics_asker, wrapped_learners
from fedflock_client.learners.base import Learner
from fedflock_common.config.user_code import absolute_reference
from fedflock_common.data.datasets import Dataset, Samples
from fedflock_common.data.datasets.partition import partition
from fedflock_common.data.own_data import Source
from fedflock_common.errors import naming_task
from fedflock_common.models.pretrained import without_pretrained
from fedflock_server.jobs.partitioning import partition_own_data
from fedflock_server.jobs.run import Run
from fedflock_server.jobs.server_model import LayoutModel


def make_devices(run: Run, datasets: Mapping[str, Dataset]) -> list[SimulatedDevice]:
    workflow = run.workflow
    shards: dict[str, dict[str, Learner]] = {id: {} for id in workflow.fleet.ids}
    for name, task in workflow.tasks.items():
        if task.app:
            with naming_task(name):
                for id, learner in fleet_learners(run, name).items():
                    shards[id][name] = learner
            continue
        whole, parts = _partitions(run, name, datasets)
        if isinstance(scorer := run.models[name].server_model, LayoutModel):
            compile_lenet(scorer.network, scorer.layout.shape)
        model = absolute_reference(task.model, workflow.folder)
        with without_pretrained():
            message = run.task_message(name)
            builder = SimulatedShardBuilder(message, model, workflow.seed, partitioned=True)
        built: dict[str, Learner] = {}
        with naming_task(name):
            for id, part in parts.items():
                conversion = run.checks[name].issue_conversion(id)
                if shard := builder.build(part, whole=whole, conversion=conversion):
                    built[id] = shard
            for id, learner in wrapped_learners(run, name, built).items():
                shards[id][name] = learner
    devices = {
        id: SimulatedDevice(id, shards[id], DeviceTiming(workflow, n))
        for n, id in enumerate(shards)
    }
    for name in workflow.tasks:
        if holders := [id for id in shards if name in shards[id]]:
            own, progress = (
                shards[holders[0]][name].frozen_digests(),
                run.coordinator.state.tasks[name],
            )
            for id in holders:
                devices[id].cache.own[name] = own
                if id in progress.history:  # it has fetched the base before the run was resumed
                    lacking = devices[id].cache.lacking(name, run.models[name].frozen)
                    devices[id].cache.receive(lacking, sum(lacking.values()))
    return list(devices.values())


def _partitions(
    run: Run, name: str, datasets: Mapping[str, Dataset]
) -> tuple[Source | None, Mapping[str, Samples | Source]]:
    """The user's own data as a whole, if the task has any, and each device's part."""
    workflow, fleet = run.workflow, run.workflow.fleet
    if isinstance(spec := workflow.tasks[name].dataset, str):
        parts = partition(datasets[spec], fleet.partition, fleet.devices, workflow.seed)
        return None, dict(zip(fleet.ids, map(datasets[spec].train.subset, parts), strict=True))
    whole, sources = partition_own_data(workflow, name)
    descriptions = {id: source.describe() for id, source in sources.items()}
    if name in run.models and (layout := run.models[name].data.layout):
        run.checks[name].screen(
            layout, {} if workflow.tasks[name].privacy.enabled else descriptions
        )
    else:
        run.builder.negotiate_layout(name, descriptions, ask=statistics_asker(run, name, sources))
    return whole, sources
