from dataclasses import dataclass

from fedflock_client.telemetry import Readings

_MODEL_COPIES = 3
"""How many extra copies of the model a round may hold in memory."""


@dataclass(frozen=True)
class ResourceLimits:
    """The temperature, battery and memory thresholds beyond which a device declines work."""

    max_temperature_c: float = 80.0
    """A Raspberry Pi starts to throttle at the default value."""
    min_battery_percent: float = 20.0
    min_memory_mb: float = 50.0

    def decline_reason(self, readings: Readings, model_bytes: int) -> str | None:
        temperature, battery = readings.temperature_c, readings.battery_percent
        if temperature is not None and temperature > self.max_temperature_c:
            return f"it is at {temperature:.0f} C, over its limit of {self.max_temperature_c:g}"
        if battery is not None and battery < self.min_battery_percent and not readings.charging:
            return f"its battery is at {battery:.0f}%, under {self.min_battery_percent:g}"
        needed_mb = self.min_memory_mb + _MODEL_COPIES * model_bytes / 1e6
        if (free_mb := readings.memory_available_bytes / 1e6) < needed_mb:
            return f"it has {free_mb:.0f} MB of memory free, and wants {needed_mb:.0f}"
        return None
