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
from fedflock_common.wire.join_tokens import JoinToken, parse_join_token
from fedflock_common.wire.v1.fleet_pb2 import GetTasksRequest, GetTasksResponse
from fedflock_common.wire.v1.fleet_pb2_grpc import FleetServiceStub

_CALL_S = 15
_NEW_INVITE = "run `fedflock invite` on the server, and give it with --join or --join-file"
_FIND_SERVER = (
    "check that `fedflock server` is running, and that its port is open to this machine; "
    "--server HOST:PORT dials another address"
)


@dataclass(frozen=True)
class Visit:
    findings: list[Finding]
    join_token: JoinToken | None = None
    tasks: GetTasksResponse | None = None
    """Told only to a device that has joined."""


def visit(options: DeviceOptions) -> Visit:
    try:
        invite = read_invite(options)
        credential = kept_credential(options.state, invite)
        named = [dialable(options.server)] if options.server else []
    except InputError as error:
        return Visit([Finding("fail", "server", str(error))])
    join_token = invite or (parse_join_token(credential.ticket) if credential else None)
    if join_token is None:
        if options.join_file:
            text = f"there is no invite in {options.join_file} yet"
            return Visit(
                [Finding("fail", "server", text, "put the output of `fedflock invite` there")]
            )
        return Visit([Finding("warn", "server", "not checked, without an invite", _NEW_INVITE)])
    if join_token.plaintext and not options.insecure:
        text = "the invite is for a server without TLS"
        return Visit([Finding("fail", "server", text, "add --insecure to accept it")], join_token)
    return asyncio.run(_call(join_token, named or list(join_token.addresses), invite, credential))


async def _call(
    join_token: JoinToken,
    addresses: list[str],
    invite: JoinToken | None,
    credential: Credential | None,
) -> Visit:
    faults = await asyncio.gather(*(_fault(join_token, address) for address in addresses))
    if all(faults):
        text = "\n".join(map("{}: {}".format, addresses, faults))
        return Visit([Finding("fail", "server", text, _FIND_SERVER)], join_token)
    address = addresses[faults.index(None)]
    answers = Finding(
        "ok", "server", f"{address} answers{'' if join_token.plaintext else ', with TLS'}"
    )
    if not (credential and credential.device):
        return Visit([answers, Finding("ok", "device", "has not joined yet")], join_token)
    try:
        async with dial(join_token, address) as channel:
            ask = FleetServiceStub(channel).GetTasks
            tasks = await ask(GetTasksRequest(), metadata=credential.metadata, timeout=_CALL_S)
    except grpc.aio.AioRpcError as error:
        refused = error.code() == grpc.StatusCode.UNAUTHENTICATED
        if refused and invite and not credential.knows(invite):
            text = "will join anew, with its new invite"
            return Visit([answers, Finding("ok", "device", text)], join_token)
        cure = _NEW_INVITE if refused else _FIND_SERVER
        return Visit([answers, Finding("fail", "device", explain(error), cure)], join_token)
    text = f"enrolled as {credential.device}; the run has {count(len(tasks.tasks), 'task')}"
    return Visit([answers, Finding("ok", "device", text)], join_token, tasks)


async def _fault(join_token: JoinToken, address: str) -> str | None:
    try:
        async with dial(join_token, address) as channel:
            return None if await is_serving(channel, _CALL_S) else "it is not serving"
    except grpc.aio.AioRpcError as error:
        return explain(error)
