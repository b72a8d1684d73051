"""Clusters of equal size, from label histograms (Luo et al., Algorithm 1 and Eqs. 19 to 26)."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from fedflock_common.config.seeds import derive_rng
from fedflock_common.errors import InputError

Labels = Mapping[str, Mapping[str, Sequence[int]]]
"""Samples in each class, by device and task.

A task for which the device has no data is absent. An empty sequence is a withheld histogram.
"""
Floats = NDArray[np.float64]
Indices = NDArray[np.intp]

# `similar` holds a distance for every pair of devices: 200 MB at this size.
MAX_SIMILAR_DEVICES = 5000
# These bound the time that `representative` takes. Small fleets reach a local optimum sooner.
_SWAP_TURNS = 6000
_SWAP_PARTNERS = 128


def form_clusters(
    labels: Labels, count: int, method: Literal["similar", "representative"]
) -> dict[str, int]:
    """Number each device's cluster, from 0. Sizes differ by at most one."""
    devices = sorted(labels)
    if not 1 <= count <= len(devices):
        raise InputError(f"cannot form {count} clusters from {len(devices)} devices")
    if count in (1, len(devices)):
        return {device: i % count for i, device in enumerate(devices)}
    cluster = _similar if method == "similar" else _representative
    return dict(zip(devices, cluster(labels, devices, count).tolist(), strict=True))


def place_newcomer(labels: Labels, clusters: Mapping[str, int], count: int, device: str) -> int:
    """Of the smallest clusters, the one whose devices are on average nearest to `device`."""
    others = sorted(clusters.keys() - {device})
    homes = np.array([clusters[other] for other in others], dtype=np.intp)
    sizes = np.bincount(homes, minlength=count)[:count]
    smallest = np.flatnonzero(sizes == sizes.min())
    if len(smallest) == 1 or sizes.min() == 0:
        return int(smallest[0])
    profiles = _profiles(labels, [device, *others])
    distances = np.abs(profiles[1:] - profiles[0]).sum(axis=1)
    return int(smallest[np.bincount(homes, distances)[smallest].argmin()])


def label_distance(labels: Labels, task: str, devices: Collection[str]) -> float:
    """Eq. 23: how far these devices' pooled labels are from everyone's, from 0 to 2.

    It is 0 when none of them shows a histogram.
    """
    everyone, wanted = sorted(labels), set(devices)
    counts = stack([labels[device].get(task, ()) for device in everyone])
    pooled = counts[[i for i, device in enumerate(everyone) if device in wanted]].sum(axis=0)
    if not pooled.any():
        return 0.0
    return float(np.abs(shares(pooled) - shares(counts.sum(axis=0))).sum())


def stack(histograms: Sequence[Sequence[int]]) -> Floats:
    """A row for each histogram, padded with zeros. A withheld one is all zeros."""
    counts = np.zeros((len(histograms), max(map(len, histograms), default=0)))
    for row, histogram in zip(counts, histograms, strict=True):
        row[: len(histogram)] = histogram
    return counts


def shares(counts: Floats) -> Floats:
    """Histograms as distributions. Zeros stay zeros."""
    distributions: Floats = counts / np.maximum(counts.sum(axis=-1, keepdims=True), 1)
    return distributions


def agglomerate(distances: Floats, count: int) -> Indices:
    """Exactly `count` groups by average linkage, numbered by falling size, then by first row."""
    from scipy.cluster.hierarchy import linkage
    from scipy.spatial.distance import squareform

    size = len(distances)
    groups = {row: [row] for row in range(size)}
    if count < size:
        # scipy's fcluster gives too few groups when distances tie, and its cut_tree is slow.
        merges = linkage(squareform(distances, checks=False), "average")[: size - count, :2]
        for step, (left, right) in enumerate(merges.astype(int).tolist()):
            groups[size + step] = groups.pop(left) + groups.pop(right)
    homes = np.empty(size, dtype=np.intp)
    for number, rows in enumerate(sorted(groups.values(), key=lambda g: (-len(g), min(g)))):
        homes[rows] = number
    return homes


def _by_task(labels: Labels, devices: Sequence[str]) -> list[tuple[Floats, NDArray[np.bool_]]]:
    """For each task, the devices' histograms and which of the devices hold data."""
    held = [labels.get(device, {}) for device in devices]
    return [
        (
            stack([tasks.get(task, ()) for tasks in held]),
            np.array([task in tasks for tasks in held]),
        )
        for task in sorted({task for tasks in held for task in tasks})
    ]


