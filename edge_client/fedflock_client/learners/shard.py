"""A device's samples for one task, and the work that an order asks of them."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedflock_client.learners.trainer import Trainer
from fedflock_common.config.seeds import derive_rng
from fedflock_common.data.datasets import DATASETS, Samples
from fedflock_common.data.own_data import Source
from fedflock_common.data.own_data.source import NoKnownClassError
from fedflock_common.data.own_data.wire import read_layout
from fedflock_common.models.builtin import build_model, get_weights, set_weights
from fedflock_common.models.custom import freeze
from fedflock_common.models.evaluation import Objective, evaluate
from fedflock_common.models.score import Score
from fedflock_common.models.training import Training, WorkMetrics
from fedflock_common.tensors.weights import Weights
from fedflock_common.wire.messages import read_loss, read_training
from fedflock_common.wire.orders import Order, ShardSummary
from fedflock_common.wire.v1 import fleet_pb2 as pb

# Of every seven samples of a class, one is for validation and one for testing.
_PERIOD, _VALIDATION, _TEST = 7, 1, 4


@dataclass(frozen=True)
class Shard:
    """A device's samples for one task, with the trainer that carries out orders on them."""

    trainer: Trainer
    classes: int
    """0 in regression."""
    settings: Sequence[Training]
    held_out: Sequence[Samples] = ()
    """The validation and test samples, if the server has none."""

    def __len__(self) -> int:
        return len(self.trainer.samples)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.trainer.samples.shape

    def summary(self, seconds_per_sample: Sequence[float]) -> ShardSummary:
        labels, paces = self.trainer.samples.labels, tuple(seconds_per_sample)
        counts = np.bincount(labels, minlength=self.classes).tolist() if self.classes else ()
        return ShardSummary(samples=len(self), labels=tuple(counts), seconds_per_sample=paces)

    def perform(
        self, order: Order, weights: Weights, stop: threading.Event | None = None
    ) -> tuple[Weights | None, WorkMetrics]:
        """Return the weights to upload, if any, and the measurements of the work.

        Tensors that `weights` leaves out keep the values that the model has.
        """
        started, trainer, training = time.perf_counter(), self.trainer, order.training
        if order.work == "train":
            return trainer.train(weights, training, order.seed, stop, samples=order.samples)
        if order.work == "probe":
            size = training.batch_size
            return None, trainer.score(weights, order.probe_batches, size, order.seed)
        set_weights(trainer.model, weights)
        if order.work == "check link":
            return get_weights(trainer.model, skip=trainer.frozen), WorkMetrics()
        validation, test = [
            evaluate(trainer.model, samples, trainer.objective) if samples else Score()
            for samples in self.held_out or (self._training_subset(order), None)
        ]
        elapsed = time.perf_counter() - started
        return None, WorkMetrics(compute_s=elapsed, validation=validation, test=test)

    def _training_subset(self, order: Order) -> Samples:
        chosen = derive_rng(order.seed, "evaluate").permutation(len(self))[: order.samples]
        return self.trainer.samples.subset(chosen)


class ShardBuilder:
    """Builds shards from the server's description of a task, for real and simulated devices.

    The shards of one builder share one model, so they must take turns.
    """

    def __init__(self, task: pb.Task, model: str, seed: int, partitioned: bool) -> None:
        """If the data is `partitioned` over a fleet, a part may lack all of the task's classes."""
        self._task, self._seed, self._partitioned = task, seed, partitioned
        self._settings = [read_training(each) for each in task.training]
        if task.HasField("layout"):
            self._layout = read_layout(task.layout)
            shape, deviation = self._layout.shape, self._layout.label_deviation
            self._classes = len(self._layout.classes)
        else:
            dataset = DATASETS[task.dataset]
            shape, self._classes, deviation = dataset.shape, dataset.classes, 1.0
        self._objective = Objective(read_loss(task.loss), deviation)
        self._model = build_model(model, shape, self._classes or 1, seed=0)
        self._frozen = freeze(self._model, task.freeze)

    def build(self, data: Samples | Source, speed: float | None = None) -> Shard | None:
        """Return None if there is nothing to train on. `speed` caps the samples a second."""
        try:
            samples = data if isinstance(data, Samples) else data.samples(self._layout)
        except NoKnownClassError:
            if self._partitioned:
                return None
            raise
        train, *held_out = _split(samples, self._seed) if self._task.hold_back else [samples]
        trainer = Trainer(self._model, train, speed, self._objective, self._frozen)
        return Shard(trainer, self._classes, self._settings, held_out) if len(train) else None


def _split(samples: Samples, seed: int) -> list[Samples]:
    """Split the samples into training, validation and test sets, stratified by label."""
    order = derive_rng(seed, "hold back").permutation(len(samples))
    order = order[np.argsort(samples.labels[order], kind="stable")]
    place = np.arange(len(order)) % _PERIOD
    masks = [(place != _VALIDATION) & (place != _TEST), place == _VALIDATION, place == _TEST]
    return [samples.subset(np.sort(order[mask])) for mask in masks]
