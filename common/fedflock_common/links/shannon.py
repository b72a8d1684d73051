"""The FedMIX paper's radio: Shannon capacity under fading (Eqs. 29-34, Table I)."""

import math
from typing import Literal

from pydantic import Field, model_validator

from fedflock_common.config.settings import Settings
from fedflock_common.links.capacity import SlottedRate
from fedflock_common.links.draws import normal, uniform
from fedflock_common.links.units import MAX_RATE, MIN_RATE, Duration


class Shannon(Settings):
    """A fading radio link with rate W log2(1 + p h / noise). The defaults are FedMIX's."""

    model: Literal["shannon"] = "shannon"
    bandwidth_mhz: float = Field(5.0, gt=0)
    """W, the bandwidth that each device has to itself."""
    power_w: float = Field(0.05, gt=0)
    """p, the transmit power."""
    noise_dbm: float = Field(-107.0, ge=-200, le=30)
    """The noise power over the whole band."""
    mean_gain: float = Field(2.5e-7, gt=0, le=1)
    """The mean of the large-scale gain, which is exponential and drawn once for each device."""
    fading: float = Field(0.15, ge=0, le=5)
    """The sigma of the log-normal factor that turns the large-scale gain into h."""
    coherence: Duration = 1.0
    """The coherence time: how long the fading factor stays constant."""

    @model_validator(mode="after")
    def _check(self) -> "Shannon":
        if self.coherence < 0.01:
            raise ValueError("coherence must be at least 10ms")
        if not MIN_RATE <= (rate := self.rate(self.mean_gain)) <= MAX_RATE:
            raise ValueError(f"this radio's rate is {rate:.3g} bit/s, not between 1kbit and 10Gbit")
        return self

    def rate(self, gain: float) -> float:
        noise_w = 10 ** (self.noise_dbm / 10) / 1000
        return self.bandwidth_mhz * 1e6 * math.log2(1 + self.power_w * gain / noise_w)

    def capacity(self, seed: int, device: str) -> SlottedRate:
        """Build the device's capacity. Both directions share a radio path, and so the draws."""
        gain = -self.mean_gain * math.log(uniform(seed, device, "gain"))

        def rate_in_slot(slot: int) -> float:
            fade = math.exp(self.fading * normal(seed, device, "fade", slot))
            return max(self.rate(gain * fade), MIN_RATE)

        return SlottedRate(self.coherence, rate_in_slot)
