"""Columns that are no measurements: counters, identifiers, missing-value codes and names."""

import numpy as np
import pytest

from fedflock.trained.inputs import read_input
from fedflock_common.data.own_data import Layout
from fedflock_common.data.own_data.suspect_columns import column_findings
from tests.common.data.own_data.reading import agreed, opened, read, read_with, written

SIZE = 300
RNG = np.random.default_rng(0)
NOISE = RNG.normal(size=SIZE).round(3)
LEVELS = RNG.uniform(5, 15, SIZE).round(1)
PEOPLE = np.resize(["Ann Lee", "Bo Ek", "Cy O'Neil"], SIZE)


def saved(folder, **columns):
    columns = {"noise": NOISE, "label": np.arange(SIZE) % 2} | columns
    rows = [columns, *zip(*columns.values(), strict=True)]
    return written(folder / "a.csv", "\n".join(",".join(map(str, row)) for row in rows))


def findings(path, regression=False, **rules):
    source = opened(path, regression, **rules)
    return column_findings(source, agreed([source], regression, **rules))


def coded(values, *codes, every=10):
    values = values.astype(float)
    for start, code in enumerate(codes):
        values[start::every] = code
    return values


COUNTERS = {
    "from one": np.arange(1, SIZE + 1),
    "downwards": np.arange(SIZE)[::-1],
    "shuffled": RNG.permutation(SIZE),
    "with gaps": np.cumsum(RNG.integers(1, 9, SIZE)),
    "for each site": np.arange(SIZE) % 100,
    "seconds": (np.arange(SIZE) / 10).round(1),
    "long serial numbers": 20240000001 + np.arange(SIZE) * 1000,
    "random serial numbers": RNG.integers(10**7, 10**8, SIZE),
}


@pytest.mark.parametrize("how", COUNTERS)
def test_a_counter_or_an_identifier_is_named(tmp_path, how):
    path = saved(tmp_path, No=COUNTERS[how])
    assert "the column 'No' seems to be a row counter" in findings(path)["identifier_column"]
    assert not findings(path, ignore="No")
    assert not findings(path, columns=["No", "noise"])


@pytest.mark.parametrize(
    ("values", "codes"),
    [
        (coded(LEVELS, -200), "-200"),
        (coded(RNG.integers(2, 1500, SIZE), -200), "-200"),
        (coded(NOISE, -9999, every=SIZE), "-9999"),
        (coded(NOISE, 999.9), "999.9"),
        (coded(RNG.integers(18, 90, SIZE), -1), "-1"),
        (coded(LEVELS, -999, 9999), "-999, 9999"),
        (coded(LEVELS, -999, -998), "-999, -998"),
    ],
    ids=range(7),
)
def test_a_missing_value_code_is_named_with_the_key_that_declares_it(tmp_path, values, codes):
    path = saved(tmp_path, gas=values)
    text = findings(path)["missing_value_code"]
    assert "in 'gas'" in text and f"`missing: [{codes}]`" in text
    assert not findings(path, missing=codes.split(", "))


def test_ordinary_measurements_draw_no_notice(tmp_path):
    columns = {
        "sorted": np.sort(NOISE),
        "count": RNG.poisson(30, SIZE),
        "price": RNG.lognormal(12, 0.5, SIZE).round(),
        "resting": coded(LEVELS + 400, 0, every=2),
        "hour": np.arange(SIZE) % 12,
        "sign": RNG.integers(-1, 2, SIZE),
        "offset": RNG.integers(-1, 30, SIZE),
        "saturated": (NOISE * 200).clip(-255, 255).round(),
        "skewed": RNG.lognormal(0, 2, SIZE).round(2),
        "mode": np.resize(["auto", "Manual", "Very slow"], SIZE),
    }
    assert findings(saved(tmp_path, **columns)) == {}


def test_whole_numbers_that_repeat_in_a_long_table_are_no_identifiers(tmp_path):
    ages = np.random.default_rng(0).integers(1, 53, (5000, 1))
    np.savez(tmp_path / "a.npz", x=ages, y=np.arange(5000) % 2)
    assert findings(tmp_path / "a.npz") == {}


def test_declared_codes_are_missing_in_inputs_labels_and_predictions(tmp_path):
    path = saved(tmp_path, label=coded(LEVELS, -200))
    assert "-200 in 'label'" in findings(path, True)["missing_value_code"]
    path = written(path, "x,label\n1,5\n-200.0,7\n5,-200\n3,9\nERR,7\n")
    data = read(path, True, missing=[-200, "err"])
    assert (data.scaled.ravel().tolist(), data.layout.label_mean) == ([-1, 0, 1, 0], 7)
    layout = Layout.model_validate_json(data.layout.model_dump_json())
    for given in (written(path, "x\n-200\n"), {"x": -200}, np.array([[-200]])):
        assert np.isnan(read_input(given, layout).inputs).all()


def test_arrays_are_inspected_too(tmp_path):
    x = np.stack([np.arange(SIZE), coded(LEVELS, -999)], 1)
    np.savez(path := tmp_path / "a.npz", x=x, y=np.arange(SIZE) % 2)
    found = findings(path)
    assert "'x[:, 0]'" in found["identifier_column"]
    assert "-999 in 'x[:, 1]'" in found["missing_value_code"]
    assert np.isnan(read(path, missing=-999).raw[::10, 1]).all()


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("operator", PEOPLE),
        ("patientName", PEOPLE),
        ("Checked by", np.resize(["jsmith", "bo"], SIZE)),
        ("login", np.resize(["ann@example.org", "bo@example.org"], SIZE)),
    ],
    ids=range(4),
)
def test_peoples_names_stay_on_the_device_unless_declared(tmp_path, column, values):
    path = saved(tmp_path, **{column: values})
    source = opened(path)
    assert values[0] not in source.describe().model_dump_json()
    assert agreed([source]).inputs == ["noise"]
    declared = opened(path, categories=column)
    layout = agreed([declared], categories=column)
    assert f"{column}={values[0]}" in layout.inputs
    # An older device sends the names, and an older run's layout holds them.
    assert agreed([declared]).inputs == ["noise"]
    assert np.array_equal(read_with(source, layout).raw, read_with(declared, layout).raw)


def test_what_may_be_names_in_another_column_draws_a_notice(tmp_path):
    path = saved(tmp_path, crew=PEOPLE, driver=np.resize(["yes", "no"], SIZE))
    text = findings(path)["personal_names"]
    assert "'crew'" in text and "Ann" not in text
    assert "driver=yes" in read(path).layout.inputs
    assert not findings(path, categories="crew")
