"""What devices call. See proto/fedflock/v1/fleet.proto."""

import asyncio
import logging
from contextlib import suppress
from dataclasses import replace

import grpc

from fedflock_common.data.own_data.wire import read_description, write_layout, write_rules
from fedflock_common.errors import FedflockError, PeerError
from fedflock_common.wire.messages import write_training
from fedflock_common.wire.orders import UPLOADING, ShardSummary
from fedflock_common.wire.v1 import fleet_pb2 as pb
from fedflock_common.wire.v1.work_pb2 import Report
from fedflock_server.fleet.access.registry import AccessDenied, Registry
from fedflock_server.jobs.model_version import CachedModel
from fedflock_server.rpc.authentication import Authenticator, Context, caller
from fedflock_server.rpc.transfers import Transfers
from fedflock_server.rpc.transport import DeviceSession, Hangup, Outbox
from fedflock_server.rpc.validation import read_score, read_shard_summary
from fedflock_server.runtime.layout_negotiation import LayoutNegotiation
from fedflock_server.runtime.runtime import Driver
from fedflock_server.state import events

log = logging.getLogger("fedflock")

_MAX_CAPABILITIES_BYTES = 1024
_REPLACED = Hangup(
    grpc.StatusCode.ALREADY_EXISTS,
    "another client has joined with this device's credential; give each its own --state",
)


