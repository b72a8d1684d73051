"""What a device can tell of its own state. A sensor that fails gives no reading, never an error."""

import math
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

# Thermal zones that follow the processor: on a Pi or an Orin, on older Jetsons, and on PCs.
# Others mislead: a Jetson Nano's PMIC-Die always reads 100 C.
_PROCESSOR_ZONES = ("cpu", "soc", "x86_pkg_temp")
# A cgroup's limit, its usage and its idle file cache: in v2, and in v1.
_MEMORY_NAMES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Readings:
    cpu_percent: float
    """This process's share of its usable cores since the previous reading, from 0 to 100."""
    memory_used_bytes: int
    """This process's resident memory."""
    memory_available_bytes: int
    temperature_c: float | None
    battery_percent: float | None
    charging: bool = False
    throttled: int | None = None
    """A Raspberry Pi's bits: see `throttling`."""


def throttling(bits: int) -> list[str]:
    """What holds a Raspberry Pi back just now. Bits 16 to 19 say the same since boot."""
    causes = ("under-voltage", "frequency capped", "throttled", "soft temperature limit")
    return [cause for bit, cause in enumerate(causes) if bits >> bit & 1]


class Telemetry:
    def __init__(self, root: Path = Path("/")) -> None:
        """`root` is where /sys and /proc are found."""
        self._root = root
        self._cores = usable_cores(root)
        self._process = psutil.Process()
        self._process.cpu_percent()  # the first call only starts the interval

    def read(self) -> Readings:
        battery_percent, charging = _battery(self._root)
        return Readings(
            cpu_percent=min(self._process.cpu_percent() / self._cores, 100.0),
            memory_used_bytes=self._process.memory_info().rss,
            memory_available_bytes=_available_memory(self._root),
            temperature_c=_temperature(self._root),
            battery_percent=battery_percent,
            charging=charging,
            throttled=_throttled(self._root),
        )


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or fewer if its cgroup's quota says so."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups(root, "cpu"):
        quota, _, period = _text(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _text(group / "cpu.cfs_quota_us"), _text(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def _text(path: Path) -> str:
    try:
        # Not read_text: it raises TypeError when a sleeping sensor answers EAGAIN.
        return (path.read_bytes() or b"").decode().strip()
    except OSError:
        return ""


def _number(path: Path) -> int | None:
    try:
        return int(_text(path))
    except ValueError:
        return None


def _cgroups(root: Path, controller: str) -> list[Path]:
    """This process's cgroups (v1 or v2) and those above them, since a limit on any one binds."""
    groups = []
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            groups += [root / "sys/fs/cgroup" / controllers / g for g in (own, *own.parents)]
    return groups


def _available_memory(root: Path) -> int:
    """psutil sees the host's memory; a container or a service may be allowed less."""
    available = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, cache in _MEMORY_NAMES:
            if (limit := _number(group / limit_file)) is not None:
                stat = dict(line.split() for line in _text(group / "memory.stat").splitlines())
                # Files read once are charged to the group, but the kernel drops them on demand.
                used = (_number(group / usage_file) or 0) - int(stat.get(cache, 0))
                available.append(max(limit - used, 0))
    return min(available)


def _temperature(root: Path) -> float | None:
    """The hottest of the processor's zones. psutil's own reader raises on a Jetson Orin."""
    readings = [
        _number(zone / "temp")
        for zone in (root / "sys/class/thermal").glob("thermal_zone*")
        if _text(zone / "type").lower().startswith(_PROCESSOR_ZONES)
    ]
    # A Jetson's powered-down zone reads -256 C.
    return max((r / 1000 for r in readings if r is not None and r > -100_000), default=None)


def _battery(root: Path) -> tuple[float | None, bool]:
    """Its charge, and whether that is rising."""
    for supply in sorted((root / "sys/class/power_supply").glob("*")):
        # Scope "Device" marks the battery of a mouse or a keyboard.
        powers_us = _text(supply / "type") == "Battery" and _text(supply / "scope") != "Device"
        if powers_us and (percent := _number(supply / "capacity")) is not None:
            return float(percent), _text(supply / "status") == "Charging"
    return None, False


def _throttled(root: Path) -> int | None:
    for path in (root / "sys/devices/platform").glob("soc*/*firmware/get_throttled"):
        with suppress(ValueError):
            return int(_text(path), 16) & 0xFFFFFFFF
    return None
