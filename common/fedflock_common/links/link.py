"""The settings of an emulated link, as written in `fleet.links`."""

import math
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated

from pydantic import BeforeValidator, Discriminator, Field, Tag, field_validator, model_validator

from fedflock_common.config.settings import Settings, unknown
from fedflock_common.links.capacity import Capacity, ConstantRate
from fedflock_common.links.channel import DIRECTIONS, Channel, Direction, RateOverride
from fedflock_common.links.draws import normal
from fedflock_common.links.shannon import Shannon
from fedflock_common.links.trace import Trace
from fedflock_common.links.units import MAX_RATE, MIN_RATE, Duration, Rate

# Round figures of our own choosing, typical of each kind of link. Delays are one way.
PRESETS: dict[str, dict[str, str]] = {
    "wifi": {"uplink": "30Mbit", "downlink": "60Mbit", "delay": "3ms", "jitter": "1ms"},
    "lte": {"uplink": "8Mbit", "downlink": "25Mbit", "delay": "30ms", "jitter": "5ms"},
    "3g": {"uplink": "1Mbit", "downlink": "3Mbit", "delay": "75ms", "jitter": "15ms"},
    "satellite": {"uplink": "2Mbit", "downlink": "15Mbit", "delay": "300ms", "jitter": "10ms"},
    "narrowband": {"uplink": "250kbit", "downlink": "250kbit", "delay": "50ms", "jitter": "10ms"},
    "shannon": {"uplink": "shannon", "downlink": "shannon"},
}
MAX_DELAY_S = 10.0


def _expand_shannon(value: object) -> object:
    return {} if isinstance(value, str) and value.strip().lower() == "shannon" else value


def _source_kind(value: object) -> str:
    if isinstance(value, dict):
        # Match keys approximately, so that a misspelt key gets suggestions from the right class.
        keys = (str(key).lower() for key in value)
        is_trace = any(get_close_matches(key, Trace.model_fields) for key in keys)
        return "trace" if is_trace else "shannon"
    if isinstance(value, Trace):
        return "trace"
    return "shannon" if isinstance(value, Shannon) else "rate"


RateSource = Annotated[
    Annotated[Rate, Tag("rate")]
    | Annotated[Trace, Tag("trace")]
    | Annotated[Shannon, Tag("shannon")],
    Discriminator(_source_kind),
    BeforeValidator(_expand_shannon),
]


def _expand_rate(data: object) -> object:
    """Expand the shorthand key `rate` into `uplink` and `downlink`."""
    if not isinstance(data, dict) or "rate" not in data:
        return data
    rest = {key: value for key, value in data.items() if key != "rate"}
    return {"uplink": data["rate"], "downlink": data["rate"], **rest}


class Change(Settings):
    """A scheduled change of a link's rates, starting at a given time."""

    at: Duration
    duration: Duration | None = None
    """How long the change lasts before the earlier rates return. By default it is permanent."""
    uplink: Rate | None = None
    downlink: Rate | None = None

    _expand = model_validator(mode="before")(_expand_rate)

    @model_validator(mode="after")
    def _check(self) -> "Change":
        if self.uplink is None and self.downlink is None:
            raise ValueError("a change needs `rate`, `uplink` or `downlink`")
        return self


class Outage(Settings):
    """An interval in which a link carries no traffic in either direction."""

    at: Duration | None = None
    """When the outage starts or, with `every`, when the first period starts."""
    every: Duration | None = None
    """One outage in each period of this length, at a random moment that differs by device."""
    duration: Duration

    @model_validator(mode="after")
    def _check(self) -> "Outage":
        if self.at is None and self.every is None:
            raise ValueError("an outage needs `at` (a set time) or `every` (random times)")
        if self.every is not None and self.every < 0.1:
            raise ValueError("`every` must be at least 100ms")
        if self.every is not None and self.duration >= self.every:
            raise ValueError("`duration` must be shorter than `every`, or the link is never up")
        return self


