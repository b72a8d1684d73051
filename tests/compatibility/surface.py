"""Describes the public surface of whichever fedflock is imported. As a script, it prints that.

A description is {area: {subject: [fact]}}. A later release keeps every subject and every fact, and
may add more. A fact that starts with `needs` is a demand on the user, so it may go but not come.
"""

import dataclasses
import inspect
import json
import tempfile
from contextlib import suppress
from enum import EnumMeta
from pathlib import Path
from typing import Literal, get_args, get_origin

from google.protobuf import descriptor_pb2, descriptor_pool
from pydantic import BaseModel
from typer.main import get_command
from typer.testing import CliRunner

import fedflock
import fedflock.testing
from fedflock.cli import app


def broken_promises(released, today):
    """Of one area."""
    broken = []
    for subject, facts in released.items():
        if subject not in today:
            broken.append(f"{subject} is gone")
            continue
        old, new = set(facts), set(today[subject])
        broken += [f"{subject} lost: {f}" for f in old - new if not f.startswith("needs ")]
        broken += [f"{subject} now {f}" for f in new - old if f.startswith("needs ")]
    return sorted(broken)


def exports():
    found = {f"fedflock.testing.{name}": [] for name in fedflock.testing.__all__}
    for name in fedflock.__all__:
        value, subject = getattr(fedflock, name), f"fedflock.{name}"
        if not inspect.isclass(value):
            found[subject] = _parameters(value)
            continue
        bases = [each for each in fedflock.__all__ if getattr(fedflock, each) in value.__mro__[1:]]
        found[subject] = facts = [f"is a {base}" for base in bases]
        if issubclass(value, Exception):
            continue
        facts += [f"needs the method {each}" for each in getattr(value, "__abstractmethods__", ())]
        if dataclasses.is_dataclass(value):
            facts += _parameters(value)
        for member in _members(value):
            method = getattr(value, member, None)
            if inspect.isfunction(method):
                found[f"{subject}.{member}"] = _parameters(method)
            else:
                facts.append(f"has {member}")
    return found


def _members(kind):
    names = set(dir(kind))
    if dataclasses.is_dataclass(kind):
        names |= {field.name for field in dataclasses.fields(kind)}
    if issubclass(kind, BaseModel):
        own = {name for name in names if not name.startswith("model_")} - set(dir(BaseModel))
        names = own | set(kind.model_fields)
    return sorted(name for name in names if not name.startswith("_"))


def _parameters(function):
    facts = []
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            continue
        if each.kind != each.POSITIONAL_ONLY:
            facts.append(f"takes {each.name}=")
        if each.kind != each.KEYWORD_ONLY:
            facts.append(f"takes {each.name} at {place}")
        if each.default is each.empty:
            facts.append(f"needs {each.name}")
        elif isinstance(each.default, str | int | float | tuple | None):
            facts.append(f"{each.name} defaults to {each.default!r}")
    return facts


def commands():
    found = {}
    for name, command in get_command(app).commands.items():
        found[name] = []
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for each in command.params:
            is_argument = each in arguments
            words = [f"argument {arguments.index(each) + 1}"] if is_argument else each.opts
            if each.required:
                found[name].append(f"needs {words[0]}")
            for word in [*words, *each.secondary_opts]:
                found[f"{name} {word}"] = _flag(each)
    return found


def _flag(parameter):
    facts = ["is a switch" if getattr(parameter, "is_flag", False) else "takes a value"]
    facts += [f"may be {choice}" for choice in _choices(parameter)]
    if parameter.multiple or parameter.nargs == -1:
        facts.append("repeats")
    if parameter.envvar:
        facts.append(f"reads {parameter.envvar}")
    if isinstance(parameter.default, int | float):
        facts.append(f"defaults to {float(parameter.default):g}")
    elif isinstance(parameter.default, str | Path):
        facts.append(f"defaults to {parameter.default}")
    return facts


