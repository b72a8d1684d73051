"""One task's model on the server, with the data that scores it."""

import math
from collections.abc import Callable, Collection, Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from fedflock.common.datasets import DATASETS, Dataset, Samples
from fedflock.common.evaluation import Score, evaluate
from fedflock.common.models import build_model, get_weights, set_weights
from fedflock.common.seeds import derive_rng, derive_seed
from fedflock.common.tensors import Weights, decode, encode
from fedflock.server.aggregation import clip, weighted_mean
from fedflock.server.coordinator.commands import Aggregate
from fedflock.server.coordinator.events import Evaluated
from fedflock.server.coordinator.guard import guarded
from fedflock.server.workflow import Task

APPRAISAL_SAMPLES = 1000
"""A selector may score hundreds of models a round, so it gets a sample of the validation data."""

ReadUpdate = Callable[[int], Weights]
"""From an order's id to the checked update that answered it."""


class GlobalModel:
    def __init__(
        self, name: str, spec: Task, seed: int, data: Dataset, checkpoint: bytes | None
    ) -> None:
        info = DATASETS[spec.dataset]
        self.spec = spec
        self.samples_scored = 0
        self.validation, self._test = data.validation, data.test
        self._network = build_model(spec.model, info.shape, info.classes, derive_seed(seed, name))
        self._metadata = {"task": name, "dataset": spec.dataset, "model": spec.model}
        self._adopt(decode(checkpoint) if checkpoint else get_weights(self._network))

    def aggregate(self, command: Aggregate, read_update: ReadUpdate) -> Evaluated:
        """Slow. One call at a time for each task, from any thread."""
        updates = _Updates(self, command, read_update)
        weights = updates.mean(updates.devices)
        score = self.score(weights, self.validation)
        if not math.isfinite(score.loss):
            return Evaluated(task=command.task, accuracy=0.0, loss=score.loss)
        test = self.score(weights, self._test) if score.accuracy >= command.test_from else None
        with guarded(command.task, self.spec.selector.name):
            appraisals = dict(command.appraise(updates))
        self._adopt(weights)
        return Evaluated(
            task=command.task,
            accuracy=score.accuracy,
            loss=score.loss,
            test_accuracy=test.accuracy if test else None,
            appraisals=appraisals,
        )

    def score(self, weights: Weights, samples: Samples) -> Score:
        self.samples_scored += len(samples)
        set_weights(self._network, weights)
        return evaluate(self._network, samples)

    def _adopt(self, weights: Weights) -> None:
        self.weights, self.blob = weights, encode(weights, self._metadata)


class _Updates:
    """A round's updates, each read only while it is needed."""

    def __init__(self, model: GlobalModel, command: Aggregate, read_update: ReadUpdate) -> None:
        self._model, self._read_update = model, read_update
        self._parts = {part.device: part for part in command.contributions}

    @property
    def devices(self) -> Sequence[str]:
        return list(self._parts)

    def mean(self, devices: Collection[str]) -> Weights:
        total = sum(self._parts[id].weight for id in devices)
        shares = ((self._parts[id].weight / total, self._read(id)) for id in sorted(devices))
        return weighted_mean(self._model.weights, shares)

    def validation_loss(self, devices: Collection[str]) -> float:
        return self._model.score(self.mean(devices), self._sample).loss

    def delta(self, device: str) -> NDArray[np.float32]:
        update, base = self._read(device), self._model.weights
        floats = sorted(name for name in base if base[name].dtype.kind == "f")
        return np.concatenate([np.ravel(update[n] - base[n]) for n in floats], dtype=np.float32)

    @cached_property
    def _sample(self) -> Samples:
        validation = self._model.validation
        chosen = derive_rng("appraisal").permutation(len(validation))[:APPRAISAL_SAMPLES]
        return validation.subset(chosen)

    def _read(self, device: str) -> Weights:
        update, limit = self._read_update(self._parts[device].order), self._model.spec.clip_norm
        return clip(update, self._model.weights, limit) if limit else update
