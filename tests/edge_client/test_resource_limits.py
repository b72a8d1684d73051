from dataclasses import replace

import pytest

from fedflock_client.resource_limits import ResourceLimits
from fedflock_client.telemetry import Readings, Telemetry, throttling

HEALTHY = Readings(5, 10**8, 200 * 10**6, 60.0, 90.0)


@pytest.mark.parametrize(
    ("changes", "model_mb", "objection"),
    [
        ({}, 50, None),
        ({"temperature_c": None, "battery_percent": None}, 1, None),
        ({"temperature_c": 83.0}, 1, "it is at 83 C, over its limit of 80"),
        ({"battery_percent": 12.0}, 1, "its battery is at 12%, under 20"),
        ({"battery_percent": 12.0, "charging": True}, 1, None),
        ({}, 51, "it has 200 MB of memory free, and wants 203"),
    ],
)
def test_a_device_declines_work_beyond_its_limits(changes, model_mb, objection):
    assert (
        ResourceLimits().decline_reason(replace(HEALTHY, **changes), model_mb * 10**6) == objection
    )


def test_a_pis_throttling_and_a_charging_battery_are_read(tmp_path):
    files = {
        "devices/platform/soc/soc:firmware/get_throttled": "70005\n",
        "class/power_supply/BAT0/type": "Battery\n",
        "class/power_supply/BAT0/capacity": "15\n",
        "class/power_supply/BAT0/status": "Charging\n",
    }
    for name, text in files.items():
        (path := tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    readings = Telemetry(tmp_path).read()
    assert (readings.throttled, readings.battery_percent, readings.charging) == (0x70005, 15, True)
    assert throttling(readings.throttled) == ["under-voltage", "throttled"]
