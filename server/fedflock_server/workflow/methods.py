"""The keys that name a method: `selector`, `work_plan`, `aggregation` and `server_optimizer`.

Each takes a name, or a mapping of `name` and that method's options.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar

from pydantic import PlainSerializer, PlainValidator, SerializationInfo, ValidationInfo

from fedflock_common.config.settings import Settings, unknown
from fedflock_common.config.user_code import load_object
from fedflock_server.aggregation import AGGREGATION_RULES, SERVER_OPTIMIZERS
from fedflock_server.aggregation.base import AggregationRule, ServerOptimizer
from fedflock_server.selection import SELECTORS
from fedflock_server.selection.base import Selector
from fedflock_server.selection.work_plans import WORK_PLANS, WorkPlan

M = TypeVar("M", bound=Settings)

METHODS: Mapping[str, Mapping[str, type[Settings]]] = {
    "selector": SELECTORS,
    "work_plan": WORK_PLANS,
    "aggregation": AGGREGATION_RULES,
    "server_optimizer": SERVER_OPTIMIZERS,
}


@dataclass(frozen=True)
class NamedMethod(Generic[M]):
    """A selector or other method with its options, and the name that the workflow gave for it."""

    name: str
    method: M


def _read(key: str, value: Any, info: ValidationInfo) -> NamedMethod[Any]:
    if isinstance(value, NamedMethod):
        return value
    options = dict(value) if isinstance(value, dict) else {"name": value}
    name, noun = options.pop("name", None), key.replace("_", " ")
    if not isinstance(name, str):
        raise ValueError(f"give the {noun}'s name, or a mapping with `name` and its options")
    if key == "selector" and "memory" in options:
        raise ValueError("`memory` is the selector's own, and no option")
    if key == "selector" and ":" in name:
        kind = load_object(name, (info.context or {}).get("folder", Path()))
        if not (isinstance(kind, type) and issubclass(kind, Selector)) or inspect.isabstract(kind):
            raise ValueError(f"{name} must be a subclass of fedflock.Selector that has `choose`")
        return NamedMethod(name, kind.model_validate(options))
    name = name.strip().lower()
    if name not in METHODS[key]:
        raise ValueError(unknown(noun, name, METHODS[key]))
    return NamedMethod(name, METHODS[key][name].model_validate(options))


def _write(value: NamedMethod[Any], info: SerializationInfo[Any]) -> dict[str, Any]:
    options = value.method.model_dump(
        mode="json", exclude={"memory"}, exclude_defaults=info.exclude_defaults
    )
    return {"name": value.name, **options}


def _reader(key: str) -> PlainValidator:
    return PlainValidator(partial(_read, key), json_schema_input_type=str | dict[str, Any])


_WRITER = PlainSerializer(_write)
SelectorKey = Annotated[NamedMethod[Selector], _reader("selector"), _WRITER]
WorkPlanKey = Annotated[NamedMethod[WorkPlan], _reader("work_plan"), _WRITER]
AggregationKey = Annotated[NamedMethod[AggregationRule], _reader("aggregation"), _WRITER]
ServerOptimizerKey = Annotated[NamedMethod[ServerOptimizer], _reader("server_optimizer"), _WRITER]
