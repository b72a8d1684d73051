"""The publishers' file formats, read with numpy alone so that a device starts quickly."""

import gzip
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from fedflock_common.data.datasets.catalog import DatasetInfo, Layout
from fedflock_common.data.datasets.samples import Indices, Inputs
from fedflock_common.errors import InputError, require_extra


@dataclass(frozen=True, eq=False)
class Part:
    """One of a dataset's splits, as its publisher made it."""

    inputs: Inputs
    labels: NDArray[np.int64]
    subjects: NDArray[np.int64] | None = None

    def take(self, indices: Indices) -> "Part":
        subjects = None if self.subjects is None else self.subjects[indices]
        return Part(self.inputs[indices], self.labels[indices], subjects)


Parts = dict[str, Part]
"""By name: `train`, and `validation` and `test` where the publisher has them."""

DAMAGE = (
    OSError,
    EOFError,
    ValueError,
    LookupError,
    TypeError,
    zlib.error,
    zipfile.BadZipFile,
    pickle.UnpicklingError,
)
"""What the standard library and numpy raise on a file that is cut short or is something else."""


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except DAMAGE as error:
        raise InputError(
            f"cannot read {path} ({error}): if it is damaged, delete it and run again"
        ) from error


def _part(info: DatasetInfo, inputs: Inputs, labels: NDArray[np.int64]) -> Part:
    if inputs.shape[1:] != info.shape:
        raise ValueError(f"its samples have shape {inputs.shape[1:]}, not {info.shape}")
    if labels.shape != (len(inputs),) or not len(inputs):
        raise ValueError(f"{labels.size} labels for {len(inputs)} samples")
    if labels.min() < 0 or labels.max() >= info.classes:
        raise ValueError(f"its labels are not those of {info.classes} classes")
    return Part(inputs, labels)


def _idx_array(path: Path, sample_shape: tuple[int, ...]) -> NDArray[np.uint8]:
    with _reading(path):
        data = gzip.decompress(path.read_bytes())
        shape = np.frombuffer(data, ">u4", count=data[3], offset=4)
        values = np.frombuffer(data, np.uint8, offset=4 + shape.nbytes)
        return values.reshape(shape[0], *sample_shape)


def _read_idx(info: DatasetInfo, paths: list[Path]) -> Parts:
    parts = {}
    for name, (images, labels) in {"train": paths[:2], "test": paths[2:]}.items():
        with _reading(labels):
            inputs = _idx_array(images, info.shape)
            parts[name] = _part(info, inputs, _idx_array(labels, ()).astype(np.int64))
    return parts


def _read_medmnist(info: DatasetInfo, paths: list[Path]) -> Parts:
    parts = {}
    with _reading(paths[0]), paths[0].open("rb") as file, np.load(file) as arrays:
        for name, key in {"train": "train", "validation": "val", "test": "test"}.items():
            images = arrays[f"{key}_images"]
            images = images[:, None] if images.ndim == 3 else images.transpose(0, 3, 1, 2)
            labels = arrays[f"{key}_labels"].ravel().astype(np.int64)
            parts[name] = _part(info, np.ascontiguousarray(images), labels)
    return parts


def _har_part(info: DatasetInfo, paths: list[Path]) -> Part:
    labels_path, subjects_path, *signal_paths = paths
    with _reading(labels_path):
        labels = np.loadtxt(labels_path, np.int64, ndmin=1) - 1
        inputs = np.empty((len(labels), *info.shape), np.float32)
        _part(info, inputs, labels)
    for channel, path in enumerate(signal_paths):
        with _reading(path):
            signal = np.loadtxt(path, np.float32, ndmin=2)
            if signal.shape != inputs[:, channel].shape:
                raise ValueError(f"{len(signal)} rows, but {len(labels)} in {labels_path.name}")
            inputs[:, channel] = signal
    with _reading(subjects_path):
        return Part(inputs, labels, np.loadtxt(subjects_path, np.int64).reshape(len(labels)))


def _read_har(info: DatasetInfo, paths: list[Path]) -> Parts:
    half = len(paths) // 2
    return {"train": _har_part(info, paths[:half]), "test": _har_part(info, paths[half:])}


class _ArrayUnpickler(pickle.Unpickler):
    """CIFAR comes as pickles, which can name any function to call. Allow only numpy arrays."""

    def find_class(self, module: str, name: str) -> object:
        if (module, name) in (("numpy", "ndarray"), ("numpy", "dtype")):
            return getattr(np, name)
        if name == "_reconstruct" and module in ("numpy.core.multiarray", "numpy._core.multiarray"):
            return np.empty(0).__reduce__()[0]  # the same function, wherever this numpy keeps it
        raise pickle.UnpicklingError(f"it asks to run {module}.{name}")


def _read_cifar(info: DatasetInfo, paths: list[Path]) -> Parts:
    batches = []
    for path in paths:
        with _reading(path), path.open("rb") as file:
            batch = _ArrayUnpickler(file, encoding="latin1").load()
            labels = np.array(batch["labels" if info.classes == 10 else "fine_labels"], np.int64)
            batches.append(_part(info, np.reshape(batch["data"], (-1, *info.shape)), labels))
    test = batches.pop()
    inputs = np.concatenate([batch.inputs for batch in batches], dtype=np.uint8)
    return {"train": Part(inputs, np.concatenate([b.labels for b in batches])), "test": test}


def _image_part(info: DatasetInfo, listing: Path, labels: dict[Path, int]) -> Part:
    require_extra("datasets", "PIL")
    from PIL import Image

    inputs = np.empty((len(labels), *info.shape), np.uint8)
    for row, path in enumerate(labels):
        with _reading(path), Image.open(path, formats=["JPEG"]) as image:
            inputs[row] = np.asarray(image.convert("RGB")).transpose(2, 0, 1)
    with _reading(listing):
        return _part(info, inputs, np.array(list(labels.values()), np.int64))


def _read_tiny_imagenet(info: DatasetInfo, paths: list[Path]) -> Parts:
    """The publisher's test images have no labels, so its validation images are our test data."""
    names_path, train_folder, annotations = paths
    with _reading(names_path):
        label_of = {name: n for n, name in enumerate(sorted(names_path.read_text().split()))}
    train = {
        path: label
        for name, label in label_of.items()
        for path in sorted((train_folder / name / "images").glob("*.JPEG"))
    }
    with _reading(annotations):
        rows = np.loadtxt(annotations, str, usecols=(0, 1), ndmin=2)
        test = {annotations.parent / "images" / file: label_of[name] for file, name in rows}
    return {
        "train": _image_part(info, train_folder, train),
        "test": _image_part(info, annotations, test),
    }


def _read_scikit_learn(info: DatasetInfo, paths: list[Path]) -> Parts:
    is_image = len(info.shape) == 3  # the digits, whose file alone has no header
    with _reading(paths[0]):
        table = np.loadtxt(paths[0], np.float32, delimiter=",", skiprows=0 if is_image else 1)
        values = table[:, :-1].reshape(-1, *info.shape)
        inputs: Inputs = values.astype(np.uint8) if is_image else values.copy()
        return {"train": _part(info, inputs, table[:, -1].astype(np.int64))}


READERS: Mapping[Layout, Callable[[DatasetInfo, list[Path]], Parts]] = {
    "idx": _read_idx,
    "medmnist": _read_medmnist,
    "har": _read_har,
    "cifar": _read_cifar,
    "tiny-imagenet": _read_tiny_imagenet,
    "scikit-learn": _read_scikit_learn,
}
