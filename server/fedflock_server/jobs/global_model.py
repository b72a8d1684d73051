"""One task's model on the server, with the data that scores it."""

import logging
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedflock_common.config.seeds import derive_rng, derive_seed
from fedflock_common.config.user_code import located
from fedflock_common.data.datasets import Samples
from fedflock_common.data.own_data import Layout
from fedflock_common.errors import InputError, PeerError
from fedflock_common.io.text import count
from fedflock_common.models.builtin import build_model, set_weights, view_weights
from fedflock_common.models.custom import freeze
from fedflock_common.models.evaluation import Objective, evaluate
from fedflock_common.models.score import Score
from fedflock_common.tensors.weights import MAX_MODEL_BYTES, Weights, check_like, decode
from fedflock_server.aggregation.mean import clip, weighted_mean
from fedflock_server.jobs.model_version import EncodedModel, ModelVersion, QuantizedHistory
from fedflock_server.jobs.starting_weights import matching, read_weights
from fedflock_server.selection.validation import guarded
from fedflock_server.state.commands import Aggregate
from fedflock_server.state.events import Evaluated
from fedflock_server.workflow import Task

log = logging.getLogger("fedflock")

MODEL_FORMAT = 1
APPRAISAL_SAMPLES = 1000
"""A selector may score hundreds of models a round, so it gets a sample of the validation data."""

ReadUpdate = Callable[[int], Weights]
"""From an order's id to the checked update that answered it."""


@dataclass(frozen=True)
class ServerData:
    layout: Layout
    validation: Samples | None = None
    """Without it, devices score the model."""
    test: Samples | None = None


class GlobalModel:
    version: ModelVersion

    def __init__(
        self,
        name: str,
        spec: Task,
        data: ServerData,
        *,
        seed: int = 0,
        folder: Path = Path(),
        checkpoint: bytes | None = None,
    ) -> None:
        self.spec, self.data = spec, data
        self.samples_scored = 0
        self._name, layout, model = name, data.layout, located(spec.model, folder)
        self._objective = Objective(spec.loss, layout.label_deviation)
        self._network = build_model(model, layout.shape, layout.outputs, derive_seed(seed, name))
        self._frozen_names = freeze(self._network, spec.freeze)
        self._archive = QuantizedHistory()
        self._velocity: Weights = {}
        self._metadata = {
            "format": str(MODEL_FORMAT),
            "task": name,
            "model": model,
            "layout": layout.model_dump_json(),
        }
        state = view_weights(self._network)
        if sum(tensor.nbytes for tensor in state.values()) > MAX_MODEL_BYTES:
            raise InputError(f"the model is over the limit of {MAX_MODEL_BYTES >> 30} GiB")
        self._load(state)
        if checkpoint:
            self._resume(decode(checkpoint))
        elif spec.weights:
            self.start_from(read_weights(spec.weights, folder), spec.weights)

    @property
    def weights(self) -> Weights:
        """Those that train. An update has the same names."""
        return self.version.weights

    @property
    def state(self) -> Weights:
        return self.weights | self._frozen

    def start_from(self, weights: Weights, source: str) -> None:
        taken = matching(self.state, weights, source)
        fresh = ", ".join(sorted(self.state.keys() - taken.keys()))[:300]
        rest = f"; these start anew: {fresh}" if fresh else ""
        log.info("%s: %s start from %s%s", self._name, count(len(taken), "tensor"), source, rest)
        self._load(self.state | taken)

    def aggregate(
        self,
        command: Aggregate,
        read_update: ReadUpdate,
        on_averaged: Callable[[], None] | None = None,
    ) -> Evaluated:
        """Slow. One call at a time for each task, from any thread.

        `on_averaged` is called once `edition` is the new model, if the server is to score it.
        """
        before, updates = self.version, _Updates(self, command, read_update)
        set_weights(self._network, self._with_momentum(updates.mean(updates.devices), command))
        self._adopt()
        if on_averaged and self.data.validation:
            on_averaged()
        validation = self.score(self.data.validation) if self.data.validation else None
        if validation and not math.isfinite(validation.loss):
            self.version = before
            return Evaluated(task=command.task, validation=validation)
        test_due = validation is None or command.test_if(validation)
        test = self.score(self.data.test) if self.data.test and test_due else None
        with guarded(command.task, self.spec.selector.name):
            appraisals = dict(command.appraise(updates))
        # Not buffers: a variance that overshoots would turn negative.
        moving = (
            dict(self._network.named_parameters(remove_duplicate=False)) if command.momentum else {}
        )
        self._velocity = {
            n: self.weights[n] - before.weights[n] for n in moving if n in self.weights
        }
        return Evaluated(task=command.task, validation=validation, test=test, appraisals=appraisals)

    def _with_momentum(self, mean: Weights, command: Aggregate) -> Weights:
        for name, velocity in self._velocity.items():
            mean[name] = mean[name] + command.momentum * velocity
        return mean

    def score(self, samples: Samples, weights: Weights | None = None) -> Score:
        """Of `weights`, or else of those that were last loaded."""
        self.samples_scored += len(samples)
        if weights:
            set_weights(self._network, weights)
        return evaluate(self._network, samples, self._objective)

    def _resume(self, saved: Weights) -> None:
        try:
            check_like(saved, self.state)
        except PeerError as error:
            raise InputError(
                f"{self.spec.model} has changed since this run began: in its checkpoint, {error}"
            ) from None
        self._load(saved)

    def _load(self, state: Weights) -> None:
        set_weights(self._network, state)
        self._frozen = {name: state[name].copy() for name in self._frozen_names}
        self._frozen_digest = (
            EncodedModel.of(self._frozen).described.digest if self._frozen else b""
        )
        self._adopt()

    def _adopt(self) -> None:
        """Make an edition of the network as it stands."""
        weights = view_weights(self._network, skip=self._frozen)
        self.version = ModelVersion(
            weights, self._frozen, self._frozen_digest, self._metadata, self._archive
        )


class _Updates:
    """A round's updates, each read only while it is needed."""

    def __init__(self, model: GlobalModel, command: Aggregate, read_update: ReadUpdate) -> None:
        self._model, self._read_update = model, read_update
        self._base = model.weights
        self._parts = {part.device: part for part in command.contributions}

    @property
    def devices(self) -> Sequence[str]:
        return list(self._parts)

    def mean(self, devices: Collection[str]) -> Weights:
        total = sum(self._parts[id].weight for id in devices)
        shares = ((self._parts[id].weight / total, self._read(id)) for id in sorted(devices))
        return weighted_mean(self._base, shares)

    def validation_loss(self, devices: Collection[str]) -> float:
        return self._model.score(self._sample, self.mean(devices)).loss

    def delta(self, device: str) -> NDArray[np.float32]:
        update, base = self._read(device), self._base
        floats = sorted(name for name in base if base[name].dtype.kind == "f")
        return np.concatenate([np.ravel(update[n] - base[n]) for n in floats], dtype=np.float32)

    @cached_property
    def _sample(self) -> Samples:
        if not (validation := self._model.data.validation):
            raise ValueError("it needs validation data on the server: set dataset.validation")
        chosen = derive_rng("appraisal").permutation(len(validation))[:APPRAISAL_SAMPLES]
        return validation.subset(chosen)

    def _read(self, device: str) -> Weights:
        update, limit = self._read_update(self._parts[device].order), self._model.spec.clip_norm
        return clip(update, self._base, limit) if limit else update
