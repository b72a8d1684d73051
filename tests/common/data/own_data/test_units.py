"""A device in other units is found, and a device that is merely unlike the rest is not."""

import re

import numpy as np
import pytest
from sklearn import datasets

from fedflock_common.data.own_data import wire
from fedflock_common.data.own_data.calibration import estimate_conversion
from fedflock_common.data.own_data.conversion import Conversion
from fedflock_common.data.own_data.units import UnitProfile, other_units
from tests.common.data.own_data.reading import agreed, opened, written

COLUMNS = ["heat", "shake", "rpm", "tilt"]
CENTRES = np.array([(20, 0.1, 1000, 0), (60, 0.1, 1000, 0), (20, 5, 3000, 0)])
SPREADS = np.array([(3, 0.02, 20, 1), (3, 0.02, 20, 1), (3, 1, 300, 25)])


def site(seed, rows=150, classes=(0, 1, 2)):
    rng = np.random.default_rng(seed)
    labels = rng.choice(classes, rows)
    return rng.normal(CENTRES[labels], SPREADS[labels]), labels


@pytest.fixture
def profiled(tmp_path):
    def profiled(sites, regression=False, columns=COLUMNS, released=False):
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
        return sources, layout, profiles

    return profiled


@pytest.fixture
def blamed(profiled):
    def blamed(sites, **options):
        _, layout, profiles = profiled(sites, **options)
        faults = (other_units(p, [q for q in profiles if q is not p], layout) for p in profiles)
        return {number: fault.cause for number, fault in enumerate(faults) if fault}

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


def test_a_smaller_factor_or_offset_is_found_only_against_four_that_agree(blamed):
    centred = [(x, np.arange(300) % 2) for x in np.random.default_rng(0).normal(size=(5, 300, 4))]
    (x, y), *rest = centred
    for changed in (3.28 * x, x + 6):
        assert list(blamed([(changed, y), *rest])) == [0]
        assert blamed([(changed, y), *rest[:3]]) == {}
    unlike = [(gain * x, y) for gain, (x, y) in zip([3.28, 1, 1, 0.7, 1.3], centred, strict=True)]
    assert blamed(unlike) == {}


@pytest.mark.parametrize(
    ("name", "gain", "found"), [("heat", 1.8, [0]), ("heat", 1, []), ("Temp", 1, [0])]
)
def test_fahrenheit_is_known_by_its_spread_or_by_the_name(blamed, name, gain, found):
    sites = [(x, np.arange(300) % 2) for x in np.random.default_rng(0).normal(20, 8, (3, 300, 4))]
    sites[0][0][:, 0] = 68 + gain * (sites[0][0][:, 0] - 20)
    assert list(blamed(sites, columns=[name, *COLUMNS[1:]])) == found


def as_table(x, y):
    return x, y


def as_signal(x, y):
    return x.reshape(-1, 5, 4).transpose(0, 2, 1), y[::5]


def as_regression(x, _):
    return x[:, 1:], x[:, 0]


@pytest.mark.parametrize(
    ("form", "options"),
    [
        (as_table, {}),
        (as_signal, {"columns": None}),
        (as_regression, {"regression": True, "columns": COLUMNS[1:]}),
    ],
)
@pytest.mark.parametrize(
    ("gain", "offset"),
    [(100, 0), (1 / 60, 0), (1, 5000), ([1, 1000, 1, 1], [5000, 0, 0, 0]), (35, 9000)],
)
def test_converted_values_are_close_to_the_true_ones(profiled, form, options, gain, offset):
    (x, y), *rest = (site(n, 500) for n in range(5))
    true = profiled([form(x, y)], **options)[0][0]
    sites = [form(x * gain + offset, y), *(form(*each) for each in rest)]
    (source, *_), _, (own, *peers) = profiled(sites, **options)
    layout = profiled(sites[1:], **options)[1]
    faulty = other_units(own, peers, layout).quantities
    conversion = estimate_conversion(own, peers, faulty, has_label=not layout.classes)
    conversion = wire.read_conversion(wire.write_conversion(conversion))
    rows = np.arange(len(true))
    converted = conversion.applied_to(source.samples(layout), layout).batch(rows)
    for ours, expected in zip(converted, true.samples(layout).batch(rows), strict=True):
        assert abs(ours - expected).mean() < 0.15


def test_a_conversion_leaves_categories_alone(tmp_path):
    rows = "".join(f"{'xy'[n % 2]},{n},{n % 3}\n" for n in range(30))
    source = opened(written(tmp_path / "t.csv", f"mode,size,label\n{rows}"))
    plain = source.samples(layout := agreed([source]))
    converted = Conversion(gains=[1], offsets=[layout.deviation[2]]).applied_to(plain, layout)
    change = converted.batch(np.arange(30))[0] - plain.batch(np.arange(30))[0]
    assert change == pytest.approx(np.tile([0, 0, -1], (30, 1)), abs=1e-5)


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
