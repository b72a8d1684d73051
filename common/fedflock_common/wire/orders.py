"""An order to a device, and the report that ends it."""

from dataclasses import dataclass, field
from typing import Literal

from fedflock_common.models.training import Training, WorkMetrics
from fedflock_common.tensors.codecs import Codec

HEARTBEAT_S = 2.0
"""How often a device that is working gives a sign of life."""
INLINE_BYTES = 12 << 10
"""A model this small fits TCP's first flight, and travels inside its order and its report."""

Work = Literal["train", "probe", "evaluate", "check link"]
"""Train the model; score it on a few batches, or on the samples held back; or send it straight
back, so that the link is measured."""
UPLOADING = ("train", "check link")

Status = Literal["done", "failed", "rejected", "stopped", "declined"]
"""Failed: the device met an error. Rejected: the server refused its update. Declined: the device
is hot, or low on battery or memory."""


@dataclass(frozen=True, kw_only=True)
class Order:
    id: int
    """Never used twice, even across restarts, so a stale update cannot pass for a fresh one."""
    work: Work
    task: str
    round: int
    training: Training
    seed: int
    probe_batches: int = 0
    codec: Codec = "none"
    samples: int = 0
    """To train on, in place of whole epochs."""


@dataclass(frozen=True)
class Transfer:
    """Bytes that arrived, and how long they took."""

    size: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class Report:
    """An order that was stopped early still reports what it had measured by then."""

    order: int
    status: Status
    reason: str = ""
    metrics: WorkMetrics = field(default_factory=WorkMetrics)
    download: Transfer | None = None
    upload: Transfer | None = None
    model_tag: bytes = b""
    """Of the task's model, that the device now holds."""


@dataclass(frozen=True, kw_only=True)
class ShardSummary:
    """What a device has for one task."""

    samples: int
    labels: tuple[int, ...] = ()
    """Samples in each class. Empty if withheld."""
    seconds_per_sample: tuple[float, ...]
    """Measured under each of the task's training settings."""
