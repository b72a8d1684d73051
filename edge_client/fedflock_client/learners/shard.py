"""A device's samples for one task, and the work that an order asks of them."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedflock_client.learners.trainer import Trainer
from fedflock_common.config.seeds import derive_rng
from fedflock_common.data.datasets import Samples
from fedflock_common.data.datasets.samples import Indices
from fedflock_common.data.own_data import Layout, Source
from fedflock_common.data.own_data.source import NoKnownClass
from fedflock_common.models.builtin import get_weights, set_weights
from fedflock_common.models.evaluation import evaluate
from fedflock_common.models.score import Score
from fedflock_common.models.training import Training, WorkMetrics
from fedflock_common.tensors.weights import Weights
from fedflock_common.wire.orders import Order, ShardSummary

# Of every seven samples of a class, one is for validation and one for testing.
_HAND, _VALIDATION, _TEST = 7, 1, 4


@dataclass(frozen=True)
class Shard:
    trainer: Trainer
    classes: int
    """0 in regression."""
    settings: Sequence[Training]
    held_back: Sequence[Samples] = ()
    """For validation and for testing, if the server has no data."""

    def __len__(self) -> int:
        return len(self.trainer.samples)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.trainer.samples.shape

    def shard_summary(self, seconds_per_sample: Sequence[float]) -> ShardSummary:
        labels = self.trainer.samples.labels
        return ShardSummary(
            samples=len(self),
            labels=tuple(np.bincount(labels, minlength=self.classes).tolist())
            if self.classes
            else (),
            seconds_per_sample=tuple(seconds_per_sample),
        )

    def perform(
        self, order: Order, weights: Weights, stop: threading.Event | None = None
    ) -> tuple[Weights | None, WorkMetrics]:
        """The weights to send back, if any, and what the work took.

        Tensors that `weights` leaves out are as the model holds them.
        """
        if order.work == "train":
            return self.trainer.train(
                weights, order.training, order.seed, stop, samples=order.samples
            )
        if order.work == "probe":
            size = order.training.batch_size
            return None, self.trainer.score(weights, order.probe_batches, size, order.seed)
        started, trainer = time.perf_counter(), self.trainer
        set_weights(trainer.model, weights)
        if order.work == "check link":
            return get_weights(trainer.model, skip=trainer.frozen), WorkMetrics()
        validation, test = [
            evaluate(trainer.model, samples, trainer.objective) if samples else Score()
            for samples in self.held_back or (None, None)
        ]
        return None, WorkMetrics(
            compute_s=time.perf_counter() - started, validation=validation, test=test
        )


def own_samples(
    source: Source, layout: Layout, hold_back: bool, seed: int, dealt: bool
) -> list[Samples]:
    """For training and then, if `hold_back`, for validation and for testing.

    A share that was `dealt` may by chance hold none of the task's classes. Then there is nothing.
    """
    try:
        samples = source.samples(layout)
    except NoKnownClass:
        if dealt:
            return []
        raise
    if not hold_back:
        return [samples]
    return [samples.subset(part) for part in _deal(samples.labels, seed)]


def _deal(labels: Indices, seed: int) -> list[Indices]:
    """Shuffle, sort by label and deal in turn, so that each part has its share of each class."""
    order = derive_rng(seed, "hold back").permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    hand = np.arange(len(order)) % _HAND
    masks = [(hand != _VALIDATION) & (hand != _TEST), hand == _VALIDATION, hand == _TEST]
    return [np.sort(order[mask]) for mask in masks]
