"""`fedflock doctor` reports what would prevent this machine from working as a device."""

from typing import TYPE_CHECKING

import typer

from fedflock.cli.client import takes_device_options
from fedflock_common.io.text import printable

if TYPE_CHECKING:
    from fedflock_client.options import DeviceOptions


@takes_device_options
def doctor(options: "DeviceOptions") -> None:
    """Check torch, the server, the clock, the data and the board. It takes the client's options."""
    from fedflock_client.doctor import run_checks

    failed = False
    for finding in run_checks(options):
        failed |= finding.level == "fail"
        lines = finding.text.splitlines() + ([f"-> {finding.remedy}"] if finding.remedy else [])
        head = f"{finding.level.replace('fail', 'FAIL'):<6}{finding.subject}"
        for line in lines:
            print(f"{head:<19}{printable(line, 2000)}", flush=True)
            head = ""
    raise typer.Exit(int(failed))
