"""Divides a device's samples into training, validation and test sets.

Five sevenths train, and a seventh each is for validation and for testing. Except under `random`,
no sample that has trained is scored later, when the data has grown and a run starts from the last
run's model.
"""

import numpy as np
from numpy.typing import NDArray

from fedflock_common.config.seeds import derive_rng
from fedflock_common.data.datasets.samples import Indices, Labels
from fedflock_common.data.own_data.hashing import Hashes

TRAIN, VALIDATION, TEST = 0, 1, 2
_SEVENTHS = np.array([TRAIN, VALIDATION, TRAIN, TRAIN, TEST, TRAIN, TRAIN], np.int8)


def split_by_hash(hashes: Hashes) -> Indices:
    """Return each sample's set. Samples with the same hash are in the same set.

    A device with so few different hashes that a set is empty moves one of them there.
    """
    sets: Indices = _SEVENTHS[hashes % np.uint64(len(_SEVENTHS))]
    if len(sets) and TRAIN not in sets:
        sets[hashes == hashes.max()] = TRAIN
    # The lowest hash is taken, since in a grown file that is the same sample or a new one.
    spare = hashes[sets == TEST] if TEST in sets else hashes
    if VALIDATION not in sets and len(sets) and hashes.min() != hashes.max():
        sets[hashes == spare.min()] = VALIDATION
    return sets


def split_by_time(times: NDArray[np.float64]) -> Indices:
    """The newest samples are for testing, and those before them for validation.

    Samples of the same time are in the same set. A sample without a time trains.
    """
    sets, known = np.full(len(times), TRAIN), np.sort(times[~np.isnan(times)])
    if len(known):
        last_train, last_validation = (known[max(len(known) * n // 7 - 1, 0)] for n in (5, 6))
        if last_train == known[-1]:
            last_train = known[known < last_train].max(initial=known[0])
        sets[times > last_train] = VALIDATION
        if last_validation > last_train:
            sets[times > last_validation] = TEST
    return sets


def split_at_random(labels: Labels, seed: int) -> Indices:
    """The split of release 0.1.0: stratified by label, and drawn anew if the data changes."""
    order = derive_rng(seed, "hold back").permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    sets = np.empty(len(labels), np.int64)
    sets[order] = np.resize(_SEVENTHS, len(labels))
    return sets
