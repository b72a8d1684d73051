from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The outcome of one `fedflock doctor` check: its severity, a description and a remedy."""

    level: Literal["ok", "warn", "fail"]
    """The level `fail` means that the client cannot work with the given options."""
    subject: str
    text: str
    remedy: str = ""