def _choices(parameter):
    if hasattr(parameter, "type"):  # an older typer, which is built on click
        return getattr(parameter.type, "choices", ())
    kind = parameter.type_descriptor.annotation
    if isinstance(kind, EnumMeta):
        return [each.value for each in kind]
    return get_args(kind) if get_origin(kind) is Literal else ()


def workflow():
    """By the path of each key, since the names in `$defs` are not the user's concern."""
    schema, found = json.loads(CliRunner().invoke(app, ["schema"]).stdout), {}
    _follow(schema, "workflow", schema["$defs"], found)
    return found


def _follow(node, path, definitions, found):
    if "$ref" in node:
        rest = {key: value for key, value in node.items() if key != "$ref"}
        node = definitions[node["$ref"].rpartition("/")[2]] | rest
    properties = node.get("properties", {})
    if name := properties.get("name", {}).get("const"):  # each selector has its own options
        path = f"{path}({name})"
    facts = found.setdefault(path, [])
    kinds = node.get("type", [])
    facts += [f"takes {kind}" for kind in ([kinds] if isinstance(kinds, str) else kinds)]
    values = [node["const"]] if "const" in node else node.get("enum", [])
    facts += [f"may be {value}" for value in values]
    facts += [f"needs {key}" for key in node.get("required", ())]
    if isinstance(node.get("default"), str | int | float):
        facts.append(f"defaults to {node['default']}")
    inner = [(each, path) for key in ("anyOf", "oneOf", "allOf") for each in node.get(key, ())]
    inner += [(each, f"{path}.{key}") for key, each in properties.items()]
    inner += [(node.get("items"), path), (node.get("additionalProperties"), f"{path}.*")]
    inner += [(each, path) for each in node.get("prefixItems", ())]
    for each, where in inner:
        if isinstance(each, dict):
            _follow(each, where, definitions, found)


def protocol():
    """From the descriptors that the code really uses, which a device and `devices` load."""
    with tempfile.TemporaryDirectory() as empty:
        with suppress(fedflock.InputError):  # it has no invite
            fedflock.join(state=empty)
        (blank := Path(empty, "blank")).touch()
        CliRunner().invoke(app, ["devices", str(blank)])
    pool, found = descriptor_pool.Default(), {}
    services = ("fedflock.v1.FleetService", "fedflock.v1.OperatorService")
    files = [pool.FindServiceByName(name).file for name in services]
    for file in files:  # the list grows
        files += [each for each in file.dependencies if each not in files]
        described = descriptor_pb2.FileDescriptorProto.FromString(file.serialized_pb)
        for service in described.service:
            found[f"{file.package}.{service.name}"] = [
                f"{call.name}({'stream ' * call.client_streaming}{call.input_type}) "
                f"gives {'stream ' * call.server_streaming}{call.output_type}"
                for call in service.method
            ]
        _types(file.package, described.message_type, described.enum_type, found)
    return found


def _types(scope, messages, enums, found):
    for enum in enums:
        found[f"{scope}.{enum.name}"] = [f"{each.number}: {each.name}" for each in enum.value]
    for message in messages:
        name = f"{scope}.{message.name}"
        found[name] = [_field(message, field) for field in message.field]
        _types(name, message.nested_type, message.enum_type, found)


def _field(message, field):
    kind = field.type_name or field.Type.Name(field.type).removeprefix("TYPE_").lower()
    if field.label == field.LABEL_REPEATED:
        kind = f"repeated {kind}"
    elif field.proto3_optional:
        kind = f"optional {kind}"
    elif field.HasField("oneof_index"):
        kind = f"oneof {message.oneof_decl[field.oneof_index].name} {kind}"
    return f"{field.number}: {kind} {field.name}"


AREAS = {"exports": exports, "commands": commands, "workflow": workflow, "protocol": protocol}

if __name__ == "__main__":
    print(json.dumps({"origin": fedflock.__file__} | {name: f() for name, f in AREAS.items()}))
