"""A device's samples for one task, and the work that an order asks of them."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedflock.common.tensors import Weights
from fedflock.common.training import Effort, Training
from fedflock.common.work import Holding, Order
from fedflock.edge_client.trainer import Trainer


@dataclass(frozen=True)
class Shard:
    trainer: Trainer
    classes: int
    settings: Sequence[Training]

    def __len__(self) -> int:
        return len(self.trainer.samples)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.trainer.samples.inputs.shape[1:]

    def holding(self, seconds_per_sample: Sequence[float]) -> Holding:
        labels = np.bincount(self.trainer.samples.labels, minlength=self.classes)
        return Holding(
            samples=len(self),
            labels=tuple(labels.tolist()),
            seconds_per_sample=tuple(seconds_per_sample),
        )

    def perform(
        self, order: Order, weights: Weights, stop: threading.Event | None = None
    ) -> tuple[Weights | None, Effort]:
        """The weights to send back, if any, and what the work took."""
        if order.work == "train":
            return self.trainer.train(weights, order.training, order.seed, stop)
        if order.work == "probe":
            size = order.training.batch_size
            return None, self.trainer.score(weights, order.probe_batches, size, order.seed)
        return weights, Effort()
