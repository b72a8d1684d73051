"""The `selector` key: a name, or a mapping of `name` and that selector's options."""

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainSerializer, PlainValidator, ValidationInfo

from fedflock_common.config.settings import unknown
from fedflock_common.config.user_code import load_object
from fedflock_server.selection import SELECTORS
from fedflock_server.selection.base import Selector


@dataclass(frozen=True)
class NamedSelector:
    name: str
    selector: Selector
    """With an empty memory. A task works on a copy."""


def _read(value: Any, info: ValidationInfo) -> NamedSelector:
    if isinstance(value, NamedSelector):
        return value
    options = dict(value) if isinstance(value, dict) else {"name": value}
    name = options.pop("name", None)
    if not isinstance(name, str):
        raise ValueError("give a selector's name, or a mapping with `name` and its options")
    if "memory" in options:
        raise ValueError("`memory` is the selector's own, and no option")
    if ":" in name:
        kind = load_object(name, (info.context or {}).get("folder", Path()))
        if not (isinstance(kind, type) and issubclass(kind, Selector)) or inspect.isabstract(kind):
            raise ValueError(f"{name} must be a subclass of fedflock.Selector that has `choose`")
        return NamedSelector(name, kind.model_validate(options))
    name = name.strip().lower()
    if name not in SELECTORS:
        raise ValueError(unknown("selector", name, SELECTORS))
    return NamedSelector(name, SELECTORS[name].model_validate(options))


def _write(value: NamedSelector) -> dict[str, Any]:
    return {"name": value.name, **value.selector.model_dump(mode="json", exclude={"memory"})}


SelectorKey = Annotated[
    NamedSelector,
    PlainValidator(_read, json_schema_input_type=str | dict[str, Any]),
    PlainSerializer(_write),
]
