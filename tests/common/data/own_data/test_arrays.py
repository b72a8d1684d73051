"""Sources that are arrays already: .npz files and torch Datasets."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from fedflock_common.data.datasets import load
from fedflock_common.data.own_data import limits
from fedflock_common.errors import InputError
from tests.common.data.own_data.reading import agreed, opened, read, read_with, written

X = np.arange(24.0).reshape(4, 2, 3)
NAMES = ["sit", "walk", "walk", "sit"]


def saved(folder, **arrays):
    np.savez_compressed(folder / "a.npz", **arrays)
    return folder / "a.npz"


@pytest.mark.parametrize(
    ("arrays", "rules"),
    [
        ({"x": X, "y": NAMES}, {}),
        ({"X": X.astype(">i2"), "Labels": np.array(NAMES, "S")[:, None]}, {}),
        ({"arr_0": X, "arr_1": NAMES}, {}),
        ({"image": X, "mask": X, "label": NAMES}, {}),
        ({"X_train": X, "y_train": NAMES, "X_test": X[:1], "y_test": NAMES[:1]}, {}),
        ({"x_train": X, "y_train": NAMES}, {"label": "y_train"}),
        ({"val_images": X[:1], "val_labels": [0], "train_images": X, "train_labels": NAMES}, {}),
        ({"windows": X, "activity": NAMES}, {"label": "Activity"}),
        ({"x": X, "y": [1, 0, 0, 1], "classes": ["walk", "sit"]}, {}),
        ({"x": X, "y": np.eye(2)[[0, 1, 1, 0]], "class_names": ["sit", "walk"]}, {}),
        ({"x": X.reshape(4, 6), "y": NAMES}, {"shape": [2, 3]}),
        ({"x": X.transpose(0, 2, 1), "y": NAMES}, {"shape": [2, 3]}),
        ({"x": X.reshape(4, 6), "y": NAMES, "columns": list("fedcba")}, {"shape": [2, 3]}),
    ],
)
def test_an_npz_reads_the_same_however_it_was_saved(tmp_path, arrays, rules):
    data = read(saved(tmp_path, **arrays), **rules)
    assert (data.raw.tolist(), data.names) == (X.tolist(), NAMES)
    assert data.layout.mean == (10, 13)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X}, "no array of labels 'y'; it has 'x'"),
        ({"a": X, "b": X, "y": NAMES}, "name the array of samples x"),
        ({"x": X, "y": NAMES[:3]}, "4 samples, but 3 values in y"),
        ({"x": X[:0], "y": []}, "must hold from 1 to"),
        ({"x": X, "y": X}, "one number or name for each sample"),
        ({"x": X.astype(str), "y": NAMES}, "not numbers"),
        ({"x": np.where(X == 7, np.inf, X), "y": NAMES}, r"inf at \[1, 0, 1\]"),
        ({"x": X, "y": [1, 2, 2, 1], "classes": ["a", "b"]}, "label 2 is not a position"),
        ({"x": np.ones((1, 10_001)), "y": [1]}, "10,000 channels"),
    ],
)
def test_what_is_wrong_with_an_npz_is_named(tmp_path, arrays, message):
    with pytest.raises(InputError, match=f"a.npz.*{message}"):
        read(saved(tmp_path, **arrays))


def test_a_shape_never_shuffles_values(tmp_path):
    with pytest.raises(InputError, match="size 2x6, but the task takes 3x4"):
        opened(saved(tmp_path, x=X.reshape(2, 2, 6), y=[0, 1]), shape=[3, 4])


def test_an_npz_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    with pytest.raises(InputError, match="Python objects, which are never loaded"):
        opened(saved(tmp_path, x=X, y=np.array([Marker()] * 4)))
    assert not (tmp_path / "ran").exists()


def test_a_damaged_or_oversized_npz_is_refused(tmp_path, monkeypatch):
    whole = saved(tmp_path, x=np.zeros((4, 5000)), y=NAMES).read_bytes()
    for size in range(0, len(whole), 37):
        with pytest.raises(InputError, match=r"cannot read .*b\.npz"):
            opened(written(tmp_path / "b.npz", whole[:size]))
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", 10 * len(whole))
    with pytest.raises(InputError, match="its content is larger than"):
        opened(tmp_path / "a.npz")


@pytest.mark.slow
def test_an_npz_needs_only_the_base_install_and_no_torch(tmp_path):
    saved(tmp_path, x=X, y=NAMES)
    program = """
