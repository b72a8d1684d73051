"""The commands that report on a run: `status` and `report`."""

import json
import os
import sys
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedflock.cli.operator import OutFolder, fetch_status
from fedflock.cli.options import RUNS, Server
from fedflock.cli.output import TASK_HEADER, format_number, print_table, print_warnings, task_row
from fedflock_common.errors import FedflockError, InputError, require_server
from fedflock_common.io.text import printable

if TYPE_CHECKING:
    from fedflock_server.web.status import DeviceStatus, Status

_REFRESH_S = 2.0
_DEVICES_SHOWN = 12


def status(
    run: Annotated[
        Path | None,
        typer.Argument(
            metavar="[RUN]",
            help="A run's folder, or a copy of a server's state/operator. By default "
            "FEDFLOCK_OPERATOR, or the latest run in runs/.",
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Repeat every 2 s until it ends.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print one line of JSON.")] = False,
    out: OutFolder = None,
    server: Server = None,
) -> None:
    """Show how a run is going, or how it went."""
    with suppress(KeyboardInterrupt):
        for shown in _statuses(run or out, server):
            if as_json:
                print(json.dumps(shown.model_dump(mode="json")))
            else:
                if watch:
                    print("\x1b[H\x1b[2J" if sys.stdout.isatty() else "\n", end="")
                _print_status(shown)
            sys.stdout.flush()
            if not watch or shown.status != "running":
                return
            time.sleep(_REFRESH_S)


def report(run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder.")]) -> None:
    """Regenerate a run's report.html. This also works while the run is in progress."""
    require_server()
    from fedflock_server.web.document import write_report

    print(f"The report is {printable(str(write_report(run)))}")


def _statuses(run: Path | None, server: str | None) -> Iterator["Status"]:
    """Yield the current status forever: from the server if it answers, or else from its folder."""
    from fedflock_common.wire.join_tokens import OPERATOR_FILE, parse_join_token, read_join_token
    from fedflock_server.web.status import Status

    text = None if run else os.environ.get("FEDFLOCK_OPERATOR")
    if text or (run and run.is_file()):
        join_token = read_join_token(run) if run else parse_join_token(text or "")
        while True:
            yield Status.model_validate_json(fetch_status(join_token, server))
    require_server()
    from fedflock_server.web.folder import RunFolder

    folder = RunFolder(run or _latest_run())
    credential = folder.path / OPERATOR_FILE
    while True:
        answer = None
        if folder.summary().status == "running" and os.access(credential, os.R_OK):
            with suppress(FedflockError):
                answer = fetch_status(read_join_token(credential), server)
        yield Status.model_validate_json(answer) if answer else folder.view().status


def _latest_run() -> Path:
    if found := list(RUNS.glob("*/summary.json")):
        return max(found, key=lambda path: path.stat().st_mtime).parent
    raise InputError(f"there is no run in {RUNS}/; name a run's folder")


def _print_status(status: "Status") -> None:
    from fedflock_server.web.formatting import duration

    for finding in status.diagnosis:
        print(f"{finding.topic:9} {printable(finding.headline)}. {printable(finding.detail, 2000)}")
    if status.page:
        print(f"{'page':9} {printable(status.page)}")
    if status.warnings:
        print()
        print_warnings(status.warnings)
    print()
    rows = [
        [
            *task_row(name, task, status.warnings),
            "-" if task.remaining_s is None else duration(task.remaining_s),
        ]
        for name, task in status.tasks.items()
    ]
    print_table([*TASK_HEADER, "to go"], rows)
    devices = status.devices
    if len(devices) > _DEVICES_SHOWN:
        states = Counter(device.state or "unknown" for device in devices).most_common()
        print(f"\n{', '.join(f'{number:,} {state}' for state, number in states)}.", end=" ")
        print("These finished last most often; --json lists every device.", end="")
        devices = sorted(devices, key=lambda device: -device.rounds_ended)[:_DEVICES_SHOWN]
    if devices:
        print()
        header = ["device", "state", "cluster", "samples/s", "Mbit/s up", "rounds", "last in"]
        print_table([*header, "last selection"], [_row(device) for device in devices])


def _row(device: "DeviceStatus") -> list[str]:
    uplink = device.uplink_bits_per_second
    return [
        device.id,
        device.state or "-",
        format_number(device.cluster, "d"),
        format_number(device.samples_per_second, ",.0f"),
        format_number(uplink and uplink / 1e6, ".2f"),
        str(device.rounds),
        str(device.rounds_ended),
        device.why or "-",
    ]
