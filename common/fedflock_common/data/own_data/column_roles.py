"""Recognises columns that hold ids, times or people, which are not inputs unless they are named."""

import re
from collections.abc import Sequence

_ID_OR_TIME = re.compile(
    r"(.* )?(id|uuid|guid|timestamp|time stamp|date|datetime|date time)"
    r"|timestamp .*|(created|updated|recorded) at|(unix|epoch|utc) time|time (utc|s|ms)"
    r"|time|ts|index|idx|row|unnamed 0|"
)
_PEOPLE = (
    "person|patient|participant|customer|user|employee|staff|worker|operator|technician|engineer|"
    "inspector|supervisor|manager|driver|nurse|doctor|physician|surgeon|student|teacher|author|"
    "assignee|salesperson"
)
_PERSON = re.compile(
    rf"(.* )?({_PEOPLE})( ?name)?"
    r"|(.* )?((first|last|full|given|family|middle|sur|fore|nick) ?name|e ?mail( ?address)?)"
    r"|(owner|client|subject|contact) ?name|name|who|.*ed by"
)
_ANSWERS = {"yes", "no", "y", "n", "true", "false", "t", "f", "na", "n/a", "unknown"}
_EMAIL = re.compile(r"[^@\s]+@[^@\s]+\.\w+")
_NAME_PART = re.compile(r"[^\W\d_]+(['\u2019-][^\W\d_]+)*[.,]?")


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).casefold()


def is_id_or_time(name: str) -> bool:
    """Only the column's name is used, so that every device decides the same."""
    return bool(_ID_OR_TIME.fullmatch(_words(name)))


def names_people(column: str, values: Sequence[str] = ()) -> bool:
    """Whether a column of text is named for people, or holds email addresses."""
    if any(map(_EMAIL.fullmatch, values)):
        return True
    is_answer = bool(values) and {value.casefold() for value in values} <= _ANSWERS
    return bool(_PERSON.fullmatch(_words(column))) and not is_answer


def look_like_full_names(values: Sequence[str]) -> bool:
    """Whether most values are two or three capitalised words, as names of places are too."""

    def is_full_name(value: str) -> bool:
        parts = value.split()
        is_capitalised = all(part[0].isupper() and _NAME_PART.fullmatch(part) for part in parts)
        return 2 <= len(parts) <= 3 and is_capitalised and max(map(len, parts[1:])) > 1

    return 4 * sum(map(is_full_name, values)) > 3 * len(values)
