"""A task's model as it stood after one round, in each form in which it may travel."""

import secrets
import threading
from collections import OrderedDict
from dataclasses import dataclass

from fedflock_common.tensors.codecs import (
    Codec,
    QuantizedWeights,
    code_type,
    is_packed,
    pack,
    quantize,
)
from fedflock_common.tensors.weights import Weights, decode, encode
from fedflock_common.wire.transfer import describe
from fedflock_common.wire.v1.work_pb2 import Blob

HISTORY_BYTES = 32 << 20
"""For a task's earlier editions. The last two are kept whatever their size."""


@dataclass(frozen=True)
class EncodedModel:
    data: bytes
    described: Blob
    model_tag: bytes = b""
    """Names the rounded model, if it is one."""
    reference: bytes = b""
    """The edition that it is coded against."""

    @classmethod
    def of(cls, weights: Weights, metadata: dict[str, str] | None = None) -> "EncodedModel":
        return cls(data := encode(weights, metadata), describe(data))


@dataclass(frozen=True)
class CachedModel:
    """What a device has of a task's model."""

    frozen: bytes = b""
    model_tag: bytes = b""


class QuantizedHistory:
    """The rounded models that devices may still hold."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.models: OrderedDict[bytes, QuantizedWeights] = OrderedDict()

    def add(self, version: bytes, rounded: QuantizedWeights) -> None:
        self.models[version] = rounded
        size = max(sum(steps.codes.nbytes for steps in rounded.values()), 64 << 10)
        while len(self.models) > max(2, HISTORY_BYTES // size):
            self.models.popitem(last=False)


class ModelVersion:
    """It never changes, so any thread may use it while the task moves on."""

    def __init__(
        self,
        weights: Weights,
        frozen: Weights,
        frozen_digest: bytes,
        metadata: dict[str, str],
        archive: QuantizedHistory,
    ) -> None:
        self.frozen_digest = frozen_digest
        self._frozen, self._archive = frozen, archive
        self._name = secrets.token_bytes(8)  # no device can hold it from before a restart
        self._packed: dict[tuple[bytes, bytes, bool], EncodedModel] = {}
        self.whole = EncodedModel.of(weights | frozen, metadata)
        """With the frozen tensors and the layout. It is also the checkpoint."""
        # For a large model, a second copy costs more than sending the layout along.
        spare = len(self.whole.data) / (1 + sum(tensor.nbytes for tensor in weights.values()))
        self.part = self.whole if spare < 1.01 else EncodedModel.of(weights)
        views = decode(self.whole.data)
        self.weights = {name: views[name] for name in weights}

    def encode_for(self, codec: Codec, held: CachedModel) -> EncodedModel:
        """With a codec this is slow, the first time that it is asked."""
        has_frozen = held.frozen == self.frozen_digest
        if codec == "none":
            return self.part if has_frozen else self.whole
        version, models = self._name + code_type(codec).char.encode(), self._archive.models
        with self._archive.lock:
            if version not in models:
                large = {name: tensor for name, tensor in self.weights.items() if is_packed(tensor)}
                self._archive.add(version, {n: quantize(t, codec) for n, t in large.items()})
            reference = held.model_tag if held.model_tag in models else b""
            if (key := (version, reference, has_frozen)) not in self._packed:
                rounded = models[version]
                exact = {name: t for name, t in self.weights.items() if name not in rounded}
                exact |= {} if has_frozen else self._frozen
                data = pack(rounded, exact, models.get(reference, {}))
                self._packed[key] = EncodedModel(data, describe(data), version, reference)
            return self._packed[key]
