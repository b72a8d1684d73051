"""Finds the samples and the labels among the arrays of an .npz file, by their usual names."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from numpy.typing import NDArray

from fedflock_common.data.own_data.names import listing, name_key
from fedflock_common.errors import InputError

log = logging.getLogger("fedflock")

Part = Literal["train", "validation", "test"]
_Arrays = Mapping[str, NDArray[Any]]

INPUT_NAMES = ("x", "inputs", "data", "features", "images", "signals")
LABEL_NAMES = ("label", "labels", "y", "target", "targets", "class", "ys", "arr_1")
_RARER_INPUT_NAMES = ("input", "image", "imgs", "img", "samples", "xs", "arr_0")
_PART_WORDS: dict[Part, tuple[str, ...]] = {
    "train": ("train", "training"),
    "validation": ("val", "valid", "validation"),
    "test": ("test", "testing"),
}
_PREFERRED: dict[Part, tuple[Part, ...]] = {
    "train": ("train", "validation", "test"),
    "validation": ("validation", "test", "train"),
    "test": ("test", "validation", "train"),
}


def find_array(arrays: _Arrays, names: Sequence[str]) -> str | None:
    spelt = {name_key(name): name for name in arrays}
    return next((spelt[key] for key in map(name_key, names) if key in spelt), None)


def _find_in_part(arrays: _Arrays, names: Sequence[str], part: Part) -> str | None:
    """Find a name such as Keras's x_train, or MedMNIST's train_images."""
    pairs = [(name, word) for name in names for word in _PART_WORDS[part]]
    return find_array(arrays, [f"{a}_{b}" for pair in pairs for a, b in (pair, pair[::-1])])


def select_part(origin: str, arrays: _Arrays, part: Part, label: str | None) -> dict[str, Any]:
    """Of a file that is already split, name one part's samples `x` and its labels `label`."""
    inputs = [*INPUT_NAMES, *_RARER_INPUT_NAMES]
    found = {p: name for p in _PREFERRED[part] if (name := _find_in_part(arrays, inputs, p))}
    if not found or find_array(arrays, INPUT_NAMES):
        return dict(arrays)
    (chosen, name), *others = found.items()
    if others:
        level = logging.INFO if chosen == part else logging.WARNING
        unused = listing(name for _, name in others)
        log.log(level, "%s: the %s data is %r, and not %s", origin, part, name, unused)
    selected = {**arrays, "x": arrays[name]}
    if labels := _find_in_part(arrays, [label or "y", *LABEL_NAMES], chosen):
        names_labels = [_find_in_part(arrays, LABEL_NAMES, p) for p in found]
        if not label or find_array(arrays, [label]) in (None, *names_labels):
            selected[find_array(arrays, [label or "y"]) or label or "y"] = arrays[labels]
    return selected


def find_inputs(origin: str, arrays: _Arrays) -> NDArray[Any]:
    """Return the array with a conventional name, or else the only multidimensional one."""
    wide = [name for name, array in arrays.items() if array.ndim > 1]
    name = find_array(arrays, INPUT_NAMES) or (wide[0] if len(wide) == 1 else None)
    if (name := name or find_array(arrays, _RARER_INPUT_NAMES)) is None:
        raise InputError(f"{origin}: name the array of samples x; it has {listing(arrays)}")
    return arrays[name]
