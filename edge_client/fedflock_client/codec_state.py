"""A device's end of the codecs, for one task. After a restart it starts afresh, at no harm."""

import numpy as np

from fedflock_common.errors import PeerError
from fedflock_common.tensors.codecs import (
    Codec,
    QuantizedWeights,
    keep_largest,
    pack,
    quantize,
    unpack,
)
from fedflock_common.tensors.weights import Bytes, Weights, decode, encode


class CodecState:
    def __init__(self) -> None:
        self.model_tag = b""
        """Of the rounded model that it holds. The server codes the next download against it."""
        self._held: QuantizedWeights = {}
        self._unsent: Weights = {}
        """Error feedback: what `topk` has left out so far. It joins the next update."""
        self._unsent_if_delivered: Weights | None = None

    def receive(self, blob: Bytes, codec: Codec, model_tag: bytes, reference: bytes) -> Weights:
        if codec == "none":
            return decode(blob)
        if reference not in (b"", self.model_tag):
            raise PeerError("it no longer holds the model that this one was coded against")
        self._held, exact = unpack(blob, codec, self._held if reference else {})
        self.model_tag = model_tag
        return exact | {name: steps.values() for name, steps in self._held.items()}

    def send(self, trained: Weights, codec: Codec) -> bytes:
        """It uses `trained` up."""
        self._unsent_if_delivered = None
        if codec == "none":
            return encode(trained)
        changes, unsent = {}, {}
        for name, held in self._held.items():
            change = trained.pop(name) - held.values()
            if name in self._unsent:
                change += self._unsent[name]
            changes[name] = quantize(keep_largest(change) if codec == "topk" else change, codec)
            if codec == "topk":
                unsent[name] = np.clip(change - changes[name].values(), -6e4, 6e4).astype(
                    np.float16
                )
        self._unsent_if_delivered = unsent
        return pack(changes, trained, {})

    def delivered(self) -> None:
        """Only now, so that an update that is lost does not take earlier leftovers with it."""
        if self._unsent_if_delivered is not None:
            self._unsent, self._unsent_if_delivered = self._unsent_if_delivered, None
