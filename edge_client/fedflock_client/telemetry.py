"""Reads a device's sensors. A sensor that fails gives no reading instead of an error."""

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
_CGROUP_MEMORY_FILES = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
)


@dataclass(frozen=True)
class Readings:
    """One sample of a device's CPU use, memory, temperature, battery and throttling state."""

    cpu_percent: float
    """This process's share of its usable cores since the previous reading, from 0 to 100."""
    memory_used_bytes: int
    """This process's resident memory."""
    memory_available_bytes: int
    temperature_c: float | None
    battery_percent: float | None
    charging: bool = False
    throttled: int | None = None
    """A Raspberry Pi's throttling flags, which `throttling` decodes."""


def throttling(bits: int) -> list[str]:
    """Decode a Raspberry Pi's current throttling causes. Bits 16 to 19 hold those since boot."""
    causes = ("under-voltage", "frequency capped", "throttled", "soft temperature limit")
    return [cause for bit, cause in enumerate(causes) if bits >> bit & 1]


class Telemetry:
    """Reads a device's CPU, memory, temperature and battery from /sys and /proc under `root`."""

    def __init__(self, root: Path = Path("/")) -> None:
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
    """Return the number of cores that this process may use, limited by its cgroup's quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    limits = [cores or 1]
    for group in _cgroups(root, "cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit() and period.isdigit():
            limits.append(math.ceil(int(quota) / int(period)))
    return min(limits)


def _read(path: Path) -> str:
    try:
        # Not read_text: it raises TypeError when a sleeping sensor answers EAGAIN.
        return (path.read_bytes() or b"").decode().strip()
    except OSError:
        return ""


def _read_int(path: Path) -> int | None:
    try:
        return int(_read(path))
    except ValueError:
        return None


def _cgroups(root: Path, controller: str) -> list[Path]:
    """Return this process's cgroups (v1 or v2) and their ancestors, whose limits also apply."""
    groups = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            groups += [root / "sys/fs/cgroup" / controllers / g for g in (own, *own.parents)]
    return groups


def _available_memory(root: Path) -> int:
    """Return the host's available memory, or less if a cgroup limits this process."""
    available = [psutil.virtual_memory().available]
    for group in _cgroups(root, "memory"):
        for limit_file, usage_file, cache in _CGROUP_MEMORY_FILES:
            if (limit := _read_int(group / limit_file)) is not None:
                stat = dict(line.split() for line in _read(group / "memory.stat").splitlines())
                # Files read once are charged to the group, but the kernel drops them on demand.
                used = (_read_int(group / usage_file) or 0) - int(stat.get(cache, 0))
                available.append(max(limit - used, 0))
    return min(available)


def _temperature(root: Path) -> float | None:
    """Return the hottest processor zone's temperature. psutil's reader fails on a Jetson Orin."""
    readings = [
        _read_int(zone / "temp")
        for zone in (root / "sys/class/thermal").glob("thermal_zone*")
        if _read(zone / "type").lower().startswith(_PROCESSOR_ZONES)
    ]
    # A Jetson's powered-down zone reads -256 C.
    return max((r / 1000 for r in readings if r is not None and r > -100_000), default=None)


def _battery(root: Path) -> tuple[float | None, bool]:
    """Return the battery's charge in percent and whether it is charging."""
    for supply in sorted((root / "sys/class/power_supply").glob("*")):
        # Scope "Device" marks the battery of a mouse or a keyboard.
        is_main = _read(supply / "type") == "Battery" and _read(supply / "scope") != "Device"
        if is_main and (percent := _read_int(supply / "capacity")) is not None:
            return float(percent), _read(supply / "status") == "Charging"
    return None, False


def _throttled(root: Path) -> int | None:
    for path in (root / "sys/devices/platform").glob("soc*/*firmware/get_throttled"):
        with suppress(ValueError):
            return int(_read(path), 16) & 0xFFFFFFFF
    return None
