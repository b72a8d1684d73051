"""A selector's memory as JSON data, which is how commits and commands carry it."""

from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json, to_json

from fedflock_server.selection.base import Selector


def dump_memory(selector: Selector) -> dict[str, Any]:
    # An infinity is saved as text: as a number it would come back as null.
    text = to_json(selector.memory.model_dump(mode="json"), inf_nan_mode="strings")
    return dict(from_json(text))


def with_memory(selector: Selector, memory: Mapping[str, Any] | None) -> Selector:
    """A copy of `selector` that has this memory, or its initial memory if given None."""
    if memory is None:
        return selector.model_copy(deep=True)
    return selector.model_copy(update={"memory": type(selector.memory).model_validate(memory)})