def _profiles(labels: Labels, devices: Sequence[str]) -> Floats:
    """A row for each device: its distribution in each task, with a bin for having no data."""
    blocks = [np.zeros((len(devices), 1))]
    for counts, holds in _by_task(labels, devices):
        # One who withholds is taken to be like the fleet as a whole.
        counts[holds & ~counts.any(axis=1)] = counts.sum(axis=0)
        classes = shares(counts) if counts.any() else holds[:, None].astype(np.float64)
        blocks += [classes, (~holds)[:, None].astype(np.float64)]
    return np.hstack(blocks)


def _similar(labels: Labels, devices: Sequence[str], count: int) -> Indices:
    """Algorithm 1: group by distance, then move the devices that it costs least to move."""
    from scipy.spatial.distance import pdist, squareform

    if len(devices) > MAX_SIMILAR_DEVICES:
        raise InputError(
            f"'similar' clustering takes at most {MAX_SIMILAR_DEVICES} devices, not "
            f"{len(devices)}; use 'representative'"
        )
    distances = squareform(pdist(_profiles(labels, devices), "cityblock"))
    homes = agglomerate(distances, count)
    targets = len(devices) // count + (np.arange(count) < len(devices) % count)
    excess = np.bincount(homes) - targets
    # From each device to all of a cluster's. Kept up to date, it makes a new medoid cheap.
    totals = np.array([distances[homes == cluster].sum(axis=0) for cluster in range(count)])

    def medoid(cluster: int) -> int:
        # Rounded, so that true ties go by id and not by the order of additions.
        return int(np.where(homes == cluster, totals[cluster].round(9), np.inf).argmin())

    medoids = np.array([medoid(cluster) for cluster in range(count)])
    while excess.any():
        movers, short = np.flatnonzero(excess[homes] > 0), np.flatnonzero(excess < 0)
        costs = (
            distances[np.ix_(medoids[short], movers)] - distances[medoids[homes[movers]], movers]
        )
        row, column = divmod(int(costs.argmin()), len(movers))
        mover = movers[column]
        source, homes[mover] = homes[mover], short[row]
        for cluster, change in ((source, -1), (short[row], 1)):
            excess[cluster] += change
            totals[cluster] += change * distances[mover]
            medoids[cluster] = medoid(cluster)
    return homes


def _representative(labels: Labels, devices: Sequence[str], count: int) -> Indices:
    """Deal the devices out, then swap pairs for as long as that lowers Eq. 26.

    Call a device's histogram, less what it would be under the fleet's distribution, its surplus.
    Eq. 26 is the L1 norm of a cluster's summed surplus, summed over clusters, over all samples.
    """
    size = len(devices)
    tasks = _by_task(labels, devices)
    if not tasks:
        return np.arange(size) % count
    surplus = np.hstack([c - np.outer(c.sum(axis=1), shares(c.sum(axis=0))) for c, _ in tasks])
    holds = np.array([held for _, held in tasks], dtype=np.intp).T
    homes = np.empty(size, dtype=np.intp)
    # Dealing in order of the tasks held, the rarest first, spreads their holders.
    homes[np.lexsort(holds.T[np.argsort(-holds.sum(axis=0), kind="stable")])] = np.arange(size)
    homes %= count
    sums = np.array([surplus[homes == cluster].sum(axis=0) for cluster in range(count)])
    holders = np.array([holds[homes == cluster].sum(axis=0) for cluster in range(count)])
    rng = derive_rng("representative")
    last_swap = 0
    for turn in range(_SWAP_TURNS):
        if turn - last_swap > size:
            break
        one = turn % size
        others = rng.permutation(np.flatnonzero(homes != homes[one]))[:_SWAP_PARTNERS]
        here, there = homes[one], homes[others]
        moved, handed = surplus[others] - surplus[one], holds[others] - holds[one]
        norms = np.abs(sums).sum(axis=1)
        gains = norms[here] - np.abs(sums[here] + moved).sum(axis=1)
        gains += norms[there] - np.abs(sums[there] - moved).sum(axis=1)
        # A cluster without data adds nothing to Eq. 26, but could not serve the task.
        emptied = (holders[here] + handed == 0) & (handed < 0)
        emptied |= (holders[there] - handed == 0) & (handed > 0)
        gains[emptied.any(axis=1)] = 0
        if gains[pick := gains.argmax()] > 1e-6:
            for cluster, sign in ((here, 1), (there[pick], -1)):
                sums[cluster] += sign * moved[pick]
                holders[cluster] += sign * handed[pick]
            homes[one], homes[others[pick]] = there[pick], here
            last_swap = turn
    return homes
