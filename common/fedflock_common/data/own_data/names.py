"""Compares and sorts the names of columns, classes and categories, however they are spelt."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Annotated

from pydantic import AfterValidator, Field

from fedflock_common.data.own_data.limits import MAX_NAME

_CONTROLS = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1b\x7f-\x9f\u200b\ufeff]")
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)(e[+-]?\d{1,2})?")
# A space between digits is kept: pixel_1_11 is not pixel_11_1.
_GAP = re.compile(r"(?<!\d) | (?!\d)")


def tidy(text: str) -> str:
    """Return the text in Unicode NFC form, with single spaces and no control characters."""
    return " ".join(unicodedata.normalize("NFC", _CONTROLS.sub("", text)).split())


def format_number(number: float) -> str:
    return repr(float(number) + 0.0).removesuffix(".0")


def shape_text(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape))


def name_key(name: str) -> str:
    """Equal for names that differ in case, spaces, underscores or Unicode form, or as 1 and 1.0."""
    folded = unicodedata.normalize("NFKC", tidy(name)).casefold()
    if _NUMBER.fullmatch(folded):
        return format_number(float(folded))
    return _GAP.sub("", " ".join(folded.replace("_", " ").split())) or folded


def name_order(name: str) -> tuple[float, list[tuple[int, str]], str]:
    """A sort key: numbers by value, then words, with x2 before x10."""
    key = name_key(name)
    value = float(key) if _NUMBER.fullmatch(key) else float("inf")
    runs = re.findall(r"(\d+)|(\D+)", key)
    return value, [(len(digits), digits or letters) for digits, letters in runs], key


def merge(spellings: Mapping[str, int]) -> Counter[str]:
    """Add up the counts of each name under its most common spelling, and sort the names."""
    chosen: dict[str, str] = {}
    merged: Counter[str] = Counter()
    for spelling in sorted(spellings, key=lambda name: (-spellings[name], name)):
        merged[chosen.setdefault(name_key(spelling), spelling)] += spellings[spelling]
    return Counter({name: merged[name] for name in sorted(merged, key=name_order)})


def positions(names: Iterable[str]) -> dict[str, int]:
    return {name_key(name): position for position, name in enumerate(names)}


def listing(names: Iterable[str], most: int = 8) -> str:
    """Quote the first few names, for use in a message."""
    quoted = [repr(name[:60]) for name in names]
    more = f" and {len(quoted) - most} more" if len(quoted) > most else ""
    return ", ".join(quoted[:most]) + more


def check_distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    last = positions(names)
    for position, name in enumerate(names):
        if (twin := last[name_key(name)]) != position:
            raise ValueError(f"{name!r} and {names[twin]!r} are the same name")
    return names


def _check_name(name: str) -> str:
    if not (name := tidy(name)):
        raise ValueError("a name cannot be empty")
    return name


Name = Annotated[str, Field(max_length=MAX_NAME), AfterValidator(_check_name)]
Names = Annotated[tuple[Name, ...], AfterValidator(check_distinct)]
