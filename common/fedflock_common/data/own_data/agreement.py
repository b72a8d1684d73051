"""One layout from many descriptions.

What the data is, its kind, shape and columns, goes by the workflow's word, else by the server's
set, else by most devices. Only the data that fits this then adds classes, categories and moments,
so one odd device spoils nothing. No step depends on the order or the names of the devices.
"""

import logging
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from math import fsum, prod, sqrt
from statistics import median
from typing import Any, TypeVar

from fedflock_common.data.own_data.description import (
    KIND_NAMES,
    ColumnSummary,
    Description,
    Kind,
    Moments,
    spell_shape,
)
from fedflock_common.data.own_data.layout import MIN_DEVIATION, Feature, Layout
from fedflock_common.data.own_data.limits import MAX_CATEGORIES, MAX_CLASSES, MAX_COLUMNS
from fedflock_common.data.own_data.names import listing, merge, name_key, name_order, positions
from fedflock_common.data.own_data.source import explained
from fedflock_common.data.own_data.spec import OwnData
from fedflock_common.errors import InputError

log = logging.getLogger("fedflock")

_Vote = TypeVar("_Vote", bound=tuple[Any, ...])
_Columns = dict[str, ColumnSummary]
_Scale = tuple[float, float]

# A device this many times further out than the median one has a broken sensor or other units.
_OUTLANDISH = 1000


def agree(
    spec: OwnData,
    regression: bool,
    descriptions: Mapping[str, Description],
    server: Description | None,
) -> Layout:
    """Raises InputError if the data makes no task, such as when it holds a single class."""
    devices = [d for d in descriptions.values() if d.samples]
    server = server.model_copy() if server and server.samples else None  # told apart by identity
    kind, shape = _form(spec, devices, server)
    everyone = [*devices, server] if server else devices
    alike = [d for d in everyone if (d.kind, d.shape) == (kind, shape)]
    features: list[Feature] = []
    if shape is None:
        features, alike = _features(spec, alike, server)
    # The scaling is the training data's, if any fits.
    measured = [d for d in alike if d is not server] or alike
    if shape is None:
        shape, scales = _table_scales(spec, features, measured)
    else:
        scales = [_scale([d.channels[n] for d in measured]) for n in range(shape[0])]
    label_mean, label_deviation = _scale([d.label for d in measured] if regression else [])
    with explained("the fleet's data"):
        return Layout(
            kind=kind,
            shape=shape,
            classes=() if regression else _classes(spec, alike),
            columns=tuple(features),
            mean=tuple(mean for mean, _ in scales),
            deviation=tuple(deviation for _, deviation in scales),
            label=spec.label,
            label_mean=label_mean,
            label_deviation=label_deviation,
            encoding=spec.encoding,
        )


def _commonest(votes: Iterable[tuple[_Vote, int]]) -> _Vote:
    """By the number of devices, then by their samples."""
    devices: Counter[_Vote] = Counter()
    samples: Counter[_Vote] = Counter()
    for vote, size in votes:
        devices[vote] += 1
        samples[vote] += size
    return min(devices, key=lambda vote: (-devices[vote], -samples[vote], vote))


def _form(
    spec: OwnData, devices: list[Description], server: Description | None
) -> tuple[Kind, tuple[int, ...] | None]:
    def is_allowed(data: Description) -> bool:
        if spec.columns:
            return data.kind == "table"
        if spec.image_size or spec.channels:
            return (data.kind, data.shape) == ("images", spec.image_shape)
        return spec.shape is None or data.shape in (None, spec.shape)

    voters = [server] if server and is_allowed(server) else list(filter(is_allowed, devices))
    if not voters:
        held = {
            KIND_NAMES[d.kind] + (f" of size {spell_shape(d.shape)}" if d.shape else "")
            for d in ([*devices, server] if server else devices)
        }
        raise InputError(
            "no device has data that fits the task's `dataset`"
            + (f"; they hold {' and '.join(sorted(held))}" if held else "")
        )
    kind, shape = _commonest(((d.kind, d.shape or ()), d.samples) for d in voters)
    return kind, shape or None


def _keyed(table: Description) -> _Columns:
    return {name_key(c.name): c for c in table.columns if c.content != "id or time"}


def _column_keys(spec: OwnData, tables: list[Description], server: Description | None) -> list[str]:
    if spec.columns:
        return list(positions(spec.columns))
    voters = [server] if server and server.kind == "table" else tables
    orders = [(tuple(_keyed(table)), table.samples) for table in voters]
    if spec.shape:
        # Order is what folds a signal, and only the files know it.
        if len({order for order, _ in orders}) > 1:
            log.warning("the tables' columns differ; `shape` folds them in the commonest order")
        return list(_commonest(orders))
    held = Counter(key for keys, _ in orders for key in keys)
    keys = [key for key in held if 2 * held[key] > len(voters)]
    if not any(set(keys) <= set(order) for order, _ in orders) or not keys:
        keys = list(_commonest((tuple(sorted(order)), size) for order, size in orders))
    if rare := {key for table in tables for key in _keyed(table)} - set(keys):
        names = merge(Counter(c.name for t in tables for k, c in _keyed(t).items() if k in rare))
        whose = "the server's set lacks" if voters is not tables else "too few devices have"
        log.warning("left out the columns that %s: %s", whose, listing(names))
    return sorted(keys, key=name_order)


