"""Whether this machine can be a device. It changes nothing, and imports no torch itself."""

import time
from collections.abc import Iterator

from fedflock_client.doctor import board, server, trials
from fedflock_client.doctor.finding import Finding
from fedflock_client.options import DeviceOptions
from fedflock_client.telemetry import Telemetry


def examine(options: DeviceOptions) -> Iterator[Finding]:
    """Each finding as it is made, since some take a board many seconds."""
    torch = trials.check_torch()
    yield from torch
    visit = server.visit(options)
    yield from visit.findings
    yield board.check_clock(time.time(), visit.join_token, board.clock_is_synchronised())
    torch_works = all(finding.level != "fail" for finding in torch)
    yield from trials.check_files(options, visit.tasks, torch_works)
    yield from board.check_readings(Telemetry().read(), options.limits)
