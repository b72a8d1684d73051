"""The server's end of each device: its control stream, and the order that it is working on."""

import asyncio
import time
from dataclasses import dataclass, field

import grpc

from fedflock.common.work import Order, Report
from fedflock.server.edition import Edition, Held
from fedflock.server.rpc.claims import read_report
from fedflock.server.rpc.spool import Spool
from fedflock.v1 import fleet_pb2, work_pb2


@dataclass(frozen=True)
class Hangup:
    code: grpc.StatusCode
    reason: str


Outbox = asyncio.Queue[fleet_pb2.SessionResponse | Hangup]


@dataclass
class Errand:
    """An order under way. It keeps its own model, since the task's may move on."""

    order: Order
    edition: Edition
    model: bytes = b""
    """As it travels to this device."""
    sent_s: float = field(default_factory=time.monotonic)
    wanted: bool = True
    spool: Spool | None = None
    transfer: asyncio.Task[None] | None = None

    def stop_transfer(self) -> None:
        if self.transfer:
            self.transfer.cancel()

    def read(self, report: work_pb2.Report) -> Report:
        upload = self.spool.measured if self.spool else None
        return read_report(report, len(self.model), time.monotonic() - self.sent_s, upload)


@dataclass
class Peer:
    outbox: Outbox | None = None
    """Of its session, while it has one."""
    errand: Errand | None = None
    held: dict[str, Held] = field(default_factory=dict)
    """By task."""
    heard_s: float = field(default_factory=time.monotonic)
    capabilities: fleet_pb2.Capabilities | None = None
    readings: work_pb2.Readings | None = None

    def send(self, message: fleet_pb2.SessionResponse | Hangup) -> None:
        """Nothing is kept for an absent device: its next Join sets things right."""
        if self.outbox:
            self.outbox.put_nowait(message)

    def take_errand(self) -> Errand | None:
        errand, self.errand = self.errand, None
        if errand:
            errand.stop_transfer()
        return errand
