"""Fewer bytes: large tensors as whole steps, compressed. The format is in codec.proto.

A download is rounded once, and then coded without loss against the edition that the device holds,
so the two ends cannot drift apart. An upload is a change, of which `topk` keeps only the largest.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray

from fedflock_common.errors import PeerError
from fedflock_common.tensors.weights import MAX_MODEL_BYTES, Bytes, Weights, decode, encode
from fedflock_common.wire.v1.codec_pb2 import Packed, PackedTensor

Codec = Literal["none", "16bit", "8bit", "topk"]

TOP_SHARE = 0.05
_SMALLEST_PACKED = 1024
"""Smaller tensors, and vectors such as BatchNorm's variances, cost little and matter much."""


@dataclass(frozen=True)
class QuantizedTensor:
    codes: NDArray[np.signedinteger[Any]]
    step: float

    def values(self) -> NDArray[np.float32]:
        return self.codes * np.float32(self.step)


QuantizedWeights = dict[str, QuantizedTensor]


def code_type(codec: Codec) -> np.dtype[np.signedinteger[Any]]:
    return np.dtype("<i2" if codec == "16bit" else "i1")


def is_packed(tensor: NDArray[Any]) -> bool:
    return tensor.dtype == np.float32 and tensor.ndim > 1 and tensor.size >= _SMALLEST_PACKED


def quantize(tensor: NDArray[np.float32], codec: Codec) -> QuantizedTensor:
    """The step is a power of two, so it seldom changes, and neither then do most codes."""
    kind = code_type(codec)
    largest = float(np.abs(tensor).max())
    if not math.isfinite(largest):
        raise PeerError("its weights hold NaN or infinity; lower learning_rate")
    step = 2.0 ** math.ceil(math.log2(max(largest / np.iinfo(kind).max, 2.0**-100)))
    return QuantizedTensor(np.rint(tensor / np.float32(step)).astype(kind), step)


def keep_largest(change: NDArray[np.float32]) -> NDArray[np.float32]:
    sizes = np.abs(change)
    dropped = int(change.size * (1 - TOP_SHARE))
    small = sizes < np.partition(sizes, dropped, axis=None)[dropped]  # a NaN is not, and shows
    return np.where(small, 0, change)


def pack(
    rounded: Mapping[str, QuantizedTensor], exact: Weights, reference: Mapping[str, QuantizedTensor]
) -> bytes:
    tensors = []
    for name, steps in rounded.items():
        codes = steps.codes - _expected(reference.get(name), steps)
        # Runs and a Huffman code are all that such data offers, and searching for more is slow.
        deflater = zlib.compressobj(strategy=zlib.Z_RLE)
        data = deflater.compress(codes.tobytes()) + deflater.flush()
        tensors.append(PackedTensor(name=name, shape=codes.shape, step=steps.step, codes=data))
    return Packed(tensors=tensors, exact=encode(exact)).SerializeToString()


def unpack(
    blob: Bytes,
    codec: Codec,
    reference: Mapping[str, QuantizedTensor],
    most_bytes: int = MAX_MODEL_BYTES,
) -> tuple[QuantizedWeights, Weights]:
    """The rounded tensors and the exact ones. It refuses to grow past `most_bytes` as float32."""
    try:
        message = Packed.FromString(bytes(blob))
    except DecodeError:
        raise PeerError("not a readable set of packed tensors") from None
    rounded = {}
    for tensor in message.tensors:
        if len(tensor.shape) > 32 or not (size := math.prod(tensor.shape)):
            raise PeerError(f"tensor {tensor.name[:100]!r} has an impossible shape")
        if (most_bytes := most_bytes - 4 * max(size, _SMALLEST_PACKED)) < 0:
            raise PeerError("its packed tensors are larger than the model")
        sent = QuantizedTensor(_inflate(tensor, size, codec), tensor.step)
        rounded[tensor.name] = QuantizedTensor(
            sent.codes + _expected(reference.get(tensor.name), sent), sent.step
        )
    return rounded, decode(message.exact)


def read_update(blob: Bytes, codec: Codec, base: Weights) -> Weights:
    """The device's model, from its upload and the model that it was sent. Yet to be checked."""
    if codec == "none":
        return decode(blob)
    changes, update = unpack(blob, codec, {}, sum(tensor.nbytes for tensor in base.values()))
    for name, change in changes.items():
        if name not in base or change.codes.shape != base[name].shape or name in update:
            raise PeerError(f"packed tensor {name[:100]!r} does not fit the model")
        with np.errstate(over="ignore", invalid="ignore"):  # the check finds what comes of it
            update[name] = base[name] + change.values()
    return update


def _inflate(tensor: PackedTensor, size: int, codec: Codec) -> NDArray[np.signedinteger[Any]]:
    kind = code_type(codec)
    try:
        data = zlib.decompressobj().decompress(tensor.codes, size * kind.itemsize + 1)
        return np.frombuffer(data, kind).reshape(tuple(tensor.shape))
    except (zlib.error, ValueError):
        raise PeerError(f"the codes of {tensor.name[:100]!r} do not fill its shape") from None


def _expected(held: QuantizedTensor | None, now: QuantizedTensor) -> NDArray[np.signedinteger[Any]]:
    kind = now.codes.dtype
    if held is None:
        return np.zeros((), kind)
    if held.step == now.step and held.codes.dtype == kind:
        return held.codes
    limit = np.iinfo(kind).max
    return np.asarray(np.clip(np.rint(held.values() / np.float32(now.step)), -limit, limit), kind)
