"""Parses and formats rates (held as bits a second) and durations (held as seconds)."""

import re
from decimal import Decimal
from typing import Annotated

from pydantic import PlainSerializer, PlainValidator

MIN_RATE = 1e3
MAX_RATE = 1e10
MAX_DURATION_S = 365 * 86400.0

_QUANTITY = re.compile(r"\s*(\d+\.?\d*(?:e[+-]?\d{1,3})?|\.\d+)\s*([a-z/ ]*)", re.IGNORECASE)
_RATE_UNIT = re.compile(r"(|k|kilo|m|mega|g|giga)(|b|bits?|bytes?)(|ps|/s|/sec)", re.IGNORECASE)
_PREFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9}
_TIME_UNITS = {
    **dict.fromkeys(("ms", "msec", "millisecond", "milliseconds"), Decimal("0.001")),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), Decimal(1)),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), Decimal(60)),
    **dict.fromkeys(("h", "hr", "hour", "hours"), Decimal(3600)),
    **dict.fromkeys(("d", "day", "days"), Decimal(86400)),
}


def _split(value: object, kind: str, examples: str) -> tuple[Decimal, str]:
    match = _QUANTITY.fullmatch(" ".join(str(value).split()))
    if match is None:
        raise ValueError(f"{value!r} is not a {kind}; write one like {examples}")
    number, unit = Decimal(match[1]), match[2].replace(" ", "")
    if number and not unit:
        raise ValueError(f"the {kind} {value!r} needs a unit, as in {examples}")
    return number, unit


def parse_rate(value: object) -> float:
    """Return bits a second. `mbps` means megabits here, although tc reads it as megabytes."""
    examples = "250kbit or 2.5Mbit"
    number, unit = _split(value, "rate", examples)
    match = _RATE_UNIT.fullmatch(unit)
    if match is None:
        raise ValueError(f"the rate {value!r} has an unknown unit; write one like {examples}")
    if match[2] == "B" or match[2].lower().startswith("byte"):
        raise ValueError(
            f"the rate {value!r} seems to count bytes; give it in bits (8 to a byte), "
            f"as in {examples}"
        )
    rate = float(number * _PREFIXES[match[1][:1].lower()])
    if rate == 0:
        raise ValueError("a rate cannot be 0; to stop all traffic for a time, use `outages`")
    if not MIN_RATE <= rate <= MAX_RATE:
        raise ValueError(f"the rate {value!r} is not between 1kbit and 10Gbit")
    return rate


def parse_duration(value: object) -> float:
    examples = "40ms, 20s or 5min"
    number, unit = _split(value, "duration", examples)
    if unit and unit.lower() not in _TIME_UNITS:
        raise ValueError(f"the duration {value!r} has an unknown unit; write one like {examples}")
    seconds = float(number * _TIME_UNITS[unit.lower() or "s"])
    if seconds > MAX_DURATION_S:
        raise ValueError(f"the duration {value!r} is longer than a year")
    return seconds


def _format(value: float, power: int, unit: str) -> str:
    # Decimal arithmetic, so that parsing the text gives back the very same float.
    return f"{Decimal(repr(value)).scaleb(-power).normalize():f}{unit}"


def format_rate(rate: float) -> str:
    if rate >= 1e9:
        return _format(rate, 9, "Gbit")
    return _format(rate, 6, "Mbit") if rate >= 1e6 else _format(rate, 3, "kbit")


def format_duration(seconds: float) -> str:
    return _format(seconds, -3, "ms") if 0 < seconds < 1 else _format(seconds, 0, "s")


Rate = Annotated[float, PlainValidator(parse_rate), PlainSerializer(format_rate)]
Duration = Annotated[float, PlainValidator(parse_duration), PlainSerializer(format_duration)]
