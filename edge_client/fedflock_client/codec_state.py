"""The device's side of model compression. Its state is safe to lose in a restart."""

import numpy as np

from fedflock_common.errors import PeerError
from fedflock_common.tensors import codecs
from fedflock_common.tensors.codecs import Codec, quantize, sparsify_topk
from fedflock_common.tensors.weights import Bytes, Weights, decode, encode
from fedflock_common.wire.orders import Order


class CodecState:
    """Decompresses a task's downloads and compresses its uploads, with state between rounds."""

    def __init__(self) -> None:
        self.model_tag = b""
        """Identifies the model last downloaded. The server delta-codes the next one against it."""
        self._downloaded: codecs.QuantizedWeights = {}
        self._residuals: Weights = {}
        """Error feedback: what `topk` has dropped so far, which is added to the next update."""
        self._pending_residuals: Weights | None = None
        self._last_delivery: tuple[Order, Weights] | None = None
        """The order of the last update, and the residuals that went into it."""

    def begin(self, order: Order) -> None:
        """If a round is given out again, its earlier update did not count."""
        last = self._last_delivery
        if last and order.work == "train" and order.round <= last[0].round:
            self.discarded(last[0].id)

    def receive(self, blob: Bytes, codec: Codec, model_tag: bytes, reference: bytes) -> Weights:
        if codec == "none":
            return decode(blob)
        if reference not in (b"", self.model_tag):
            raise PeerError("it no longer holds the reference model of this download")
        self._downloaded, exact = codecs.unpack(blob, codec, self._downloaded if reference else {})
        self.model_tag = model_tag
        return exact | {name: tensor.values() for name, tensor in self._downloaded.items()}

    def send(self, trained: Weights, codec: Codec) -> bytes:
        """Encode the update. Removes tensors from `trained` as it goes, to save memory."""
        self._pending_residuals = None
        if codec == "none":
            return encode(trained)
        deltas, residuals = {}, {}
        for name, downloaded in self._downloaded.items():
            delta = trained.pop(name) - downloaded.values()
            if name in self._residuals:
                delta += self._residuals[name]
            deltas[name] = quantize(sparsify_topk(delta) if codec == "topk" else delta, codec)
            if codec == "topk":
                residual = np.clip(delta - deltas[name].values(), -6e4, 6e4)  # float16's range
                residuals[name] = residual.astype(np.float16)
        self._pending_residuals = residuals
        return codecs.pack(deltas, trained, {})

    def delivered(self, order: Order) -> None:
        """Commit the new residuals only on delivery, so that a lost upload keeps the old ones."""
        if self._pending_residuals is not None:
            self._last_delivery = order, self._residuals
            self._residuals, self._pending_residuals = self._pending_residuals, None

    def discarded(self, order: int) -> None:
        """The server has dropped this order's update, so the residuals in it are still owed."""
        if self._last_delivery and self._last_delivery[0].id == order:
            self._residuals, self._last_delivery = self._last_delivery[1], None