class FleetService:
    def __init__(self, driver: Driver, auth: Authenticator, registry: Registry) -> None:
        self._driver, self._auth, self._registry = driver, auth, registry
        self._workflow = driver.run.workflow
        self._transfers, self._survey = Transfers(driver), LayoutNegotiation(driver)
        self._enrolling = asyncio.Lock()

    async def Enrol(self, request: pb.EnrolRequest, context: Context) -> pb.EnrolResponse:
        async with self._enrolling:  # or attempts made at once would all pass the limit
            return await self._enrol(request, context)

    async def _enrol(self, request: pb.EnrolRequest, context: Context) -> pb.EnrolResponse:
        await self._auth.enrolment(context)
        try:
            arguments = (request.secret, request.token, request.name)
            return pb.EnrolResponse(
                device=await asyncio.to_thread(self._registry.enrol, *arguments)
            )
        except AccessDenied as refusal:
            self._auth.enrolment_failed(context)
            log.warning("refused a device at %s: %s", caller(context), refusal)
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, str(refusal))
        except FedflockError as error:  # our own disk
            self._driver.fail(error)
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the server is stopping")

    async def GetTasks(self, _: pb.GetTasksRequest, context: Context) -> pb.GetTasksResponse:
        member, fleet = await self._auth.device(context), self._workflow.fleet
        share = pb.Share(
            seed=self._workflow.seed,
            partition=fleet.partition.kind,
            alpha=fleet.partition.alpha,
            parts=fleet.devices,
            part=member.number % fleet.devices,
        )
        return pb.GetTasksResponse(tasks=map(self._task, self._workflow.tasks), share=share)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        member = await self._auth.device(context)
        try:
            described = {
                name: read_description(request.descriptions[name])
                for name in self._workflow.tasks
                if name in request.descriptions
            }
        except PeerError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        await self._survey.take_part(member.id, described)
        return pb.DescribeResponse()

    async def Download(self, _: object, context: Context) -> None:
        await self._transfers.download((await self._auth.device(context)).id, context)

    async def Upload(self, _: object, context: Context) -> None:
        await self._transfers.upload((await self._auth.device(context)).id, context)

    async def Session(self, _: object, context: Context) -> None:
        await self._auth.device(context)
        first = await context.read()
        id = (await self._auth.device(context)).id  # it may have been revoked while we waited
        try:
            if first is grpc.aio.EOF or not first.HasField("join"):
                raise PeerError("a session starts with a Join")
            outbox = self._join(id, first.join)
        except PeerError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        listening = asyncio.create_task(self._listen(id, outbox, context))
        try:
            with suppress(grpc.aio.BaseError):  # the connection broke
                while not isinstance(message := await outbox.get(), Hangup):
                    await context.write(message)
                    if inline := len(message.order.model.content):
                        self._driver.hear(id, bytes_down=inline)
        finally:
            listening.cancel()
            self._leave(id, outbox)
        if isinstance(message, Hangup):
            await context.abort(message.code, message.reason)

    def expel(self, id: str) -> None:
        """At once, even if the device has stopped reading."""
        if peer := self._driver.peers.get(id):
            reason = f"{id} has been revoked; it needs a new invite from the operator"
            peer.send(Hangup(grpc.StatusCode.UNAUTHENTICATED, reason))
            peer.take_errand()
            self._leave(id, peer.outbox)

    def _task(self, name: str) -> pb.Task:
        task, model = self._workflow.tasks[name], self._driver.run.models.get(name)
        message = pb.Task(
            name=name,
            model=task.model,
            training=map(write_training, task.training),
            loss=task.loss,
            freeze=task.freeze,
        )
        if isinstance(task.dataset, str):
            message.dataset = task.dataset
            return message
        message.rules.CopyFrom(write_rules(task.dataset))
        message.hold_back = not task.dataset.validation
        if model:
            message.layout.CopyFrom(write_layout(model.data.layout))
        return message

    def _join(self, id: str, join: pb.Join) -> Outbox:
        shards = self._shard_summaries(join)
        peer = self._driver.peers.setdefault(id, DeviceSession())
        peer.send(_REPLACED)
        peer.outbox = outbox = Outbox()
        peer.held = {
            name: CachedModel(join.frozen.get(name, b"")[:32], join.editions.get(name, b"")[:32])
            for name in shards
        }
        if join.capabilities.ByteSize() <= _MAX_CAPABILITIES_BYTES:
            peer.capabilities = pb.Capabilities.FromString(join.capabilities.SerializeToString())
        peer.send(pb.SessionResponse(welcome=pb.Welcome()))
        if summary := self._driver.summary:
            peer.send(pb.SessionResponse(finish=pb.Finish(status=summary.status)))
        order = join.order if join.HasField("order") else None
        self._driver.tell(events.Joined(id, shards, order))
        self._driver.hear(id)
        return outbox

    def _shard_summaries(self, join: pb.Join) -> dict[str, ShardSummary]:
        return {
            name: read_shard_summary(
                name, held, len(model.data.layout.classes), len(model.spec.training)
            )
            for name, model in list(self._driver.run.models.items())
            if (held := join.holdings.get(name)) and held.samples
        }

    async def _listen(self, id: str, outbox: Outbox, context: Context) -> None:
        peer = self._driver.peers[id]
        try:
            while (message := await context.read()) is not grpc.aio.EOF and peer.outbox is outbox:
                self._driver.hear(id, bytes_up=len(message.update.update.content))
                if message.HasField("heartbeat"):
                    message.heartbeat.DiscardUnknownFields()
                    peer.readings = message.heartbeat
                elif message.HasField("report"):
                    self._report(id, peer, message.report)
                elif message.HasField("update"):
                    self._take_update(id, peer, message.update)
        except Exception as error:
            log.debug("the session of %s broke: %r", id, error)
        outbox.put_nowait(Hangup(grpc.StatusCode.UNAVAILABLE, "the session has ended"))

    def _take_update(self, id: str, peer: DeviceSession, header: pb.UploadHeader) -> None:
        errand = peer.errand
        if errand is None or errand.order.id != header.report.order:
            return
        peer.take_errand()
        try:
            if not errand.inline:
                raise PeerError("it came inline, and its model did not")
            header.resume = False
            spool = errand.expect(header)
            spool.add(0, header.update.content)
            spool.check()
        except PeerError as error:
            self._driver.conclude(id, errand, errand.judge(header.report, error))
        else:
            self._driver.conclude(id, errand, errand.judge(header.report, None))

    def _report(self, id: str, peer: DeviceSession, message: Report) -> None:
        errand = peer.errand
        if errand is None or errand.order.id != message.order:
            return  # a duplicate, or from before a restart
        peer.take_errand()
        report = errand.read(message)
        if report.status == "done" and errand.order.work in UPLOADING:
            report = replace(report, status="failed", reason="it sent no update")
        elif errand.order.work == "evaluate":
            model = self._driver.run.models[errand.order.task]
            classes = len(model.data.layout.classes)
            validation = read_score(message.effort.validation, classes)
            test = read_score(message.effort.test, classes)
            report = replace(
                report, metrics=replace(report.metrics, validation=validation, test=test)
            )
        self._driver.conclude(id, errand, report)

    def _leave(self, id: str, outbox: Outbox | None) -> None:
        peer = self._driver.peers[id]
        if outbox and peer.outbox is outbox:
            peer.outbox = None
            if peer.errand and not peer.errand.wanted:
                peer.take_errand()
            self._driver.tell(events.Left(id))
