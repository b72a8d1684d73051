"""The checks of `fedflock doctor`. They change nothing, and import torch only in subprocesses."""

import asyncio
import time
from collections.abc import Iterator

from fedflock_client.doctor import board, server, torch_checks
from fedflock_client.doctor.finding import Finding
from fedflock_client.options import DeviceOptions
from fedflock_client.telemetry import Telemetry
from fedflock_common.systems import unsupported_reason


def run_checks(options: DeviceOptions) -> Iterator[Finding]:
    """Yield each finding as soon as it is ready, since some checks take a board many seconds."""
    if reason := unsupported_reason():
        yield Finding("fail", "system", reason)
        return
    torch_findings = torch_checks.check_torch()
    yield from torch_findings
    yield from board.check_gpu_access()
    reached = asyncio.run(server.check_server(options))
    yield from reached.findings
    yield board.check_clock(time.time(), reached.join_token, board.clock_is_synchronised())
    torch_works = all(finding.level != "fail" for finding in torch_findings)
    yield from torch_checks.check_files(options, reached.tasks, torch_works)
    yield from board.check_readings(Telemetry().read(), options.limits, board.firmware_throttling())
