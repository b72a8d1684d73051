"""The workflow's JSON Schema, for editors.

pydantic describes a key as it is kept. This adds the shorter ways in which it may be typed.
"""

from collections.abc import Callable
from typing import Any

from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from fedflock_common.data.datasets import DATASETS
from fedflock_common.links import PRESETS
from fedflock_common.models.names import MODELS
from fedflock_server.selection import SELECTORS
from fedflock_server.workflow.schema import Workflow

_TEXT: JsonSchemaValue = {"type": "string"}
_QUANTITY: JsonSchemaValue = {"type": ["string", "number"]}
_PARTITION: JsonSchemaValue = {
    "anyOf": [
        {"enum": ["iid", "natural"]},
        {
            "type": "object",
            "properties": {"dirichlet": {"type": "number", "exclusiveMinimum": 0}},
            "required": ["dirichlet"],
            "additionalProperties": False,
        },
    ]
}


def _either(*forms: JsonSchemaValue) -> JsonSchemaValue:
    return {"anyOf": list(forms)}


_SHORTHANDS: dict[str, Callable[[JsonSchemaValue], JsonSchemaValue]] = {
    "as_list": lambda kept: _either(kept, kept["items"], {"type": "null"}),
    "_one_or_many": lambda kept: _either(kept, kept["items"]),
    "_or_empty": lambda kept: _either(kept, {"type": "null"}),
    "_as_fraction": lambda kept: _either(kept, {"type": "string", "pattern": r"^[\d.]+\s*%$"}),
    "_as_square": lambda kept: _either(kept, {"type": "integer"}),
    "_as_names": lambda _: {"type": ["array", "string"]},
    "_expand_shannon": lambda kept: _either(*kept["oneOf"]),
}
"""By the name of the validator that expands them."""


class _Generator(GenerateJsonSchema):
    def function_before_schema(
        self, schema: core_schema.BeforeValidatorFunctionSchema
    ) -> JsonSchemaValue:
        kept = super().function_before_schema(schema)
        shorthand = _SHORTHANDS.get(schema["function"]["function"].__name__)
        return shorthand(kept) if shorthand else kept

    def function_plain_schema(
        self, schema: core_schema.PlainValidatorFunctionSchema
    ) -> JsonSchemaValue:
        module = schema["function"]["function"].__module__
        if module.endswith(".partition"):
            return dict(_PARTITION)
        return (
            dict(_QUANTITY) if module.endswith(".units") else super().function_plain_schema(schema)
        )

    def str_schema(self, schema: core_schema.StringSchema) -> JsonSchemaValue:
        return (
            dict(_QUANTITY) if schema.get("coerce_numbers_to_str") else super().str_schema(schema)
        )

    def default_schema(self, schema: core_schema.WithDefaultSchema) -> JsonSchemaValue:
        """Only plain defaults: the others are not typed as they are kept."""
        described = self.generate_inner(schema["schema"])
        default = schema.get("default")
        return (
            {**described, "default": default}
            if isinstance(default, str | int | float)
            else described
        )

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def workflow_schema() -> JsonSchemaValue:
    schema = Workflow.model_json_schema(schema_generator=_Generator)
    kinds = schema["$defs"]
    task = kinds["Task"]["properties"]
    task["dataset"]["anyOf"].insert(0, {"enum": list(DATASETS)})
    task["model"]["examples"] = list(MODELS)
    own = {"type": "string", "pattern": ":"}
    task["selector"]["anyOf"] = [
        {"enum": list(SELECTORS)},
        own,
        {"type": "object", "properties": {"name": own}, "required": ["name"]},
        *map(_selector, SELECTORS),
    ]
    for name in ("Link", "Change"):
        keys = kinds[name]["properties"]
        keys["rate"] = {**keys["uplink"], "description": "Both `uplink` and `downlink`."}
    for direction in ("uplink", "downlink", "rate"):
        del kinds["Link"]["properties"][direction]["default"]  # a number, where a rate has a unit
    kinds["Link"] = _either({"enum": list(PRESETS)}, _TEXT, kinds["Link"])
    return {"$schema": _Generator.schema_dialect, **schema, "title": "A fedflock workflow"}


def _selector(name: str) -> JsonSchemaValue:
    schema = SELECTORS[name].model_json_schema(schema_generator=_Generator)
    options = {key: value for key, value in schema["properties"].items() if key != "memory"}
    return {
        "type": "object",
        "properties": {"name": {"const": name}, **options},
        "required": ["name"],
        "additionalProperties": False,
    }
