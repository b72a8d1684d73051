"""The suite's data: public datasets, divided among sites that differ in labels or in inputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from sklearn.datasets import load_svmlight_file, make_friedman1

from fedflock_common.data.datasets import load
from fedflock_common.data.datasets.partition import Partition, partition_indices
from fedflock_common.errors import InputError

Rng = np.random.Generator
Change = Callable[[NDArray], NDArray]

VALIDATION_ROWS, TEST_ROWS = 2000, 6000
GAS_BATCHES = (1, 2, 3, 4, 5, 6, 8, 9)


@dataclass(frozen=True)
class Rows:
    """Samples, with the number of the site that each comes from."""

    inputs: NDArray
    labels: NDArray
    sites: NDArray

    def __getitem__(self, chosen: NDArray | slice) -> "Rows":
        return Rows(self.inputs[chosen], self.labels[chosen], self.sites[chosen])


@dataclass(frozen=True)
class SiteData:
    """A fleet's training rows, and validation and test rows that are drawn from all its sites."""

    train: Rows
    validation: Rows
    test: Rows
    labels_differ: bool = False
    """The sites differ in their mix of classes alone, so any test row can stand for any site."""

    def test_weights(self) -> NDArray:
        """For each site, weights of the test rows that add up to 1 and stand for its own data."""
        sites = np.unique(self.train.sites)
        if self.labels_differ:
            in_test = np.bincount(self.test.labels)
            held = [self.train.labels[self.train.sites == site] for site in sites]
            mixes = np.array([np.bincount(labels, minlength=len(in_test)) for labels in held])
            weights = (mixes / in_test)[:, self.test.labels]
        else:
            weights = (self.test.sites == sites[:, None]).astype(float)
        return weights / weights.sum(1, keepdims=True)