import pathlib, sys
sys.modules.update(dict.fromkeys(["torch", "PIL", "clevercsv", "charset_normalizer", "sklearn"]))
from fedflock_common.data.own_data import OwnData, negotiate_layout, open_source, wire
source = open_source("a.npz", pathlib.Path(), OwnData(), False)
print(source.samples(negotiate_layout(OwnData(), False, {"a": source.describe()}, None)).shape)
"""
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path) == b"(2, 3)\n"


DATASETS = """
import torch
from torch.utils.data import TensorDataset

X = torch.arange(24.0).reshape(4, 2, 3)

def named():
    dataset = TensorDataset(X, torch.tensor([1, 0, 0, 1]))
    dataset.classes = ["walk", "sit"]
    return dataset

def measured(): return TensorDataset(X, torch.tensor([[1.0], [3.0], [1.0], [3.0]]))
def broken(): raise KeyError("sensor")
def stream(): return iter(X)
def unlabelled(): return TensorDataset(X)
def ragged(): return [(X[0], 0), (X[1, :1], 1)]
"""


def test_a_function_gives_a_dataset(tmp_path):
    written(tmp_path / "data.py", DATASETS)
    data = read(tmp_path / "data.py:named")
    assert (data.raw.tolist(), data.names, data.layout.mean) == (X.tolist(), NAMES, (10, 13))
    assert read(tmp_path / "data.py:measured", regression=True).labels.tolist() == [-1, 1, -1, 1]
    for name, message in {
        "broken": "raised KeyError: 'sensor'",
        "stream": "must return a Dataset that has a length",
        "unlabelled": r"sample 0, is not an \(input, label\) pair",
        "ragged": "sample 1, has size 1x3, but the first has 2x3",
        "namd": "did you mean 'named'",
    }.items():
        with pytest.raises(InputError, match=message):
            opened(tmp_path / f"data.py:{name}")


@pytest.mark.parametrize("suffix", ["npz", "csv"])
@pytest.mark.slow
def test_har_works_as_each_persons_own_file(tmp_path, suffix):
    folder = Path(os.environ.get("FEDFLOCK_DATA", tmp_path))
    if not (folder / "UCI HAR Dataset").exists():
        pytest.skip("set FEDFLOCK_DATA to a folder that holds UCI HAR")
    har = load("har", folder, seed=0)
    rules = {"label": "activity", "shape": [9, 128]}
    header = ",".join(f"{sensor}_{step}" for sensor in "ihgfedcba" for step in range(128))
    people = [har.train.subset(np.flatnonzero(har.subjects == n)[::4]) for n in (1, 3, 5)]
    paths = [tmp_path / f"{number}.{suffix}" for number in range(3)]
    for person, path in zip(people, paths, strict=True):
        if suffix == "npz":
            np.savez(path, x=person.inputs, activity=person.labels + 1)
        else:
            rows = np.column_stack([person.inputs.reshape(len(person), -1), person.labels + 1])
            np.savetxt(path, rows, "%.9g", ",", header=f"{header},activity", comments="")
    sources = [opened(path, **rules) for path in paths]
    layout = agreed(sources, **rules)
    pooled = np.concatenate([person.inputs for person in people], dtype=float)
    assert layout.mean == pytest.approx(pooled.mean((0, 2)), abs=1e-7)
    assert layout.deviation == pytest.approx(pooled.std((0, 2)))
    for person, source in zip(people, sources, strict=True):
        data = read_with(source, layout)
        assert np.array_equal(data.raw, person.inputs)
        assert np.array_equal(data.labels, person.labels)
