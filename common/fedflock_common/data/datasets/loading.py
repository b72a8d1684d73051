"""Loads a built-in dataset by name, as scaled training, validation and test samples."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedflock_common.config.seeds import derive_rng
from fedflock_common.config.settings import unknown
from fedflock_common.data.datasets.catalog import DATASETS, DatasetInfo
from fedflock_common.data.datasets.download import download_missing
from fedflock_common.data.datasets.readers import Splits, unreadable
from fedflock_common.data.datasets.samples import Dataset, Samples, Scaling
from fedflock_common.errors import InputError, require_extra


def default_folder() -> Path:
    """FEDFLOCK_DATA if it is set, and otherwise fedflock/data in the user's cache folder."""
    if named := os.environ.get("FEDFLOCK_DATA"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedflock" / "data"


def data_folder(named: Path | str | None = None) -> Path:
    return Path(named).expanduser() if named else default_folder()


def fetch(name: str, folder: Path) -> list[Path]:
    """Return the dataset's files, after downloading those that `folder` lacks."""
    if name not in DATASETS:
        raise InputError(unknown("dataset", name, DATASETS))
    if DATASETS[name].downloads:
        download_missing(name, folder)
    else:
        require_extra("datasets", "sklearn")
        spec = find_spec("sklearn")  # finds the package without importing it
        assert spec and spec.origin
        folder = Path(spec.origin).parent / "datasets" / "data"
    return [folder / file for file in DATASETS[name].files]


def load(name: str, folder: Path, seed: int) -> Dataset:
    """Every process that is given the same seed gets the same splits and the same scaling."""
    paths = fetch(name, folder)
    try:
        splits, classes = DATASETS[name].read(name, paths)
        _check(DATASETS[name], splits)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise unreadable(Path(os.path.commonpath(paths)), error) from error
    splits |= _missing_splits(splits, derive_rng(seed, "split", name))
    inputs, _, *subjects = splits["train"]
    scaling = Scaling.fit(inputs)
    samples = {key: Samples(x, y.astype(np.int64), scaling) for key, (x, y, *_) in splits.items()}
    return Dataset(**samples, subjects=subjects[0] if subjects else None, classes=tuple(classes))


def _check(info: DatasetInfo, splits: Splits) -> None:
    for inputs, labels, *subjects in splits.values():
        if inputs.shape[1:] != info.shape:
            raise ValueError(f"its samples have shape {inputs.shape[1:]}, not {info.shape}")
        for values in (labels, *subjects):
            if values.shape != (len(inputs),) or not len(inputs):
                raise ValueError(f"{values.size} labels for {len(inputs)} samples")
        if labels.min() < 0 or labels.max() >= info.classes:
            raise ValueError(f"its labels are not those of {info.classes} classes")


def _missing_splits(splits: Splits, rng: np.random.Generator) -> Splits:
    """Divide the training samples to make the splits that the publisher did not."""
    if "validation" in splits:
        return {}
    labels = splits["train"][1]
    order = rng.permutation(len(labels))
    if "test" in splits:  # hold out a tenth for validation, but at most 5,000 samples
        size = min(-(-len(order) // 10), 5000)
        chosen = {"validation": order[:size], "train": order[size:]}
    else:  # a stratified split of 60%, 20% and 20%
        order = order[np.argsort(labels[order], kind="stable")]
        is_train = np.arange(len(order)) % 5 % 2 == 0
        chosen = {"train": order[is_train], "validation": order[1::5], "test": order[3::5]}
    return {key: [a[np.sort(rows)] for a in splits["train"]] for key, rows in chosen.items()}
