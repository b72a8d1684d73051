"""A device in other units is found, and a device that is merely unlike the rest is not."""

import re

import numpy as np
import pytest
from sklearn import datasets

from fedflock_common.data.own_data import wire
from fedflock_common.data.own_data.units import UnitProfile, other_units
from tests.common.data.own_data.reading import agreed, opened

COLUMNS = ["heat", "shake", "rpm", "tilt"]
CENTRES = np.array([(20, 0.1, 1000, 0), (60, 0.1, 1000, 0), (20, 5, 3000, 0)])
SPREADS = np.array([(3, 0.02, 20, 1), (3, 0.02, 20, 1), (3, 1, 300, 25)])


def site(seed, rows=150, classes=(0, 1, 2)):
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, rows)
    return rng.normal(CENTRES[labels], SPREADS[labels]), labels


@pytest.fixture
def blamed(tmp_path):
    def blamed(sites, regression=False, columns=COLUMNS, released=False):
        sources = []
        for x, y in sites:
            np.savez(tmp_path / "a.npz", x=x, y=y, **({"columns": columns} if columns else {}))
            sources.append(opened(tmp_path / "a.npz", regression))
        layout, profiles = agreed(sources, regression), []
        for source in sources:
            message = wire.write_description(source.describe())
            if released:
                message.ClearField("by_class")
            profiles.append(UnitProfile.of(wire.read_description(message), layout))
        causes = (other_units(p, [q for q in profiles if q is not p], layout) for p in profiles)
        return {number: cause for number, cause in enumerate(causes) if cause}

    return blamed


@pytest.mark.parametrize("devices", [3, 5])
@pytest.mark.parametrize(
    ("gain", "offset", "cause"),
    [
        (10, 0, r"'heat' is about (9|1)[\d.]+ times"),
        (1000, 0, "also 'rpm', 'shake', 'tilt'"),
        (0.01, 0, "is about 0.0"),
        ([1, 1, 10, 1], 0, r"'rpm' is about [\d.]+ times what it is on the other devices$"),
        (1, [273.15, 0, 0, 0], r"'heat' lies around 30\d.*on the other devices around 3\d"),
    ],
)
def test_other_units_are_found(blamed, devices, gain, offset, cause):
    (x, y), *rest = map(site, range(devices))
    found = blamed([(x * gain + offset, y), *rest])
    assert list(found) == [0]
    assert re.search(cause, found[0])


def test_they_are_found_under_label_skew_on_two_devices_and_in_a_signal(blamed):
    sites = [site(n, classes=(n % 3, (n + 1) % 3)) for n in range(10)]
    for n in (2, 7):
        sites[n][0][:, 1] *= 100
    assert list(blamed(sites)) == [2, 7]
    signals = [(x.reshape(30, 5, 4).transpose(0, 2, 1), y[:30]) for x, y in map(site, range(3))]
    signals[1][0][:, 3] *= 100
    assert "its channel '3'" in blamed(signals, columns=None)[1]


@pytest.mark.parametrize("change", [lambda y: 100 * y, lambda y: y + 273.15])
def test_the_label_of_a_regression_is_checked(blamed, change):
    sites = [(x[:, 1:], x[:, 0]) for x, _ in (site(n, classes=[0]) for n in range(5))]
    sites[3] = sites[3][0], change(sites[3][1])
    found = blamed(sites, regression=True, columns=COLUMNS[1:])
    assert list(found) == [3] and found[3].startswith("its label")


def test_a_released_device_is_found_if_most_columns_are_far_off(blamed):
    (x, y), *rest = map(site, range(5))
    assert list(blamed([(100 * x, y), *rest], released=True)) == [0]


def test_of_two_devices_or_two_halves_neither_is_blamed(blamed):
    sites = [(x * 100 ** (n % 2), y) for n, (x, y) in enumerate(map(site, range(4)))]
    assert blamed(sites[:2]) == blamed(sites) == {}


def with_glitches(x):
    x[:3, 0] = -9999
    return x


def mostly_idle(x):
    x[8:] = 0
    return x


HEALTHY = {
    "one class each": [site(n, classes=[c]) for n, c in enumerate([0, 0, 1, 1, 2])],
    "nearly one class each": [site(n, 400, [c] * 40 + [0, 1, 2]) for n, c in enumerate([0, 0, 2])],
    "gains": [(site(n)[0] * gain, site(n)[1]) for n, gain in enumerate([0.5, 0.5, 2])],
    "offsets": [
        (
            site(n, classes=[0, 1])[0] + shift * np.array([20, 0.02, 20, 1]),
            site(n, classes=[0, 1])[1],
        )
        for n, shift in enumerate([-3, -3, 3])
    ],
    "tiny shards": [site(0, 2000), *(site(n, 20) for n in range(1, 12))],
    "glitches": [(with_glitches(site(0)[0]), site(0)[1]), site(1), site(2)],
    "an idle machine": [(mostly_idle(site(0)[0]), site(0)[1]), site(1), site(2)],
    "regions": [
        (site(n)[0] * [1, 1, 1, 0.002] + [0, 0, 0, place], site(n)[1])
        for n, place in enumerate([-118.2, -118.4, -122.3])
    ],
}


@pytest.mark.parametrize("released", [False, True])
@pytest.mark.parametrize("fleet", HEALTHY)
def test_no_healthy_device_is_blamed(blamed, fleet, released):
    assert blamed(HEALTHY[fleet], released=released) == {}


def test_no_device_is_blamed_for_sparse_pixels(blamed):
    x, y = datasets.load_digits(return_X_y=True)
    assert blamed([(x[n : n + 60], y[n : n + 60]) for n in range(0, 900, 60)], columns=None) == {}
