"""The base class of the workflow file's sections, and helpers for their error messages."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

_NUMBERS = (int, float, int | None, float | None)


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """Return an "unknown `kind`" message that suggests the closest known name, or lists all."""
    options = sorted(known)
    nearest = get_close_matches(str(name).lower(), options, n=1)
    if nearest:
        return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?"
    return f"unknown {kind} {name!r}; choose from: {', '.join(options) or '(none)'}"


def invalid_key(message: str, *keys: str) -> ValidationError:
    """Build a ValidationError that points at `keys` inside the value that a validator checks."""
    return ValidationError.from_exception_data(
        "Settings",
        [{"type": "value_error", "loc": keys, "input": None, "ctx": {"error": message}}],
    )


class Settings(BaseModel):
    """Base class of workflow settings: immutable, and rejects unknown keys, NaN and infinity."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, use_attribute_docstrings=True
    )
    _unlisted: ClassVar[frozenset[str]] = frozenset()
    """Fields that are left out of the suggestions for an unknown key."""

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key, value in data.items():
                if key not in cls.model_fields:
                    raise ValueError(unknown("key", key, cls.model_fields.keys() - cls._unlisted))
                if isinstance(value, bool) and cls.model_fields[key].annotation in _NUMBERS:
                    raise invalid_key(f"expected a number, not {str(value).lower()}", key)
        return data
