"""The commands that call a running server: `invite`, `devices` and `health`."""

import os
import sys
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from fedflock.cli.options import RUNS, Join, JoinFile, Server
from fedflock.cli.output import format_number, print_table
from fedflock_common.errors import FedflockError, InputError
from fedflock_common.io.text import count, printable

if TYPE_CHECKING:
    import grpc

    from fedflock_common.wire.join_tokens import JoinToken
    from fedflock_common.wire.v1.operator_pb2 import Device

T = TypeVar("T")
Call = Callable[["grpc.aio.Channel"], Awaitable[T]]

_STARTUP_WAIT_S = 15
"""How long to wait for a server that is starting to write the operator's credential."""
_TIMEOUT_S = 10

RunFolder = Annotated[
    Path | None,
    typer.Argument(
        metavar="[RUN]",
        help="The server's --out, or a copy of its state/operator. By default FEDFLOCK_OPERATOR, "
        "or the server started last in runs/.",
    ),
]
OutFolder = Annotated[Path | None, typer.Option("--out", help="The same as RUN.")]


def invite(
    run: RunFolder = None,
    uses: Annotated[int, typer.Option(min=1, max=10_000, help="How many devices it admits.")] = 100,
    expires: Annotated[str, typer.Option(help="How long it is valid: 30min, 24h or 7d.")] = "24h",
    address: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST:PORT", help="The address that devices should connect to."),
    ] = None,
    out: OutFolder = None,
    server: Server = None,
) -> None:
    """Print an invite, which is all that a device needs to join. Keep it secret."""
    from fedflock_common.links.units import parse_duration
    from fedflock_common.wire.addresses import connect_address
    from fedflock_common.wire.join_tokens import format_join_token
    from fedflock_common.wire.v1.operator_pb2 import InviteRequest

    try:
        request = InviteRequest(uses=uses, valid_s=parse_duration(expires))
    except ValueError as error:
        raise InputError(f"--expires: {error}") from None
    addresses = [connect_address(each) for each in address or ()]
    join_token = _operator_rpc(run or out, server, "Invite", request).ticket
    join_token.addresses[:] = addresses or list(join_token.addresses)
    print(format_join_token(join_token))
    if sys.stdout.isatty():
        print(
            f"\nIt admits {count(uses, 'device')} within {expires}. On each: "
            f"fedflock client --join INVITE{' --insecure' if join_token.plaintext else ''}"
        )


def devices(
    run: RunFolder = None,
    revoke: Annotated[
        str | None, typer.Option(metavar="DEVICE", help="Revoke a device and cancel its invite.")
    ] = None,
    out: OutFolder = None,
    server: Server = None,
) -> None:
    """List the enrolled devices, or revoke one."""
    from fedflock_common.wire.v1.operator_pb2 import ListDevicesRequest, RevokeRequest

    if revoke is not None:
        _operator_rpc(run or out, server, "Revoke", RevokeRequest(device=revoke))
        print(f"{printable(revoke)} is revoked, and the invite that admitted it is cancelled")
        return
    listed = _operator_rpc(run or out, server, "ListDevices", ListDevicesRequest()).devices
    header = ["device", "state", "last heard", "machine"]
    header += ["cpu", "free memory", "temperature", "battery"]
    print_table(header, [_row(device) for device in listed])


def health(join: Join = None, join_file: JoinFile = None, server: Server = None) -> None:
    """Exit with 0 if an invite's server answers its health check, and with 1 if not."""
    from fedflock_common.wire.channels import is_serving
    from fedflock_common.wire.join_tokens import parse_join_token, read_join_token

    if join_file and not join_file.exists():
        raise FedflockError(f"there is no invite in {join_file} yet")
    join_token = read_join_token(join_file) if join_file else parse_join_token(join or "")

    if not _call(join_token, server, lambda channel: is_serving(channel, _TIMEOUT_S)):
        raise FedflockError("the server answers, but is not serving")
    print("the server is serving")


def fetch_status(join_token: "JoinToken", server: str | None) -> bytes:
    """Return the server's status as JSON."""
    from fedflock_common.wire.v1.operator_pb2 import StatusRequest

    async def ask(channel: "grpc.aio.Channel") -> bytes:
        call = _start_call(channel, join_token, "Status", StatusRequest())
        return b"".join([piece.json async for piece in call])

    return _call(join_token, server, ask)


def _row(device: "Device") -> list[str]:
    state = "revoked" if device.revoked else "connected" if device.connected else "away"
    if not device.HasField("readings"):
        return [device.id, state, *"------"]
    from fedflock_client.telemetry import throttling

    readings, hardware = device.readings, device.capabilities
    temperature = readings.temperature_c if readings.HasField("temperature_c") else None
    return [
        device.id,
        state,
        f"{device.silent_s:.0f} s ago",
        f"{hardware.machine}, {count(hardware.cores, 'core')}, {hardware.compute}",
        f"{readings.cpu_percent:.0f}%",
        f"{readings.memory_available_bytes / 1e6:.0f} MB",
        ", ".join([format_number(temperature, ".0f"), *throttling(readings.throttled)]),
        f"{readings.battery_percent:.0f}%" if readings.HasField("battery_percent") else "-",
    ]


def _operator_rpc(run: Path | None, server: str | None, method: str, request: object) -> Any:
    token = _credential(run)
    return _call(token, server, lambda channel: _start_call(channel, token, method, request))


def _start_call(channel: "grpc.aio.Channel", token: "JoinToken", method: str, body: object) -> Any:
    from fedflock_common.wire.channels import TOKEN_KEY
    from fedflock_common.wire.v1.operator_pb2_grpc import OperatorServiceStub

    rpc = getattr(OperatorServiceStub(channel), method)
    return rpc(body, metadata=((TOKEN_KEY, token.secret),), timeout=_TIMEOUT_S)


def _credential(run: Path | None) -> "JoinToken":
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
                f"no server has run in {run or RUNS}; start `fedflock server`, and name its --out"
            )
        time.sleep(0.2)


def _call(join_token: "JoinToken", server: str | None, ask: Call[T]) -> T:
    import asyncio

    import grpc

    from fedflock_common.wire.addresses import connect_address
    from fedflock_common.wire.channels import dial, explain_error
    from fedflock_common.wire.routes import list_routes

    async def at_any_address() -> T:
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
                cause = explain_error(error, route.proxy)
                failures.append(f"cannot reach the server at {route}: {cause}")
        raise FedflockError("\n".join(failures))

    return asyncio.run(at_any_address())
