"""One line of `fedflock doctor`."""

from dataclasses import dataclass
from typing import Literal

Level = Literal["ok", "warn", "fail"]


@dataclass(frozen=True)
class Finding:
    level: Level
    """With a `fail`, the client cannot do what it was asked to."""
    subject: str
    text: str
    cure: str = ""
    """What to do, if the text does not say."""
