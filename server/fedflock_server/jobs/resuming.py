"""Which changes to a workflow are allowed when a run resumes."""

import math
from collections.abc import Iterator
from typing import Any

_FREE = {"min_devices", "join_wait_s", "deadline_s", "report_window_s", "quorum", "guards"}
"""These govern waiting and faulty devices, not what is learnt."""


def differences(old: Any, new: Any, explicit: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Describe each change that is not allowed. `explicit` is `new` without its default values.

    A key that `old` lacks was added by a later release. It is a change unless it has its default.
    """
    key = path[-1] if path else ""
    is_setting = len(path) in (1, 3)
    if is_setting and key == "after":
        old, new = sorted(set(old)), sorted(set(new))
    if old == new or (is_setting and key in _FREE):
        return
    if isinstance(old, dict) and isinstance(new, dict) and not _other_method(old, new, path):
        if path == ("tasks",) and old.keys() != new.keys():
            yield f"the tasks were {', '.join(old)}, and are now {', '.join(new)}"
            return
        explicit = explicit or {}
        for name in old | explicit:
            yield from differences(old.get(name), new.get(name), explicit.get(name), (*path, name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, values in enumerate(zip(old, new, explicit or [None] * len(new), strict=False)):
            yield from differences(*values, (*path, str(index)) if len(old) > 1 else path)
    elif not (is_setting and _asks_more(key, old, new)):
        yield f"{'.'.join(path)} was {_brief(old)}, and is now {_brief(new)}"


def _asks_more(key: str, old: Any, new: Any) -> bool:
    """Having no target asks the most, since the task then runs every round."""
    if key == "target_error":
        return bool((new or 0) < (old or 0))
    return key in ("max_rounds", "target_accuracy") and (new or math.inf) > (old or math.inf)


def _brief(value: Any) -> str:
    if isinstance(value, dict) and "name" in value:
        return str(value["name"])
    return "unset" if value is None else f"{value!s:.80}"


def _other_method(old: dict[str, Any], new: dict[str, Any], path: tuple[str, ...]) -> bool:
    return len(path) == 3 and old.get("name") != new.get("name")
