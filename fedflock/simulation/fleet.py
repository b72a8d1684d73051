"""The simulated devices, each with its share of every task's data."""

from collections.abc import Mapping

from fedflock.simulation.device import VirtualDevice
from fedflock.simulation.timing import Timing
from fedflock_client.learners.shard import Shard, own_samples
from fedflock_client.learners.trainer import Trainer
from fedflock_common.config.user_code import located
from fedflock_common.data.datasets import Dataset, Samples
from fedflock_common.data.datasets.partition import partition
from fedflock_common.models.builtin import build_model
from fedflock_common.models.custom import freeze
from fedflock_common.models.evaluation import Objective
from fedflock_server.jobs.partitioning import partition_own_data
from fedflock_server.jobs.run import Run, about


def make_devices(run: Run, datasets: Mapping[str, Dataset]) -> list[VirtualDevice]:
    workflow = run.workflow
    shards: dict[str, dict[str, Shard]] = {id: {} for id in workflow.fleet.ids}
    for name, task in workflow.tasks.items():
        shares = _shares(run, name, datasets)
        layout = run.models[name].data.layout
        # The devices take turns at one model.
        model = build_model(located(task.model, workflow.folder), layout.shape, layout.outputs, 0)
        objective, frozen = Objective(task.loss, layout.label_deviation), freeze(model, task.freeze)
        for id, (train, *held_back) in shares.items():
            if len(train):
                trainer = Trainer(model, train, None, objective, frozen)
                shards[id][name] = Shard(trainer, len(layout.classes), task.training, held_back)
    return [VirtualDevice(id, shards[id], Timing(workflow, n)) for n, id in enumerate(shards)]


def _shares(run: Run, name: str, datasets: Mapping[str, Dataset]) -> dict[str, list[Samples]]:
    workflow, fleet = run.workflow, run.workflow.fleet
    if isinstance(spec := workflow.tasks[name].dataset, str):
        parts = partition(datasets[spec], fleet.partition, fleet.devices, workflow.seed)
        train = datasets[spec].train
        return {id: [train.subset(part)] for id, part in zip(fleet.ids, parts, strict=True)}
    sources = partition_own_data(workflow, name)
    if name not in run.models:
        run.agree(name, {id: source.describe() for id, source in sources.items()})
    layout = run.models[name].data.layout
    with about(name):
        shares = {
            id: own_samples(source, layout, not spec.validation, workflow.seed, dealt=True)
            for id, source in sources.items()
        }
    return {id: share for id, share in shares.items() if share}
