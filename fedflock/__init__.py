"""Federated learning on real edge devices. What this module exports is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from fedflock.common.errors import FedflockError, InputError

if TYPE_CHECKING:
    from fedflock.server.selection.base import (
        Candidate,
        Choice,
        Memory,
        Participation,
        Probe,
        Round,
        Selector,
    )

__all__ = [
    "Candidate",
    "Choice",
    "FedflockError",
    "InputError",
    "Memory",
    "Participation",
    "Probe",
    "Round",
    "Selector",
]


def __getattr__(name: str) -> object:
    """On first use, so that `fedflock --help` and the shaper stay light."""
    if name not in __all__:
        raise AttributeError(f"module 'fedflock' has no attribute {name!r}")
    return getattr(import_module("fedflock.server.selection.base"), name)
