"""The way to the server. It enrols nothing, and takes no lock that a running client holds."""

import asyncio
from dataclasses import dataclass

import grpc

from fedflock_client.device import read_invite
from fedflock_client.doctor.finding import Finding
from fedflock_client.identity import Credential, kept_credential
from fedflock_client.options import DeviceOptions
from fedflock_common.errors import InputError
from fedflock_common.io.text import count
from fedflock_common.wire.addresses import dialable
from fedflock_common.wire.channels import dial, explain, is_serving
from fedflock_common.wire.join_tokens import parse_ticket
from fedflock_common.wire.v1.fleet_pb2 import GetTasksRequest, GetTasksResponse
from fedflock_common.wire.v1.fleet_pb2_grpc import FleetServiceStub
from fedflock_common.wire.v1.operator_pb2 import Ticket

_CALL_S = 15
_NEW_INVITE = "run `fedflock invite` on the server, and give it with --join or --join-file"
_FIND_SERVER = (
    "check that `fedflock server` is running, and that its port is open to this machine; "
    "--server HOST:PORT dials another address"
)


@dataclass(frozen=True)
class Visit:
    findings: list[Finding]
    ticket: Ticket | None = None
    tasks: GetTasksResponse | None = None
    """Told only to a device that has joined."""


def visit(options: DeviceOptions) -> Visit:
    try:
        invite = read_invite(options)
        credential = kept_credential(options.state, invite)
        named = [dialable(options.server)] if options.server else []
    except InputError as error:
        return Visit([Finding("fail", "server", str(error))])
    ticket = invite or (parse_ticket(credential.ticket) if credential else None)
    if ticket is None:
        if options.join_file:
            text = f"there is no invite in {options.join_file} yet"
            return Visit(
                [Finding("fail", "server", text, "put the output of `fedflock invite` there")]
            )
        return Visit([Finding("warn", "server", "not checked, without an invite", _NEW_INVITE)])
    if ticket.plaintext and not options.insecure:
        text = "the invite is for a server without TLS"
        return Visit([Finding("fail", "server", text, "add --insecure to accept it")], ticket)
    return asyncio.run(_call(ticket, named or list(ticket.addresses), invite, credential))


async def _call(
    ticket: Ticket, addresses: list[str], invite: Ticket | None, credential: Credential | None
) -> Visit:
    faults = await asyncio.gather(*(_fault(ticket, address) for address in addresses))
    if all(faults):
        text = "\n".join(map("{}: {}".format, addresses, faults))
        return Visit([Finding("fail", "server", text, _FIND_SERVER)], ticket)
    address = addresses[faults.index(None)]
    answers = Finding(
        "ok", "server", f"{address} answers{'' if ticket.plaintext else ', with TLS'}"
    )
    if not (credential and credential.device):
        return Visit([answers, Finding("ok", "device", "has not joined yet")], ticket)
    try:
        async with dial(ticket, address) as channel:
            ask = FleetServiceStub(channel).GetTasks
            tasks = await ask(GetTasksRequest(), metadata=credential.metadata, timeout=_CALL_S)
    except grpc.aio.AioRpcError as error:
        refused = error.code() == grpc.StatusCode.UNAUTHENTICATED
        if refused and invite and not credential.knows(invite):
            text = "will join anew, with its new invite"
            return Visit([answers, Finding("ok", "device", text)], ticket)
        cure = _NEW_INVITE if refused else _FIND_SERVER
        return Visit([answers, Finding("fail", "device", explain(error), cure)], ticket)
    text = f"enrolled as {credential.device}; the run has {count(len(tasks.tasks), 'task')}"
    return Visit([answers, Finding("ok", "device", text)], ticket, tasks)


async def _fault(ticket: Ticket, address: str) -> str | None:
    try:
        async with dial(ticket, address) as channel:
            return None if await is_serving(channel, _CALL_S) else "it is not serving"
    except grpc.aio.AioRpcError as error:
        return explain(error)
