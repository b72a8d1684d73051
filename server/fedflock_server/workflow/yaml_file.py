"""Parses a user's YAML within size limits, and records each key's line for error messages."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

import yaml

from fedflock_common.errors import InputError
from fedflock_common.io.text import printable

MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000
"""Values are counted with aliases expanded, since a few lines of aliases can expand to billions."""
MAX_CHARACTERS = 1000  # in one key or value

# Only JSON's numbers and booleans are converted, since YAML 1.1 reads 010 as 8, 1:30 as 90, `no` as
# false and 1e-3 as text. Anything else stays text, which its key then converts or rejects.
_LITERAL = re.compile(r"true|false|-?(0|[1-9][0-9]*)(\.[0-9]+)?(e[-+]?[0-9]+)?")

KeyPath = tuple[str | int, ...]


@dataclass
class YamlDocument:
    """Parsed YAML data, with the line number of each key."""

    data: Any = None
    lines: dict[KeyPath, int] = field(default_factory=dict)

    def line_of(self, path: KeyPath) -> int | None:
        """Return the line of the key, or else of its nearest enclosing key."""
        while path and path not in self.lines:
            path = path[:-1]
        return self.lines.get(path)


def parse_yaml(text: bytes | str, source: str) -> YamlDocument:
    if len(text) > MAX_BYTES:
        raise InputError(f"{source}: larger than the limit of {MAX_BYTES >> 20} MiB")
    try:
        return _LimitedLoader(text).document()
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark
        place = f"{source}:{mark.line + 1}" if mark else source
        raise InputError(printable(f"{place}: {_describe_error(error)}")) from None
    except yaml.reader.ReaderError as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{source}: not UTF-8 text at offset {error.position} ({cause})") from None


def _describe_error(error: yaml.MarkedYAMLError) -> str:
    if "'\\t'" in str(error.problem):
        return "found a tab; use spaces"
    if (mark := error.problem_mark) and isinstance(mark.buffer, str):
        # Text pasted from a web page has no-break spaces, and PyYAML often fails a line later.
        near = mark.buffer.splitlines()[max(mark.line - 1, 0) : mark.line + 1]
        if any("\xa0" in line.partition("#")[0] for line in near):
            return "found a no-break space in this line or the one before; use plain spaces"
    if error.context and error.context_mark:
        return f"{error.context} from line {error.context_mark.line + 1}: {error.problem}"
    return str(error.problem)


def _error(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


class _LimitedLoader(yaml.SafeLoader):
    """A YAML loader that limits depth and size, rejects duplicate keys, and records lines."""

    def __init__(self, text: bytes | str) -> None:
        super().__init__(text)
        self._lines: dict[KeyPath, int] = {}
        self._depth = self._composed = self._expanded = self._characters = 0

    def document(self) -> YamlDocument:
        try:
            root = self.get_single_node()
        except (ValueError, OverflowError):  # PyYAML raises these for escapes like "\UFFFFFFFF"
            raise _error("a number here is out of range", self.get_mark()) from None
        return YamlDocument(self._value(root, ()) if root else None, self._lines)

    def compose_node(self, parent: Any, index: Any) -> yaml.Node:
        self._depth += 1
        self._composed += 1
        self._check_limits(self._depth, self._composed, self.peek_event().start_mark)  # type: ignore[no-untyped-call]
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def _check_limits(self, depth: int, values: int, mark: Any) -> None:
        if depth > MAX_DEPTH:
            raise _error(f"nested deeper than the limit of {MAX_DEPTH}", mark)
        if values > MAX_VALUES:
            raise _error(f"more than the limit of {MAX_VALUES:,} values, aliases included", mark)

    def _value(self, node: yaml.Node, path: KeyPath) -> Any:
        self._expanded += 1
        self._check_limits(len(path), self._expanded, node.start_mark)
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, path)
        if isinstance(node, yaml.SequenceNode):
            for n, item in enumerate(node.value):
                self._lines[(*path, n)] = item.start_mark.line + 1
            return [self._value(item, (*path, n)) for n, item in enumerate(node.value)]
        text = self._text(node)
        if node.tag == "tag:yaml.org,2002:null":
            return None
        plain = isinstance(node, yaml.ScalarNode) and not node.style
        return json.loads(text.lower()) if plain and _LITERAL.fullmatch(text.lower()) else text

    def _text(self, node: yaml.Node) -> str:
        text: str = node.value
        mark = node.start_mark
        self._characters += len(text)
        if len(text) > MAX_CHARACTERS:
            raise _error(f"text longer than the limit of {MAX_CHARACTERS:,} characters", mark)
        if self._characters > MAX_BYTES:
            raise _error(f"over the limit of {MAX_BYTES >> 20} MiB, aliases included", mark)
        if re.search("[\ud800-\udfff]", text):
            raise _error("half of a surrogate pair is no character", mark)
        return text

    def _mapping(self, node: yaml.MappingNode, path: KeyPath) -> dict[str, Any]:
        merged: dict[str, Any] = {}
        own: dict[str, Any] = {}
        for key, child in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _error("a key must be plain text", key.start_mark)
            name = self._text(key)  # as typed: a task may be called `no` or `1`
            if name in own:
                raise _error(f"the key {name!r} is given twice", key.start_mark)
            self._lines[(*path, name)] = key.start_mark.line + 1
            value = self._value(child, (*path, name))
            if name != "<<":
                own[name] = value
                continue
            for base in reversed(value) if isinstance(value, list) else [value]:  # the first wins
                if not isinstance(base, dict):
                    raise _error("only mappings can be merged with <<", key.start_mark)
                merged |= base
        return merged | own
