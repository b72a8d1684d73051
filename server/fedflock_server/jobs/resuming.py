"""Which changes to a workflow still fit the rounds that a folder holds."""

import math
from collections.abc import Iterator
from typing import Any

_FREE = {"min_devices", "join_wait_s", "deadline_s", "report_window_s", "quorum"}
"""These govern waiting, not what is learnt."""


def differences(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    """Each change that is not allowed, in words. Keys that a later release added are no change."""
    key = path[-1] if path else ""
    names_tasks = path == ("tasks",)
    is_setting = len(path) in (1, 3)
    if is_setting and key == "after":
        old, new = sorted(set(old)), sorted(set(new))
    if old == new or (is_setting and key in _FREE):
        return
    if isinstance(old, dict) and isinstance(new, dict) and not _other_selector(old, new, key):
        if names_tasks and old.keys() != new.keys():
            yield f"the tasks were {', '.join(old)}, and are now {', '.join(new)}"
            return
        for inner in old:
            yield from differences(old[inner], new.get(inner), (*path, inner))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, (*path, str(index)) if len(old) > 1 else path)
    elif not (is_setting and _asks_more(key, old, new)):
        yield f"{'.'.join(path)} was {_brief(old)}, and is now {_brief(new)}"


def _asks_more(key: str, old: Any, new: Any) -> bool:
    """No target at all asks the most: every round."""
    if key == "target_error":
        return bool((new or 0) < (old or 0))
    return key in ("max_rounds", "target_accuracy") and (new or math.inf) > (old or math.inf)


def _brief(value: Any) -> str:
    if isinstance(value, dict) and "name" in value:
        return str(value["name"])
    return "unset" if value is None else f"{value!s:.80}"


def _other_selector(old: dict[str, Any], new: dict[str, Any], key: str) -> bool:
    return key == "selector" and old.get("name") != new.get("name")
