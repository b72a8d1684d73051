import numpy as np
import pytest
from pydantic import TypeAdapter, ValidationError

from fedflock_common.data.datasets import Dataset, Samples, Scaling
from fedflock_common.data.datasets.partition import Partition, partition
from fedflock_common.errors import InputError

PARTITION = TypeAdapter(Partition)
KINDS = [
    Partition("iid"),
    Partition("natural"),
    *(Partition("dirichlet", alpha) for alpha in (0.001, 0.01, 0.3, 1e6)),
    *(Partition("balanced_dirichlet", alpha) for alpha in (0.001, 0.3, 1e6)),
]


def dataset(count, classes=10, subjects=7):
    inputs = np.zeros((count, 1), np.float32)
    samples = Samples(inputs, np.arange(count) % classes, Scaling.fit(inputs))
    return Dataset(samples, samples, samples, np.arange(count) % subjects if subjects else None)


def histograms(data, parts):
    return np.array([np.bincount(data.train.labels[part], minlength=10) for part in parts])


@pytest.mark.parametrize("how", KINDS, ids=str)
@pytest.mark.parametrize(("count", "devices"), [(1, 1), (1, 4), (5, 50), (500, 3), (500, 100)])
def test_every_sample_goes_to_exactly_one_device(how, count, devices):
    for seed in range(5):
        parts = partition(dataset(count), how, devices, seed)
        assert len(parts) == devices
        assert sorted(np.concatenate(parts)) == list(range(count))


@pytest.mark.parametrize("alpha", [0.001, 0.3, 1e6])
@pytest.mark.parametrize(("count", "devices"), [(1, 1), (1, 4), (5, 50), (500, 3), (599, 100)])
def test_equal_parts_have_one_size_and_share_no_sample(alpha, count, devices):
    for seed in range(5):
        parts = partition(dataset(count), Partition("equal_dirichlet", alpha), devices, seed)
        holders, size = min(count, devices), max(1, count // devices)
        assert sorted(map(len, parts)) == [0] * (devices - holders) + [size] * holders
        assert len(set(np.concatenate(parts))) == sum(map(len, parts)) == holders * size


@pytest.mark.parametrize("alpha", [0.1, 0.3, 3])
def test_equal_parts_are_about_as_skewed_as_dirichlets(alpha):
    data, how = dataset(20_000), PARTITION.validate_python({"Equal_Dirichlet": alpha})
    largest = histograms(data, partition(data, how, 100, 0)).max(axis=1) / 200
    expected = np.random.default_rng(0).dirichlet([alpha] * 10, 5000).max(axis=1)
    assert largest.mean() == pytest.approx(expected.mean(), rel=0.1)
    assert PARTITION.dump_python(how) == {"equal_dirichlet": alpha}


@pytest.mark.parametrize("how", [*KINDS, Partition("equal_dirichlet", 0.3)], ids=str)
def test_the_same_seed_gives_the_same_partition(how):
    first, again, other = (partition(dataset(200), how, 5, seed) for seed in (1, 1, 2))
    np.testing.assert_equal(first, again)
    assert not all(map(np.array_equal, first, other))


def test_iid_shards_are_equal_and_alike():
    data = dataset(20_003)
    counts = histograms(data, partition(data, Partition("iid"), 10, seed=0))
    assert set(counts.sum(axis=1)) == {2000, 2001}
    assert counts == pytest.approx(200, abs=50)


@pytest.mark.parametrize("alpha", [0.01, 0.3, 10])
def test_a_classs_shares_are_as_concentrated_as_dirichlets(alpha):
    data, devices = dataset(10_000), 20
    how = Partition("dirichlet", alpha)
    shares = np.hstack([histograms(data, partition(data, how, devices, s)) for s in range(20)])
    expected = (alpha + 1) / (devices * alpha + 1)  # of the sum of the squared shares
    assert ((shares / 1000) ** 2).sum(axis=0).mean() == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize(("kind", "stops"), [("Balanced_Dirichlet", True), ("dirichlet", False)])
def test_a_balanced_part_takes_no_further_class_once_it_is_above_the_mean_size(kind, stops):
    data, how = dataset(20_000), PARTITION.validate_python({kind: 0.3})
    counts = histograms(data, partition(data, how, 100, 0))
    full = counts.cumsum(axis=1) - counts > 200
    assert full.sum() > 100
    assert (counts[full].sum() == 0) == stops
    assert (counts[~full] > 0).mean() > 0.7


def test_an_extreme_dirichlet_leaves_devices_empty_and_favours_none():
    how = Partition("dirichlet", 0.01)
    sizes = np.array([list(map(len, partition(dataset(100), how, 20, s))) for s in range(200)])
    assert (sizes == 0).any(axis=1).all()
    assert sizes.mean(axis=0) == pytest.approx(5, abs=2)


@pytest.mark.parametrize(("devices", "held"), [(3, [2, 2, 3]), (7, [1] * 7), (10, [1] * 10)])
def test_natural_shards_hold_whole_subjects_or_part_of_one(devices, held):
    data = dataset(700)
    parts = partition(data, Partition("natural"), devices, seed=0)
    assert sorted(len(set(data.subjects[part])) for part in parts) == held


def test_impossible_partitions_are_refused():
    with pytest.raises(InputError, match="names no subjects"):
        partition(dataset(10, subjects=0), Partition("natural"), 2, seed=0)
    with pytest.raises(InputError, match="at least one device"):
        partition(dataset(10), Partition("iid"), 0, seed=0)


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("iid", "iid"),
        ("IID", "iid"),
        ("Natural", "natural"),
        ({"dirichlet": 1}, {"dirichlet": 1.0}),
        ({"Dirichlet": 0.3}, {"dirichlet": 0.3}),
        ({"DIRICHLET": "1e-2"}, {"dirichlet": 0.01}),
    ],
)
def test_a_partition_is_read_in_any_letter_case(typed, clean):
    assert PARTITION.dump_python(PARTITION.validate_python(typed)) == clean


@pytest.mark.parametrize(
    ("typed", "message"),
    [
        *(
            (value, "expected iid, natural or a mapping")
            for value in ("dirichlet", 0.3, None, {}, {"dirichlet": 1, "alpha": 2})
        ),
        *(({"dirichlet": value}, "expected iid") for value in (True, None, "0,3", [0.3])),
        *(({"dirichlet": value}, "from 0.001 to") for value in (0, -1, "nan", 1e9)),
    ],
)
def test_a_bad_partition_is_explained(typed, message):
    with pytest.raises(ValidationError, match=message):
        PARTITION.validate_python(typed)