def _features(
    spec: OwnData, tables: list[Description], server: Description | None
) -> tuple[list[Feature], list[Description]]:
    """The columns that the model reads, and the tables that have them all."""
    keyed = [_keyed(table) for table in tables]
    if ids := Counter(c.name for t in tables for c in t.columns if c.content == "id or time"):
        log.info("left out the id and time columns %s", listing(merge(ids)))
    contents, unusable = {}, []
    for key in _column_keys(spec, tables, server):
        held = [columns[key] for columns in keyed if key in columns]
        votes = Counter(column.content for column in held)
        # A word that never changes teaches nothing, and `predict` should not have to ask for it.
        varies = len({name_key(name) for c in held for name in c.categories}) > 1
        if votes["numbers"] >= max(votes["categories"] + votes["text"], 1):
            contents[key] = "numbers"
        elif votes["categories"] >= max(votes["text"], 1) and (varies or spec.columns):
            contents[key] = "categories"
        else:
            unusable.append(min((column.name for column in held), default=key))
    if unusable:
        fault = f"{listing(unusable)} (no values, dates, or text that always or hardly repeats)"
        if spec.columns:
            raise InputError(f"cannot learn from the `columns` {fault}")
        log.warning("left out the columns %s", fault)
    if not contents:
        raise InputError("the tables have no column of numbers or categories to learn from")

    def fits(columns: _Columns) -> bool:
        return all(
            key in columns
            and (content != "numbers" or columns[key].content in ("numbers", "nothing"))
            for key, content in contents.items()
        )

    fitting = [pair for pair in zip(tables, keyed, strict=True) if fits(pair[1])]
    if not fitting:
        raise InputError(f"no device has all of the columns {listing(contents)}")
    features = [
        _feature([columns[key] for _, columns in fitting], content == "categories")
        for key, content in contents.items()
    ]
    return features, [table for table, _ in fitting]


def _feature(columns: list[ColumnSummary], is_category: bool) -> Feature:
    (name,) = merge(Counter(column.name for column in columns))
    categories = _union((column.categories for column in columns), MAX_CATEGORIES)
    return Feature(name=name, categories=categories if is_category else ())


def _union(lists: Iterable[Sequence[str]], most: int) -> tuple[str, ...]:
    """Sorted. If there are too many, those that most devices hold."""
    held = merge(Counter(name for names in lists for name in names))
    kept = {name for name, _ in held.most_common(most)}
    return tuple(name for name in held if name in kept)


def _classes(spec: OwnData, fitting: list[Description]) -> tuple[str, ...]:
    classes = spec.classes or _union((d.classes for d in fitting), MAX_CLASSES)
    if len(classes) < 2:
        raise InputError(
            f"the data holds only the class {listing(classes)}; a classifier needs two. "
            "If other devices will bring more, list them all under `classes`"
        )
    return classes


def _table_scales(
    spec: OwnData, features: list[Feature], tables: list[Description]
) -> tuple[tuple[int, ...], list[_Scale]]:
    keyed = [_keyed(table) for table in tables]
    inputs: list[list[Moments]] = []
    for feature in features:
        key = name_key(feature.name)
        inputs += [[] for _ in feature.categories] or [[c[key].moments for c in keyed]]
    if len(inputs) > MAX_COLUMNS:
        raise InputError(f"the columns and their categories make over {MAX_COLUMNS:,} inputs")
    shape = spec.shape or (len(inputs),)
    if prod(shape) != len(inputs):
        raise InputError(
            f"shape {spell_shape(shape)} takes {prod(shape)} values, but the columns give "
            f"{len(inputs)}, from {features[0].name!r} to {features[-1].name!r}; "
            "list any others under `ignore`"
        )
    step = len(inputs) // shape[0]
    return shape, [
        _scale([moments for column in inputs[start : start + step] for moments in column])
        for start in range(0, len(inputs), step)
    ]


def _scale(parts: list[Moments]) -> _Scale:
    """The mean and deviation of all the parts' values together. A constant is only centred."""
    parts = [part for part in parts if part.count]
    if not parts:
        return 0.0, 1.0
    middle = median(part.mean for part in parts)
    reaches = [abs(part.mean - middle) + part.deviation for part in parts]
    if usual := median(reaches):
        parts = [p for p, reach in zip(parts, reaches, strict=True) if reach <= _OUTLANDISH * usual]
    # fsum is exact, so the order of the parts cannot matter.
    total = sum(part.count for part in parts)
    mean = fsum(part.count * part.mean for part in parts) / total
    squares = fsum(part.count * (part.deviation**2 + (part.mean - mean) ** 2) for part in parts)
    deviation = sqrt(squares / total)
    return mean, deviation if deviation > max(1e-12 * abs(mean), MIN_DEVIATION) else 1.0