class Link(Settings):
    """An emulated network link: a preset's name, a rate for both directions, or the keys below."""

    preset: str | None = None
    """A named link that supplies the defaults for the other keys."""
    uplink: RateSource = 1e9
    """The rate from the device to the server: a fixed rate, `{trace: FILE}` or `shannon`."""
    downlink: RateSource = 1e9
    """The rate from the server to the device, in the same forms as `uplink`."""
    delay: Duration = 0.0
    """The one-way delay. A round trip takes twice as long."""
    jitter: Duration = 0.0
    """The delay varies by up to this much in either direction."""
    spread: float = Field(0.0, ge=0, le=3)
    """The sigma of a log-normal factor on the fixed rates, drawn once for each device."""
    changes: tuple[Change, ...] = Field((), max_length=100)
    outages: tuple[Outage, ...] = Field((), max_length=100)

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, data: object) -> object:
        if isinstance(data, str | int | float):
            text = str(data).strip()
            # "3g" is a preset, and "4g" more likely means an unknown preset than 4 Gbit/s.
            is_rate = text[:1].isdigit() and not text.lower().endswith("g")
            data = {"rate" if is_rate else "preset": text}
        data = _expand_rate(data)
        if not isinstance(data, dict) or data.get("preset") is None:
            return data
        name = str(data["preset"]).lower().replace("-", "").replace(" ", "")
        if name not in PRESETS:
            raise ValueError(unknown("link preset", data["preset"], PRESETS))
        defaults = dict(PRESETS[name])
        if "delay" in data:
            defaults.pop("jitter", None)  # It was sized for the preset's own delay.
        return {**defaults, **data, "preset": name}

    @field_validator("changes", "outages", mode="before")
    @classmethod
    def _wrap_in_list(cls, value: object) -> object:
        return [value] if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _check(self) -> "Link":
        if self.delay > MAX_DELAY_S:
            raise ValueError(f"delay must be at most {MAX_DELAY_S:g}s")
        if self.jitter > self.delay:
            raise ValueError("jitter must not exceed delay, or bytes would arrive before they left")
        if self.spread and not any(isinstance(s, float) for s in self._sources().values()):
            raise ValueError("spread applies to fixed rates, and this link has none")
        if sum(outage.duration / outage.every for outage in self.outages if outage.every) > 0.99:
            raise ValueError("the random outages add up to over 99% of the time")
        return self

    def channel(self, seed: int, device: str) -> Channel:
        """Build this link's channel for `device`. Equal arguments always give an equal channel."""
        return Channel(
            seed=seed,
            device=device,
            capacities={each: self._capacity(each, seed, device) for each in DIRECTIONS},
            overrides={each: self._overrides(each) for each in DIRECTIONS},
            delay_s=self.delay,
            jitter_s=self.jitter,
        )

    def files(self) -> list[Path]:
        """Return the absolute paths of the trace files that this link reads."""
        sources = self._sources().values()
        return list(dict.fromkeys(source.trace for source in sources if isinstance(source, Trace)))

    def with_files(self, move: Callable[[Path], Path]) -> "Link":
        """Return a copy with each trace path replaced by `move(path)`, which need not exist."""
        moved = {
            f"{direction}link": source.model_copy(update={"trace": move(source.trace)})
            for direction, source in self._sources().items()
            if isinstance(source, Trace)
        }
        return self.model_copy(update=moved)

    def _sources(self) -> dict[Direction, float | Trace | Shannon]:
        return {"up": self.uplink, "down": self.downlink}

    def _capacity(self, direction: Direction, seed: int, device: str) -> Capacity:
        source = self._sources()[direction]
        if isinstance(source, Trace | Shannon):
            return source.capacity(seed, device)
        rate = source * math.exp(self.spread * normal(seed, device, "spread"))
        return ConstantRate(min(max(rate, MIN_RATE), MAX_RATE))

    def _overrides(self, direction: Direction) -> list[RateOverride]:
        changes = [
            RateOverride(change.at, math.inf if change.duration is None else change.duration, rate)
            for change in sorted(self.changes, key=lambda change: change.at)
            if (rate := change.uplink if direction == "up" else change.downlink) is not None
        ]
        outages = [RateOverride(o.at or 0.0, o.duration, 0.0, o.every) for o in self.outages]
        return changes + outages
