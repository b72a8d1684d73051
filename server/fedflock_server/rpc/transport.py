"""The server's end of each device: its control stream, and the order that it is working on."""

import asyncio
import time
from dataclasses import dataclass, field, replace

import grpc

from fedflock_common.errors import PeerError
from fedflock_common.wire.orders import INLINE_BYTES, UPLOADING, Order, Report, Transfer
from fedflock_common.wire.v1 import fleet_pb2, work_pb2
from fedflock_server.jobs.model_version import CachedModel, ModelVersion
from fedflock_server.rpc.upload_buffer import BufferFiles, UploadBuffer
from fedflock_server.rpc.validation import read_report

_HEADER_ALLOWANCE = 64 << 10


@dataclass(frozen=True)
class Hangup:
    code: grpc.StatusCode
    reason: str


Outbox = asyncio.Queue[fleet_pb2.SessionResponse | Hangup]


@dataclass
class Errand:
    """An order under way. It keeps its own model, since the task's may move on."""

    order: Order
    version: ModelVersion
    files: BufferFiles
    model: bytes = b""
    """As it travels to this device."""
    sent_s: float = field(default_factory=time.monotonic)
    wanted: bool = True
    spool: UploadBuffer | None = None
    transfer: asyncio.Task[None] | None = None

    def stop_transfer(self) -> None:
        if self.transfer:
            self.transfer.cancel()

    @property
    def inline(self) -> bool:
        return self.order.codec == "none" and len(self.model) <= INLINE_BYTES

    def expect(self, header: fleet_pb2.UploadHeader) -> UploadBuffer:
        """The spool for this upload, which may hold a part of it already."""
        size, most = header.update.size, len(self.version.part.data)
        if self.order.work not in UPLOADING:
            raise PeerError("it was asked only for a score")
        if size > most + _HEADER_ALLOWANCE:
            raise PeerError(f"it has {size:,} bytes, and the model only {most:,}")
        if not (header.resume and self.spool and self.spool.announced == header.update):
            self.spool = UploadBuffer(
                header.update, self.files, self.order.codec, self.version.weights
            )
        return self.spool

    def judge(self, message: work_pb2.Report, refusal: PeerError | None) -> Report:
        """The report that came with an update."""
        reason = f"its update was refused: {refusal}" if refusal else ""
        return replace(self.read(message), status="rejected" if refusal else "done", reason=reason)

    def read(self, message: work_pb2.Report) -> Report:
        upload = self.spool.measured if self.spool else None
        elapsed_s = time.monotonic() - self.sent_s
        report = read_report(message, len(self.model), elapsed_s, upload)
        if not self.inline or report.download or report.status != "done":
            return report
        # No receiver could time a single message, so each way gets half of the round trip.
        half_s = max(elapsed_s - report.metrics.compute_s, 1e-6) / 2
        upload = upload and Transfer(upload.size, half_s)
        return replace(report, download=Transfer(len(self.model), half_s), upload=upload)


@dataclass
class DeviceSession:
    outbox: Outbox | None = None
    """Of its session, while it has one."""
    errand: Errand | None = None
    held: dict[str, CachedModel] = field(default_factory=dict)
    """By task."""
    heard_s: float = field(default_factory=time.monotonic)
    capabilities: fleet_pb2.Capabilities | None = None
    readings: work_pb2.Readings | None = None

    def send(self, message: fleet_pb2.SessionResponse | Hangup) -> None:
        """Nothing is kept for an absent device: its next Join sets things right."""
        if self.outbox:
            self.outbox.put_nowait(message)

    def take_errand(self) -> None:
        errand, self.errand = self.errand, None
        if errand:
            errand.stop_transfer()
