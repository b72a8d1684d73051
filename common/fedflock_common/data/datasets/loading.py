"""From a dataset's name to its training, validation and test samples."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from fedflock_common.config.seeds import derive_rng
from fedflock_common.config.settings import unknown
from fedflock_common.data.datasets.catalog import DATASETS
from fedflock_common.data.datasets.download import fill_folder
from fedflock_common.data.datasets.readers import READERS, Part, Parts
from fedflock_common.data.datasets.samples import Dataset, Samples, Scaling
from fedflock_common.errors import InputError, require_extra

_MAX_VALIDATION = 5000


def default_folder() -> Path:
    """FEDFLOCK_DATA, else fedflock/data in the user's cache folder."""
    if named := os.environ.get("FEDFLOCK_DATA"):
        return Path(named).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fedflock" / "data"


def data_folder(named: Path | str | None) -> Path:
    return Path(named).expanduser() if named else default_folder()


def fetch(name: str, folder: Path) -> None:
    """Make sure that the dataset's files are in `folder`, downloading those that are not."""
    if name not in DATASETS:
        raise InputError(unknown("dataset", name, DATASETS))
    if DATASETS[name].layout == "scikit-learn":
        require_extra("datasets", "sklearn")
    else:
        fill_folder(name, DATASETS[name], folder)


def load(name: str, folder: Path, seed: int) -> Dataset:
    """The dataset, split and scaled alike in every process that is given the same seed."""
    fetch(name, folder)
    info = DATASETS[name]
    root = _scikit_learn_folder() if info.layout == "scikit-learn" else folder
    parts = READERS[info.layout](info, [root / file for file in info.files])
    rng = derive_rng(seed, "split", name)
    if "test" not in parts:
        parts = _split_in_three(parts["train"], rng)
    elif "validation" not in parts:
        parts |= _hold_out_validation(parts["train"], rng)
    scaling = Scaling.fit(parts["train"].inputs)
    samples = {key: Samples(part.inputs, part.labels, scaling) for key, part in parts.items()}
    names = (root / info.files[0]).read_text().split() if info.layout == "tiny-imagenet" else []
    return Dataset(**samples, subjects=parts["train"].subjects, classes=tuple(sorted(names)))


def _scikit_learn_folder() -> Path:
    """Found without importing scikit-learn, which would cost every device over a second."""
    spec = find_spec("sklearn")
    assert spec and spec.origin  # fetch has checked
    return Path(spec.origin).parent / "datasets" / "data"


def _hold_out_validation(whole: Part, rng: np.random.Generator) -> Parts:
    order = rng.permutation(len(whole.labels))
    held = min(-(-len(order) // 10), _MAX_VALIDATION)
    return {
        "validation": whole.take(np.sort(order[:held])),
        "train": whole.take(np.sort(order[held:])),
    }


def _split_in_three(whole: Part, rng: np.random.Generator) -> Parts:
    """60%, 20% and 20% of every class: shuffle, group by class, and deal in fives."""
    order = rng.permutation(len(whole.labels))
    order = order[np.argsort(whole.labels[order], kind="stable")]
    hand = np.arange(len(order)) % 5
    chosen = {"train": hand % 2 == 0, "validation": hand == 1, "test": hand == 3}
    return {name: whole.take(np.sort(order[mask])) for name, mask in chosen.items()}
