"""Weights to start from: a user's file, or a parent task's model."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from fedflock_common.data.own_data import Layout
from fedflock_common.errors import InputError
from fedflock_common.io.text import count
from fedflock_common.tensors.weights import Weights

log = logging.getLogger("fedflock")


@dataclass(frozen=True)
class StartingWeights:
    """Tensors that a task starts from, and the name of the file or task that they came from."""

    tensors: Weights
    source: str

    def applied_to(
        self, task: str, network: torch.nn.Module, own: Weights, layout: Layout
    ) -> Weights:
        """Return `own`, the state of `network`, with every tensor replaced that has a match."""
        taken = matching(own, self.tensors, self.source)
        fresh = ", ".join(sorted(own.keys() - taken.keys()))[:300]
        rest = f"; these start anew: {fresh}" if fresh else ""
        log.info("%s: %s start from %s%s", task, count(len(taken), "tensor"), self.source, rest)
        return own | taken


def read_weights(file: str, folder: Path) -> StartingWeights:
    """A safetensors file, or a state dict from `torch.save`. Neither can run code."""
    path = folder / Path(file).expanduser()
    if not path.is_file():
        raise InputError(f"weights: there is no file {path}")
    loaded: Any
    try:
        if path.suffix.lower() == ".safetensors":
            loaded = safetensors.torch.load_file(path)
        else:
            loaded = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # torch raises half a dozen kinds
        raise InputError(
            f"weights: {path} is neither safetensors nor a plain state dict; "
            "write it with torch.save(model.state_dict(), FILE)"
        ) from error
    state = loaded.get("state_dict", loaded) if isinstance(loaded, Mapping) else {}
    tensors = {
        name: (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    return StartingWeights(tensors, file)


def matching(own: Weights, offered: Weights, source: str) -> Weights:
    """Those of `offered` that have the name and shape of one of `own`."""
    taken = {
        name: np.asarray(offered[name], tensor.dtype)
        for name, tensor in own.items()
        if name in offered and offered[name].shape == tensor.shape
    }
    if not taken:
        raise InputError(
            f"no tensor of {source} has the name and shape of one in the model, such as "
            f"{min(own)!r} {own[min(own)].shape}"
        )
    for name, tensor in taken.items():
        if np.isfinite(own[name]).all() and not np.isfinite(tensor).all():
            raise InputError(f"tensor {name!r} of {source} holds NaN or infinity")
    return taken
