"""Partitions one dataset's training samples among the devices of an emulated fleet."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic_core import core_schema

from fedflock_common.config.seeds import derive_rng
from fedflock_common.data.datasets.samples import Dataset, Indices
from fedflock_common.errors import InputError

DirichletKind = Literal["dirichlet", "balanced_dirichlet", "equal_dirichlet"]
DIRICHLET_KINDS: tuple[DirichletKind, ...] = get_args(DirichletKind)
_SINKHORN_STEPS = 100


@dataclass(frozen=True)
class Partition:
    """How samples are divided among devices: evenly, by subject, or with skewed classes."""

    kind: Literal["iid", "natural"] | DirichletKind = "iid"
    alpha: float | None = None
    """The Dirichlet concentration. The smaller it is, the fewer classes a device holds."""

    def __post_init__(self) -> None:
        if self.kind not in DIRICHLET_KINDS:
            if self.kind not in ("iid", "natural") or self.alpha is not None:
                raise _not_a_partition(self)
        elif self.alpha is None or not 0.001 <= self.alpha <= 1_000_000:
            raise ValueError(f"{self.kind} must be from 0.001 to 1000000, not {self.alpha}")

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: object) -> core_schema.CoreSchema:
        serializer = core_schema.plain_serializer_function_ser_schema(
            lambda how: how.kind if how.alpha is None else {how.kind: how.alpha}
        )
        return core_schema.no_info_plain_validator_function(_parse, serialization=serializer)


def _not_a_partition(value: object) -> ValueError:
    return ValueError(f"expected iid, natural or a mapping like {{dirichlet: 0.3}}, not {value!r}")


def _parse(value: object) -> Partition:
    match value:
        case Partition():
            return value
        case str() if (kind := value.lower()) in ("iid", "natural"):
            return Partition("iid" if kind == "iid" else "natural")
        case Mapping() if len(value) == 1 and (kind := str(*value).lower()) in DIRICHLET_KINDS:
            try:
                alpha = float(str(*value.values()))  # YAML reads 1e-2 as a string.
            except ValueError:
                raise _not_a_partition(value) from None
            return Partition(kind, alpha)
    raise _not_a_partition(value)


def partition(dataset: Dataset, how: Partition, devices: int, seed: int) -> list[Indices]:
    """Each device's indices into `dataset.train`. A device may get no samples."""
    return partition_indices(dataset.train.labels, dataset.subjects, how, devices, seed)


def partition_indices(
    labels: Indices, subjects: Indices | None, how: Partition, devices: int, seed: int
) -> list[Indices]:
    if devices < 1:
        raise InputError(f"a partition needs at least one device, not {devices}")
    rng = derive_rng(seed, "partition")
    if how.alpha is not None:
        if how.kind == "equal_dirichlet":
            owners = _by_equal_dirichlet(labels, how.alpha, devices, rng)
        else:
            most = len(labels) / devices if how.kind == "balanced_dirichlet" else len(labels)
            owners = _by_dirichlet(labels, how.alpha, devices, most, rng)
    elif how.kind == "iid":
        owners = rng.permutation(len(labels)) % devices
    elif subjects is not None:
        owners = _by_subject(subjects, devices, rng)
    else:
        raise InputError(
            "partition: natural divides samples by subject, and this dataset names no subjects; "
            "use iid or {dirichlet: 0.3}"
        )
    return [np.flatnonzero(owners == device) for device in range(devices)]


def _by_dirichlet(
    labels: Indices, alpha: float, devices: int, most: float, rng: np.random.Generator
) -> Indices:
    """Each class is divided in proportions drawn from Dirichlet(alpha) over the devices.

    A device that already holds more than `most` samples gets none of the later classes.
    """
    owners, held = np.empty(len(labels), np.int64), np.zeros(devices, np.int64)
    for label in np.unique(labels):
        members = rng.permutation(np.flatnonzero(labels == label))
        takers = np.flatnonzero(held <= most)
        owners[members] = takers[_owners(rng.dirichlet(np.full(len(takers), alpha)), len(members))]
        held += np.bincount(owners[members], minlength=devices)
    return owners


def _by_equal_dirichlet(
    labels: Indices, alpha: float, devices: int, rng: np.random.Generator
) -> Indices:
    """Dirichlet proportions, rescaled until all devices hold as many samples (Sinkhorn)."""
    classes, counts = np.unique(labels, return_counts=True)
    shares = rng.dirichlet(np.full(devices, alpha), len(classes)) + 1e-100
    for _ in range(_SINKHORN_STEPS if len(classes) else 0):
        shares /= (counts[:, None] * shares).sum(axis=0)
        shares /= shares.sum(axis=1, keepdims=True)
    owners = np.empty(len(labels), np.int64)
    for label, proportions in zip(classes, shares, strict=True):
        members = rng.permutation(np.flatnonzero(labels == label))
        owners[members] = _owners(proportions, len(members))
    return _equalised(owners, devices, rng)


def _owners(shares: NDArray[np.float64], samples: int) -> Indices:
    cuts = np.rint(np.cumsum(shares)[:-1] * samples)
    return np.searchsorted(cuts, np.arange(samples), side="right")


def _equalised(owners: Indices, devices: int, rng: np.random.Generator) -> Indices:
    """Move random samples from larger parts to smaller ones. The remainder gets the owner -1."""
    size, held = max(1, len(owners) // devices), np.bincount(owners, minlength=devices)
    by_owner = np.lexsort((rng.permutation(len(owners)), owners))
    places = np.arange(len(owners)) - np.repeat(np.cumsum(held) - held, held)
    spare = rng.permutation(by_owner[places >= size])
    takers = np.repeat(np.arange(devices), np.maximum(size - held, 0))[: len(spare)]
    owners[spare] = -1
    owners[spare[: len(takers)]] = takers
    return owners


def _by_subject(subjects: Indices, devices: int, rng: np.random.Generator) -> Indices:
    """Assign subjects round-robin. If there are more devices, several share one subject."""
    people = rng.permutation(np.unique(subjects))
    owners = np.empty(len(subjects), np.int64)
    for turn, person in enumerate(people):
        members = rng.permutation(np.flatnonzero(subjects == person))
        holders = np.arange(turn % devices, devices, len(people))
        owners[members] = np.resize(holders, len(members))
    return owners
