"""Checks the board's clock, temperature, power supply and memory."""

import os
import re
import ssl
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from fedflock_client.doctor.finding import Finding
from fedflock_client.resource_limits import ResourceLimits
from fedflock_client.telemetry import Readings, throttling
from fedflock_common.wire.join_tokens import JoinToken

_TORCH_MEMORY_MB = 300
_SET_CLOCK = "sudo timedatectl set-ntp true, or without a time server: sudo date -s 'DATE TIME'"
_COOL = "add a heat sink or a fan, or give fewer --threads"


def clock_is_synchronised() -> bool | None:
    """Ask systemd whether NTP has set the clock. Return None if systemd is not available."""
    output = _output_of("timedatectl", "show", "--property=NTPSynchronized", "--value")
    return {"yes": True, "no": False}.get(output)


def firmware_throttling() -> int | None:
    """Ask a Raspberry Pi's firmware for its flags. Those in sysfs cover only the last seconds."""
    found = re.fullmatch("throttled=0x([0-9a-fA-F]+)", _output_of("vcgencmd", "get_throttled"))
    return int(found[1], 16) if found else None


def _output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=10).stdout.strip()
    except (OSError, subprocess.TimeoutExpired):
        return ""


def check_gpu_access(dev: Path = Path("/dev")) -> Iterator[Finding]:
    """On a Jetson, name the groups that this user lacks to open the GPU."""
    if not (dev / "nvmap").exists():
        return
    files = [dev / "nvmap", *sorted(dev.glob("dri/renderD*"))]
    if closed := [file for file in files if not os.access(file, os.R_OK)]:
        groups = [str(group) for group in sorted({file.stat().st_gid for file in closed})]
        remedy = (
            f"sudo usermod -aG {','.join(groups)} USER, or for a container: "
            f"docker run --group-add {' --group-add '.join(groups)}"
        )
        yield Finding("warn", "gpu", f"this user cannot open {', '.join(map(str, closed))}", remedy)


def check_clock(now: float, join_token: JoinToken | None, synchronised: bool | None) -> Finding:
    """Check that the server's certificate is valid now. Only TLS depends on the clock."""
    shown = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(now))
    if join_token and not join_token.plaintext:
        trust = ssl.create_default_context(cadata=join_token.authority)
        certificate = trust.get_ca_certs()[0]
        first = ssl.cert_time_to_seconds(str(certificate["notBefore"]))
        last = ssl.cert_time_to_seconds(str(certificate["notAfter"]))
        if not first <= now <= last:
            text = f"{shown}, when the server's certificate is not valid"
            return Finding("fail", "clock", text, _SET_CLOCK)
    if synchronised is False:
        text = f"{shown}, and no time server has set it"
        return Finding("warn", "clock", text, f"if that is months off: {_SET_CLOCK}")
    return Finding("ok", "clock", shown)


def check_readings(
    readings: Readings, limits: ResourceLimits, firmware_flags: int | None = None
) -> Iterator[Finding]:
    yield _check_heat(readings.temperature_c, limits.max_temperature_c)
    if firmware_flags is not None:
        yield _check_throttling(firmware_flags, "none since boot")
    elif readings.throttled is not None:
        unknown = "none now; earlier events need vcgencmd, and a user in the group `video`"
        yield _check_throttling(readings.throttled, unknown)
    if (percent := readings.battery_percent) is not None:
        if percent < limits.min_battery_percent and not readings.charging:
            text = f"{percent:.0f}%, so the device declines work"
            yield Finding("fail", "battery", text, "charge it, or lower --min-battery")
        else:
            yield Finding("ok", "battery", f"{percent:.0f}%")
    free_mb = readings.memory_available_bytes / 1e6
    text = f"{free_mb:,.0f} MB free"
    remedy = "stop other programs, or raise the limit of the container or service"
    if free_mb < limits.min_memory_mb:
        yield Finding("fail", "memory", f"{text}: under --min-memory, so it declines work", remedy)
    elif free_mb < limits.min_memory_mb + _TORCH_MEMORY_MB:
        yield Finding("warn", "memory", f"{text}: little room for torch and a model", remedy)
    else:
        yield Finding("ok", "memory", text)


def _check_heat(celsius: float | None, limit: float) -> Finding:
    if celsius is None:
        return Finding("ok", "temperature", "no sensor, so --max-temperature has no effect")
    if celsius > limit:
        text = f"{celsius:.0f} C, over --max-temperature ({limit:g}), so the device declines work"
        return Finding("fail", "temperature", text, _COOL)
    return Finding("ok", "temperature", f"{celsius:.0f} C")


def _check_throttling(bits: int, if_none: str) -> Finding:
    now, earlier = throttling(bits), throttling(bits >> 16)
    if not (causes := now or earlier):
        return Finding("ok", "throttling", if_none)
    weak_supply = "under-voltage" in causes
    remedy = "use a stronger power supply, or a shorter cable" if weak_supply else _COOL
    text = f"{', '.join(causes)} {'now' if now else 'earlier'}"
    return Finding("warn", "throttling", text, remedy)
