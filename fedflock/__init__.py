"""Federated learning on real edge devices. What this module exports is the public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from fedflock_common.errors import FedflockError, InputError

if TYPE_CHECKING:
    from fedflock.api import Result, join, run, simulate
    from fedflock.trained.model import TrainedModel, load_model
    from fedflock_server.selection.base import (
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
    "Result",
    "Round",
    "Selector",
    "TrainedModel",
    "join",
    "load_model",
    "run",
    "simulate",
]

_HOMES = {
    "fedflock.trained.model": ("TrainedModel", "load_model"),
    "fedflock.api": ("Result", "join", "run", "simulate"),
    "fedflock_server.selection.base": (
        "Candidate",
        "Choice",
        "Memory",
        "Participation",
        "Probe",
        "Round",
        "Selector",
    ),
}


def __getattr__(name: str) -> object:
    """On first use, so that `fedflock --help` and the shaper stay light."""
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(home), name)
    raise AttributeError(f"module 'fedflock' has no attribute {name!r}")
