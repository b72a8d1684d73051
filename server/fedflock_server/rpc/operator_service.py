"""What the fleet's owner calls. See proto/fedflock/v1/operator.proto."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable

import grpc

from fedflock_common.errors import FedflockError
from fedflock_common.wire.v1 import operator_pb2 as pb
from fedflock_server.fleet.access.registry import AccessDenied, DeviceRegistry, EnrolledDevice
from fedflock_server.rpc.authentication import Authenticator, Context
from fedflock_server.rpc.transport import GrpcTransport
from fedflock_server.web.monitor import Monitor
from fedflock_server.web.view import PageView
from fedflock_server.workflow import MAX_DEVICES

log = logging.getLogger("fedflock")

LONGEST_INVITE_S = 366 * 24 * 3600
_PIECE_BYTES = 256 << 10


class OperatorService:
    """The gRPC service through which the operator invites, lists and revokes devices."""

    def __init__(
        self,
        transport: GrpcTransport,
        auth: Authenticator,
        registry: DeviceRegistry,
        invite: Callable[[int, float], pb.Ticket],
        disconnect: Callable[[str], None],
        monitor: Monitor,
    ) -> None:
        self._transport, self._auth, self._registry = transport, auth, registry
        self._invite, self._disconnect, self._monitor = invite, disconnect, monitor

    async def Invite(self, request: pb.InviteRequest, context: Context) -> pb.InviteResponse:
        await self._auth.operator(context)
        if not (1 <= request.uses <= MAX_DEVICES and 0 < request.valid_s <= LONGEST_INVITE_S):
            await context.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                f"an invite has 1 to {MAX_DEVICES:,} uses, and lasts up to a year",
            )
        try:
            join_token = await asyncio.to_thread(self._invite, request.uses, request.valid_s)
        except FedflockError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        return pb.InviteResponse(ticket=join_token)

    async def ListDevices(
        self, _: pb.ListDevicesRequest, context: Context
    ) -> pb.ListDevicesResponse:
        await self._auth.operator(context)
        members = list(self._registry.members.values())
        return pb.ListDevicesResponse(devices=map(self._describe, members))

    async def Revoke(self, request: pb.RevokeRequest, context: Context) -> pb.RevokeResponse:
        await self._auth.operator(context)
        try:
            await asyncio.to_thread(self._registry.revoke, request.device)
        except AccessDenied as error:
            await context.abort(grpc.StatusCode.NOT_FOUND, str(error))
        except FedflockError as error:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, str(error))
        log.warning("%s has been revoked", request.device)
        self._disconnect(request.device)
        return pb.RevokeResponse()

    async def Status(
        self, _: pb.StatusRequest, context: Context
    ) -> AsyncIterator[pb.StatusResponse]:
        await self._auth.operator(context)
        text = await self._monitor.read(_status_json)
        for start in range(0, len(text), _PIECE_BYTES):
            yield pb.StatusResponse(json=text[start : start + _PIECE_BYTES])

    def _describe(self, member: EnrolledDevice) -> pb.Device:
        session = self._transport.sessions.get(member.id)
        if session is None:
            return pb.Device(id=member.id, revoked=bool(member.revoked))
        return pb.Device(
            id=member.id,
            revoked=bool(member.revoked),
            connected=session.outbox is not None,
            silent_s=time.monotonic() - session.heard_s,
            capabilities=session.capabilities,
            readings=session.readings,
        )


def _status_json(view: PageView) -> bytes:
    return view.status.model_dump_json().encode()
