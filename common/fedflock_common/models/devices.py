"""Chooses between the CPU and a CUDA GPU, and falls back to the CPU if the GPU does not work."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

from fedflock_common.config.compute import device_choice

log = logging.getLogger("fedflock")

T = TypeVar("T")

CPU = torch.device("cpu")


def compute_device() -> torch.device:
    """The device that is tried first."""
    wants_gpu = device_choice() != "cpu"
    return torch.device("cuda") if wants_gpu and torch.cuda.is_available() else CPU


def with_fallback(prepare: Callable[[torch.device], T]) -> T:
    """Call `prepare` with the chosen device. If it fails on a GPU, use the CPU and say so."""
    if (device := compute_device()) == CPU:
        if device_choice() == "cuda":
            why = "finds no GPU" if torch.version.cuda else "was built without CUDA"
            _warn_once(f"--device is cuda, but torch {torch.__version__} {why}; using the CPU")
        return prepare(CPU)
    try:
        return prepare(device)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0][:300] or type(error).__name__
    torch.cuda.empty_cache()
    result = prepare(CPU)  # if it fails here too, the GPU is not the cause
    _warn_once(f"the model does not run on the GPU ({cause}); using the CPU")
    return result


@cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Seed the global generators, which dropout draws from, and restore them afterwards."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        if gpus:
            torch.cuda.manual_seed(seed)
        yield