@cache
def images(name: str, folder: Path, halved: bool = True) -> Rows:
    """A built-in dataset's training images. Halving their sides makes the suite much quicker."""
    train = load(name, folder, 0).train
    inputs = np.asarray(train.inputs)
    if halved:
        count, channels, height, width = inputs.shape
        blocks = inputs.reshape(count, channels, height // 2, 2, width // 2, 2)
        inputs = (blocks.sum((3, 5), dtype=np.uint16) // 4).astype(np.uint8)
    return Rows(inputs, train.labels, np.zeros(len(train), int))


@cache
def activities(folder: Path) -> Rows:
    """UCI HAR's windows, at half their rate. The sites are its 21 people."""
    har = load("har", folder, 0)
    people = np.unique(har.subjects, return_inverse=True)[1]
    return Rows(np.asarray(har.train.inputs)[:, :, ::2], har.train.labels, people)


@cache
def gas_sensors(folder: Path) -> Rows:
    """Sixteen gas sensors (Vergara et al. 2012). A site is a batch: some months of their drift."""
    paths = [folder / "gas-sensor-drift" / f"batch{number}.dat" for number in GAS_BATCHES]
    batches = [load_svmlight_file(_existing(path), n_features=128) for path in paths]
    return Rows(
        np.concatenate([inputs.toarray() for inputs, _ in batches]).astype(np.float32),
        np.concatenate([labels for _, labels in batches]).astype(int) - 1,
        np.repeat(np.arange(len(batches)), [len(labels) for _, labels in batches]),
    )


@cache
def housing(folder: Path) -> Rows:
    """California's districts (Pace and Barry 1997), from south to north."""
    table = np.genfromtxt(_existing(folder / "housing.csv"), delimiter=",", usecols=range(9))[1:]
    table = table[np.argsort(table[:, 1], kind="stable")]
    table[:, 3:7] = np.log(table[:, 3:7])  # counts of rooms and people have long tails
    return Rows(table[:, :8].astype(np.float32), table[:, 8] / 1e5, np.zeros(len(table), int))


def friedman(count: int, rng: Rng) -> Rows:
    """Friedman's first regression problem, sorted by its fourth input."""
    inputs, labels = make_friedman1(count, noise=1, random_state=int(rng.integers(2**31)))
    rows = Rows(inputs.astype(np.float32), labels, np.zeros(count, int))
    return rows[np.argsort(inputs[:, 3])]


def _existing(path: Path) -> Path:
    if not path.is_file():
        raise InputError(f"there is no file {path}; docs/speed.md says where to get it")
    return path


def by_label(rows: Rows, count: int, owners: Callable[[NDArray], NDArray], rng: Rng) -> SiteData:
    """Draw `count` training rows, and give each the site that `owners` returns for the labels."""
    rows = rows[rng.permutation(len(rows.labels))]
    held = VALIDATION_ROWS + TEST_ROWS
    train = rows[held : held + count]
    train = Rows(train.inputs, train.labels, owners(train.labels))
    return SiteData(train, rows[:VALIDATION_ROWS], rows[VALIDATION_ROWS:held], labels_differ=True)


def dirichlet(labels: NDArray, alpha: float, sites: int, rng: Rng) -> NDArray:
    """Each row's site under Dirichlet label skew. Every site gets at least ten rows."""
    parts = partition_indices(
        labels, None, Partition("dirichlet", alpha), sites, int(rng.integers(2**31))
    )
    owners = np.empty(len(labels), int)
    for site, part in enumerate(parts):
        owners[part] = site
    owners[: 10 * sites] = np.arange(10 * sites) % sites
    return owners


def rare_classes(labels: NDArray, rare: Sequence[int], holders: NDArray, rng: Rng) -> NDArray:
    """Dirichlet 0.5 label skew, in which only the sites marked in `holders` have `rare` classes."""
    owners, is_rare = dirichlet(labels, 0.5, len(holders), rng), np.isin(labels, rare)
    owners[is_rare] = rng.choice(np.flatnonzero(holders), is_rare.sum())
    return owners


def by_site(rows: Rows, rng: Rng, held_share: float = 0.4) -> SiteData:
    """Hold out the same share of every site's rows: a third for validation, the rest for test."""
    draws = rng.random(len(rows.labels)) / held_share
    return SiteData(rows[draws >= 1], rows[draws < 1 / 3], rows[(draws >= 1 / 3) & (draws < 1)])


def with_changes(rows: Rows, count: int, changes: Sequence[Change], rng: Rng) -> SiteData:
    """Deal out `count` rows evenly, and pass each site's inputs through its own change."""
    rows = rows[rng.permutation(len(rows.labels))[:count]]
    sites, inputs = np.arange(len(rows.labels)) % len(changes), rows.inputs.copy()
    for site, change in enumerate(changes):
        changed = change(inputs[sites == site].astype(np.float32))
        inputs[sites == site] = changed.clip(0, 255) if inputs.dtype == np.uint8 else changed
    return by_site(Rows(inputs, rows.labels, sites), rng)


def in_bands(rows: Rows, sites: int, rng: Rng) -> SiteData:
    """Cut sorted rows into one band a site. The largest site trains on 100 times the smallest's.

    Validation and test rows are spread evenly over the bands, so that small sites count too.
    """
    bands = np.arange(len(rows.labels)) * sites // len(rows.labels)
    data = by_site(Rows(rows.inputs, rows.labels, bands), rng, held_share=0.25)
    kept_shares = rng.permutation(np.geomspace(0.01, 1, sites))
    train = data.train[rng.random(len(data.train.labels)) < kept_shares[data.train.sites]]
    return SiteData(train, data.validation, data.test)


def rotated(degrees: float) -> Change:
    return lambda pictures: ndimage.rotate(pictures, degrees, (2, 3), reshape=False, order=1)


def lit(gain: float, offset: float, slope: float = 0.0) -> Change:
    """Other contrast and brightness, with light that grows by `slope` from left to right."""
    return lambda x: gain * x + offset + slope * np.linspace(0, 1, x.shape[-1])


def miscalibrated(channels: int, rng: Rng) -> Change:
    """A gain of 0.7 to 1.4 and an offset of about 0.2 standard deviations, for each channel."""
    gains, offsets = rng.uniform(0.7, 1.4, (channels, 1)), rng.normal(0, 0.2, (channels, 1))
    return lambda x: gains * x + offsets * x.std((0, 2))[:, None]
