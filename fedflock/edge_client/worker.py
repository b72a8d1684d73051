"""A device's data and models: a shard for each task that it can serve."""

import logging
import platform
import threading
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version

import torch

from fedflock.common.datasets import DATASETS, default_folder, load
from fedflock.common.datasets.partition import Partition, partition
from fedflock.common.errors import InputError, PeerError
from fedflock.common.models import build_model, compute_device
from fedflock.common.tensors import Weights, check_like
from fedflock.common.training import Effort
from fedflock.common.wire import read_training
from fedflock.common.work import Holding, Order
from fedflock.edge_client.options import DeviceOptions
from fedflock.edge_client.shard import Shard
from fedflock.edge_client.telemetry import usable_cores
from fedflock.edge_client.trainer import Trainer
from fedflock.v1 import fleet_pb2 as pb

log = logging.getLogger("fedflock")


class TorchWorker:
    def __init__(self, options: DeviceOptions) -> None:
        self._options = options
        self._threads = options.threads or min(usable_cores(), torch.get_num_threads())
        self._shards: dict[str, Shard] = {}

    def capabilities(self) -> pb.Capabilities:
        return pb.Capabilities(
            machine=platform.machine(),
            cores=usable_cores(),
            compute=compute_device().type,
            fedflock_version=version("fedflock"),
            torch_version=torch.__version__,
        )

    def prepare(self, tasks: pb.GetTasksResponse) -> Mapping[str, Holding]:
        """A task that cannot be served is left out, with a warning, unless that leaves none."""
        torch.set_num_threads(self._threads)
        self._shards, holdings, problems = {}, {}, []
        for task in tasks.tasks:
            try:
                shard = self._shard(task, tasks.share)
            except (InputError, ValueError) as error:
                problems.append(f"{task.name}: {error}")
                continue
            if len(shard):
                self._shards[task.name] = shard
                held = shard.holding([shard.trainer.calibrate(each) for each in shard.settings])
                holdings[task.name] = replace(held, labels=()) if self._withhold else held
        if problems and not holdings:
            raise InputError("\n".join(problems))
        for problem in problems:
            log.warning("this device sits out %s", problem)
        return holdings

    def perform(
        self, order: Order, weights: Weights, stop: threading.Event
    ) -> tuple[Weights | None, Effort]:
        if order.task not in self._shards:
            raise PeerError("it has no data for this task")
        shard = self._shards[order.task]
        state = shard.trainer.model.state_dict()
        check_like(weights, {name: tensor.cpu().numpy() for name, tensor in state.items()})
        return shard.perform(order, weights, stop)

    @property
    def _withhold(self) -> bool:
        return self._options.withhold_labels

    def _shard(self, task: pb.Task, share: pb.Share) -> Shard:
        options = self._options
        part = options.shard - 1 if options.shard else share.part
        if part >= share.parts:
            raise InputError(f"--shard is {part + 1}, but fleet.devices is {share.parts}")
        dataset = load(task.dataset, options.data_folder or default_folder(), share.seed)
        alpha = share.alpha if share.HasField("alpha") else None
        how = Partition(share.partition, alpha)  # type: ignore[arg-type]  # it checks
        samples = dataset.train.subset(partition(dataset, how, share.parts, share.seed)[part])
        info = DATASETS[task.dataset]
        model = build_model(task.model, info.shape, info.classes, seed=0)
        settings = [read_training(each) for each in task.training]
        return Shard(Trainer(model, samples, options.speed), info.classes, settings)
