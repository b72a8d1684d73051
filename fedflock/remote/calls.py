"""Finds the operator's credential, and calls the server with it. gRPC is imported on first use."""

import os
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from fedflock_common.errors import FedflockError, InputError

if TYPE_CHECKING:
    import grpc

    from fedflock_common.wire.join_tokens import JoinToken

T = TypeVar("T")
Call = Callable[["grpc.aio.Channel"], Awaitable[T]]

RUNS = Path("runs")
TIMEOUT_S = 10
_STARTUP_WAIT_S = 15
"""How long to wait for a server that is starting to write the operator's credential."""


class Unreachable(FedflockError):
    """The server did not answer at any of its addresses, or the connection broke."""


def operator_call(run: Path | None, server: str | None, method: str, request: object) -> Any:
    token = find_credential(run)
    return call_server(token, server, lambda channel: start_call(channel, token, method, request))


def start_call(channel: "grpc.aio.Channel", token: "JoinToken", method: str, body: object) -> Any:
    from fedflock_common.wire.channels import TOKEN_KEY
    from fedflock_common.wire.v1.operator_pb2_grpc import OperatorServiceStub

    rpc = getattr(OperatorServiceStub(channel), method)
    return rpc(body, metadata=((TOKEN_KEY, token.secret),), timeout=TIMEOUT_S)


def find_credential(run: Path | None) -> "JoinToken":
    from fedflock_common.wire.join_tokens import OPERATOR_FILE, parse_join_token, read_join_token

    if run is None and (text := os.environ.get("FEDFLOCK_OPERATOR")):
        return parse_join_token(text)
    if run and run.is_file():
        return read_join_token(run)
    deadline = time.monotonic() + _STARTUP_WAIT_S
    while True:
        folders = [run] if run else RUNS.glob("*")
        if found := [path for each in folders if (path := each / OPERATOR_FILE).exists()]:
            return read_join_token(max(found, key=lambda path: path.stat().st_mtime))
        if time.monotonic() > deadline:
            raise InputError(
                f"no server has run in {run or RUNS}; start `fedflock server` and name its --out, "
                "or `fedflock serve` and name its --home"
            )
        time.sleep(0.2)


def call_server(join_token: "JoinToken", server: str | None, ask: Call[T]) -> T:
    from fedflock.remote.threads import run_in_thread

    return run_in_thread(reach_server(join_token, server, ask))


async def reach_server(join_token: "JoinToken", server: str | None, ask: Call[T]) -> T:
    import grpc

    from fedflock_common.wire.addresses import connect_address
    from fedflock_common.wire.channels import dial, explain_error
    from fedflock_common.wire.routes import list_routes

    failures = []
    for route in list_routes([connect_address(server)] if server else join_token.addresses):
        try:
            async with dial(join_token, route.address, proxy=route.proxy) as channel:
                return await ask(channel)
        except grpc.aio.AioRpcError as error:
            if error.code() in (grpc.StatusCode.NOT_FOUND, grpc.StatusCode.INVALID_ARGUMENT):
                raise InputError(explain_error(error)) from None
            if error.code().name in ("PERMISSION_DENIED", "RESOURCE_EXHAUSTED"):
                raise FedflockError(f"the server refused: {explain_error(error)}") from None
            if error.code() == grpc.StatusCode.UNIMPLEMENTED:
                raise InputError(
                    "the server does not answer this command: jobs need `fedflock serve`, "
                    "and `status` needs `fedflock server` or a job's folder"
                ) from None
            cause = explain_error(error, route.proxy)
            failures.append(f"cannot reach the server at {route}: {cause}")
    raise Unreachable("\n".join(failures))
