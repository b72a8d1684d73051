"""Weights to start from: a user's file, or a parent task's model."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from pydantic import ValidationError
from safetensors import safe_open

from fedflock_common.data.own_data import Layout
from fedflock_common.data.own_data.names import listing, name_key
from fedflock_common.errors import InputError
from fedflock_common.io.text import count
from fedflock_common.tensors.integrity import check_model_file
from fedflock_common.tensors.weights import Weights
from fedflock_server.jobs.reordering import Side, find_axes, rearranged

log = logging.getLogger("fedflock")


@dataclass(frozen=True)
class StartingWeights:
    """Tensors that a task starts from, and the name of the file or task that they came from."""

    tensors: Weights
    source: str
    layout: Layout | None = None
    """The classes and columns that they were trained on, if fedflock trained them."""

    def applied_to(
        self, task: str, network: torch.nn.Module, own: Weights, layout: Layout
    ) -> Weights:
        """Return `own`, the state of `network`, with every tensor replaced that has a match."""
        offered = dict(self.tensors)
        for side, old, new in self._changed_names(layout):
            if axes := find_axes(network, layout.shape, len(new), side):
                offered |= rearranged(offered, own, axes, old, new)
                log.info("%s: the %s of %s are matched by name", task, side, self.source)
            else:
                log.warning(
                    "%s: the %s of %s come in another order, and the model has no layer in which "
                    "they can be rearranged. To keep what it has learnt, list `%s` as %s",
                    *(task, side, self.source, side, listing(old)),
                )
        taken = matching(own, offered, self.source)
        fresh = ", ".join(sorted(own.keys() - taken.keys()))[:300]
        rest = f"; these start anew: {fresh}" if fresh else ""
        log.info("%s: %s start from %s%s", task, count(len(taken), "tensor"), self.source, rest)
        return own | taken

    def _changed_names(self, layout: Layout) -> Iterator[tuple[Side, Sequence[str], Sequence[str]]]:
        """The classes and columns, before and now, if they differ but have names in common."""
        if self.layout is None:
            return
        sides: tuple[Side, Side] = ("classes", "columns")
        names = ((self.layout.classes, layout.classes), (self.layout.inputs, layout.inputs))
        for side, (old, new) in zip(sides, names, strict=True):
            old_keys, new_keys = list(map(name_key, old)), list(map(name_key, new))
            if old_keys != new_keys and set(old_keys) & set(new_keys):
                yield side, old, new


def read_origin(file: str, folder: Path) -> tuple[Layout | None, str | None]:
    """The layout and the split that a file of weights was trained with, if it records them."""
    try:
        with safe_open(folder / Path(file).expanduser(), "numpy") as opened:
            metadata = opened.metadata() or {}
        return Layout.model_validate_json(metadata.get("layout", "")), metadata.get("split")
    except (OSError, safetensors.SafetensorError, ValidationError):
        return None, None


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
    if path.suffix.lower() == ".safetensors":
        check_model_file(path)
    state = loaded.get("state_dict", loaded) if isinstance(loaded, Mapping) else {}
    tensors = {
        name: (value.float() if value.dtype == torch.bfloat16 else value).detach().numpy()
        for name, value in state.items()
        if isinstance(value, torch.Tensor)
    }
    return StartingWeights(tensors, file, read_origin(file, folder)[0])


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
