"""YAML from a user: bounded in size, and with the line of every key kept for messages."""

from dataclasses import dataclass, field
from typing import Any

import yaml

from fedflock.common.errors import InputError

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""With aliases expanded: a few lines of them can otherwise stand for billions."""

KeyPath = tuple[str | int, ...]


@dataclass
class Document:
    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def line_of(self, path: KeyPath) -> int | None:
        """Of the key, or else of the nearest one around it."""
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path)


def parse_yaml(text: bytes | str, source: str) -> Document:
    if len(text) > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return _Reader(text).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{source}:{mark.line + 1}" if mark else source
        hint = "; indent with spaces, not tabs" if "'\\t'" in str(error.problem) else ""
        raise InputError(f"{place}: {error.problem}{hint}") from None
    except yaml.YAMLError as error:
        raise InputError(f"{source}: not UTF-8 text ({str(error).splitlines()[0]})") from None


def _refusal(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _Reader(yaml.SafeLoader):
    def __init__(self, text: bytes | str) -> None:
        super().__init__(text)
        self._lines: dict[KeyPath, int] = {}
        self._depth = self._composed = self._expanded = 0

    def document(self) -> Document:
        root = self.get_single_node()
        return Document(self._value(root, ()) if root else None, self._lines)

    def compose_node(self, parent: Any, index: Any) -> yaml.Node | None:
        self._depth += 1
        self._composed += 1
        self._check_limits(self._depth, self._composed, self.peek_event().start_mark)  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _check_limits(self, depth: int, values: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _refusal(f"nested deeper than the limit of {MAX_DEPTH}", mark)
        if values > MAX_VALUES:
            raise _refusal(f"more than the limit of {MAX_VALUES:,} values, aliases included", mark)

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._expanded += 1
        self._check_limits(len(path), self._expanded, node.start_mark)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            return [self._value(item, (*path, n)) for n, item in enumerate(node.value)]
        if node.tag.rpartition(":")[2] not in ("null", "bool", "int", "float"):
            return node.value  # dates and tagged values stay as they were typed
        try:
            return self.construct_object(node)
        except (ValueError, LookupError):
            raise _refusal(f"cannot read the value {node.value[:40]!r}", node.start_mark) from None

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _refusal("a key must be plain text", key.start_mark)
            name = key.value  # as typed: a task may be called `no` or `1`
            if name in own:
                raise _refusal(f"the key {name!r} is given twice", key.start_mark)
            self._lines[(*path, name)] = key.start_mark.line + 1
            value = self._value(child, (*path, name))
            if name != "<<":
                own[name] = value
                continue
            for base in value if isinstance(value, list) else [value]:
                if not isinstance(base, dict):
                    raise _refusal("only mappings can be merged with <<", key.start_mark)
                merged = base | merged
        return merged | own
