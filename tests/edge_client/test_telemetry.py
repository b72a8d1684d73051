import os
import time

import psutil
import pytest

from fedflock_client.telemetry import Telemetry, usable_cores

THERMAL = "sys/class/thermal"
CGROUP = "sys/fs/cgroup"


@pytest.fixture
def board(tmp_path):
    """Lays out the files of a board's /sys and /proc."""

    def lay_out(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        return tmp_path

    return lay_out


def zones(*sensors):
    files = {}
    for number, (kind, reading) in enumerate(sensors):
        files[f"{THERMAL}/thermal_zone{number}/type"] = f"{kind}\n"
        if reading is not None:
            files[f"{THERMAL}/thermal_zone{number}/temp"] = reading
    return files


def test_this_machine_is_read():
    telemetry = Telemetry()
    until = time.process_time() + 0.05
    while time.process_time() < until:
        pass
    readings = telemetry.read()
    assert 0 < readings.cpu_percent <= 100
    assert readings.memory_used_bytes == pytest.approx(psutil.Process().memory_info().rss, rel=0.2)
    assert 0 < readings.memory_available_bytes <= psutil.virtual_memory().total


def test_a_board_without_sensors_gives_no_readings(tmp_path):
    readings = Telemetry(tmp_path).read()
    assert (readings.temperature_c, readings.battery_percent) == (None, None)
    assert readings.memory_available_bytes > 0


@pytest.mark.parametrize(
    ("sensors", "expected"),
    [
        ([("cpu-thermal", "48312\n")], 48.312),
        ([("CPU-therm", "41000\n"), ("PMIC-Die", "100000\n")], 41),
        ([("cpu-thermal", "41000\n"), ("soc0-thermal", "43500\n")], 43.5),
        ([("cpu-thermal", "-5000\n")], -5),
        ([("cpu-thermal", "-256000\n")], None),
        ([("cpu-thermal", "")], None),
        ([("cpu-thermal", None)], None),
        ([("cpu-thermal", "N/A\n"), ("x86_pkg_temp", "60000\n")], 60),
    ],
)
def test_the_temperature_is_the_processors_hottest(board, sensors, expected):
    assert Telemetry(board(zones(*sensors))).read().temperature_c == expected


def test_a_sensor_that_answers_eagain_is_passed_over(board, monkeypatch):
    root = board(zones(("cpu-thermal", "40000\n"), ("soc1-thermal", None)))
    sleeping = root / THERMAL / "thermal_zone1/temp"
    os.mkfifo(sleeping)
    writer = os.open(sleeping, os.O_RDWR)

    def opener(path, flags):
        return os.open(path, flags | os.O_NONBLOCK)

    def open_without_blocking(path, mode="r", **options):
        return open(path, mode, opener=opener, **options)

    # An empty pipe that is read without blocking answers EAGAIN, as a sleeping Orin zone does.
    monkeypatch.setattr(type(sleeping), "open", open_without_blocking)
    try:
        assert sleeping.read_bytes() is None
        assert Telemetry(root).read().temperature_c == 40
    finally:
        os.close(writer)


def test_the_battery_is_the_boards_own(board):
    supplies = {
        "AC/type": "Mains\n",
        "a-mouse/type": "Battery\n",
        "a-mouse/scope": "Device\n",
        "a-mouse/capacity": "5\n",
        "ups/type": "Battery\n",
        "ups/capacity": "73\n",
    }
    root = board({f"sys/class/power_supply/{name}": text for name, text in supplies.items()})
    assert Telemetry(root).read().battery_percent == 73


V1 = "5:cpu,cpuacct:/docker/abc\n4:memory:/docker/abc\n1:name=systemd:/docker/abc\n0::/\n"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        ("0::/\n", {}, 8),
        ("0::/\n", {"cpu.max": "max 100000\n"}, 8),
        ("0::/\n", {"cpu.max": "150000 100000\n"}, 2),
        ("0::/\n", {"cpu.max": "10000 100000\n"}, 1),
        ("0::/\n", {"cpu.max": "6400000 100000\n"}, 8),
        ("0::/a/b\n", {"a/cpu.max": "300000 100000\n", "a/b/cpu.max": "500000 100000\n"}, 3),
        # A container sees its own v1 group at the top of the tree, whatever /proc calls it.
        *(
            (
                V1,
                {
                    "cpu,cpuacct/cpu.cfs_quota_us": quota,
                    "cpu,cpuacct/cpu.cfs_period_us": "100000\n",
                },
                cores,
            )
            for quota, cores in (("250000\n", 3), ("-1\n", 8))
        ),
    ],
)
def test_a_cgroups_quota_limits_the_cores(board, monkeypatch, groups, files, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)), raising=False)
    root = board({"proc/self/cgroup": groups} | {f"{CGROUP}/{n}": t for n, t in files.items()})
    assert usable_cores(root) == expected


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (
            "0::/a/b\n",
            {
                "a/b/memory.max": "max\n",
                "a/memory.max": "1000\n",
                "a/memory.current": "700\n",
                "a/memory.stat": "anon 400\ninactive_file 200\n",
            },
            500,
        ),
        ("0::/\n", {"memory.max": "1000\n", "memory.current": "1100\n"}, 0),
        (
            V1,
            {
                "memory/memory.limit_in_bytes": "9223372036854771712\n",
                "memory/docker/abc/memory.limit_in_bytes": "1000\n",
                "memory/docker/abc/memory.usage_in_bytes": "700\n",
                "memory/docker/abc/memory.stat": "inactive_file 1\ntotal_inactive_file 100\n",
            },
            400,
        ),
    ],
)
def test_a_cgroups_limit_bounds_the_available_memory(board, groups, files, expected):
    root = board({"proc/self/cgroup": groups} | {f"{CGROUP}/{n}": t for n, t in files.items()})
    assert Telemetry(root).read().memory_available_bytes == expected
