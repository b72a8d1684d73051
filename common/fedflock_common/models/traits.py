"""What the trial run of a user's model found out, kept with the model for those who run it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

_ATTRIBUTE = "_fedflock_traits"


@dataclass(frozen=True, eq=False)
class LateBuffer:
    """A buffer that gets its shape from the first batch, like a per-channel observer's minimum."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    initial: Tensor | None
    """Its value in a model that has seen no batch."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Traits:
    """How a model is called, and how its state is exchanged. The defaults suit a built-in model."""

    outputs: int = 0
    """The number of outputs for each sample. With 0, the model's result is used as it is."""
    input_type: torch.dtype = torch.float32
    filler: int = 0
    """A value that it accepts for every input: 1 if it refuses 0, which often means padding."""
    integer_inputs: tuple[int, ...] = ()
    """The positions on a sample's first axis that the model reads as integers."""
    has_auxiliary_outputs: bool = False
    """In training it returns more predictions than in evaluation."""
    needs_two_samples: bool = False
    is_lazy: bool = False
    """It creates some of its layers' tensors at the first batch."""
    late_buffers: Mapping[str, LateBuffer] = field(default_factory=dict)
    statistics: frozenset[str] = frozenset()
    """Buffers that start at infinity and take real values from data, as an observer's do."""
    local: frozenset[str] = frozenset()
    """Buffers that have no fixed shape, and so are not exchanged."""


def traits_of(model: nn.Module) -> Traits:
    traits: Traits = vars(model).get(_ATTRIBUTE) or Traits()
    return traits


def set_traits(model: nn.Module, traits: Traits) -> None:
    vars(model)[_ATTRIBUTE] = traits
