import itertools

import numpy as np
import pytest
from pydantic import ValidationError

from fedflock_common.data.datasets import DATASETS, Dataset, Samples, Scaling, load
from fedflock_common.data.own_data import Layout, OwnData, builtin_layout, wire
from fedflock_common.data.own_data.names import name_key
from fedflock_common.errors import InputError, PeerError
from tests.common.data.own_data.reading import agreed, opened, read_with, written

FLEET = [
    "Oil temp,rpm,label\n1,100,ok\n2,300,Worn\n",
    "label;RPM;oil_temp\nworn;500;3,5\nleak;700;4\nworn;100;9\n",
    "rpm,extra,Oil temp ,label\n200,1,-6,ok\n400,2,0.1,worn\n",
]


@pytest.fixture
def sources(tmp_path):
    def open_all(*texts, regression=False):
        paths = [written(tmp_path / f"{n}.csv", text) for n, text in enumerate(texts)]
        return [opened(path, regression) for path in paths]

    return open_all


def test_columns_and_classes_match_by_name_and_the_scaling_is_pooled(sources):
    fleet = sources(*FLEET)
    layout = agreed(fleet)
    assert (layout.inputs, layout.classes) == (["Oil temp", "rpm"], ("leak", "ok", "worn"))
    reads = [read_with(source, layout) for source in fleet]
    assert [data.labels.tolist() for data in reads] == [[1, 2], [2, 0, 2], [1, 2]]
    assert reads[1].raw[0].tolist() == [3.5, 500]
    together = np.concatenate([data.scaled for data in reads])
    assert together.mean(0) == pytest.approx([0, 0], abs=1e-6)
    assert together.std(0) == pytest.approx([1, 1])
    assert Layout.model_validate_json(layout.model_dump_json()) == layout
    assert all(agreed(order) == layout for order in itertools.permutations(fleet))


@pytest.mark.parametrize(
    ("text", "why"),
    [
        ("rpm,label\n" + "1,odd\n" * 99, "has no column 'Oil temp'; it has 'rpm'"),
        ("rpm,oil temp,label\n1,hot,odd\n1,hot,odd\n", "row 2, column 'oil temp': 'hot' is no"),
        (None, "holds arrays without column names of size 2, but the task takes a table"),
    ],
    ids=["column", "content", "kind"],
)
def test_an_odd_device_is_told_why_and_changes_nothing(tmp_path, sources, text, why):
    np.savez(tmp_path / "a.npz", x=np.ones((99, 2)), y=["odd"] * 99)
    odd = opened(written(tmp_path / "odd.csv", text) if text else tmp_path / "a.npz")
    fleet = sources(*FLEET)
    layout = agreed(fleet)
    assert agreed([odd, *fleet]) == layout
    with pytest.raises(InputError, match=why):
        odd.samples(layout)


def test_a_broken_sensor_does_not_flatten_everyones_column(sources):
    *fleet, broken = sources(*FLEET, "oil temp,rpm,label\n4294967295,300,ok\n")
    assert agreed([*fleet, broken]).deviation[0] == agreed(fleet).deviation[0]


def test_the_workflow_outranks_the_server_and_the_server_the_devices(sources):
    server, *fleet = sources("rpm,label\n9000,new\n", *FLEET)
    layout = agreed(fleet, server=server)
    assert (layout.inputs, layout.classes) == (["rpm"], ("leak", "new", "ok", "worn"))
    assert layout.mean == agreed(fleet).mean[1:]
    assert agreed(fleet, server=server, columns=["oil temp"]).inputs == ["Oil temp"]
    assert agreed([], server=server, classes=["new", "old"]).mean == (9000,)


def test_shapes_go_by_the_number_of_devices(tmp_path):
    for name, shape in {"a": (2, 3, 5), "b": (2, 3, 5), "c": (50, 3, 4)}.items():
        np.savez(tmp_path / name, x=np.ones(shape), y=np.arange(shape[0]) % 2)
    a, b, c = (opened(tmp_path / f"{name}.npz") for name in "abc")
    layout = agreed([c, a, b])
    assert (layout.shape, layout.deviation) == ((3, 5), (1, 1, 1))
    assert agreed([a, b], server=c).shape == agreed([a, b, c], shape=[3, 4]).shape == (3, 4)
    with pytest.raises(InputError, match=r"no device has data that fits.*size 3x5"):
        agreed([a, b], image_size=64)


def test_classes_and_categories_that_the_layout_lacks_are_named(sources, caplog):
    first, late, strange = sources(
        "mode,label\na,1\nb,2\na,1\nb,2\n", "mode,label\nB,2.0\nc,1\na,3\n", "mode,label\na,9\n"
    )
    layout = agreed([first], classes=[2, 1])
    data = read_with(late, layout)
    assert (data.scaled.tolist(), data.labels.tolist()) == ([[0, 1], [0, 0]], [0, 1])
    assert "left out 1 sample of classes that the task does not have: '3'" in caplog.text
    assert "column 'mode': the model does not know 'c'" in caplog.text
    with pytest.raises(InputError, match="holds only the classes '9'"):
        strange.samples(layout)


def test_a_regressions_labels_are_pooled(sources):
    fleet = sources("x,label\n1,10\n", "x,label\n2,30\n", regression=True)
    layout = agreed(fleet, regression=True)
    assert (layout.label_mean, layout.label_deviation) == (20, 10)
    assert [read_with(source, layout).labels.tolist() for source in fleet] == [[-1], [1]]


def test_data_with_a_single_class_is_refused(sources):
    with pytest.raises(InputError, match="only the class 'ok'"):
        agreed(sources("x,label\n1,ok\n"))


def test_names_differ_only_where_they_mean_something_else():
    assert len({name_key(n) for n in ("Temp (C)", "temp(c)", " TEMP_(\uff23)")}) == 1
    assert len({name_key(n) for n in ("1", "1.0", "01", "+1", "1e0")}) == 1
    assert len({name_key(n) for n in ("p_1_11", "p_11_1", "1", "-1", "+", "-", "_")}) == 7


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"lable": "a"}, "did you mean 'label'"),
        ({"classes": ["ok", "OK"]}, "are the same name"),
        ({"label": "a", "columns": ["A"]}, "is also the label"),
        ({"shape": [0]}, "greater than or equal to 1"),
        ({"shape": [3, 8, 8], "image_size": 8}, "either shape"),
        ({"encoding": "zlib"}, "unknown encoding"),
    ],
)
def test_faulty_rules_are_refused(rules, message):
    with pytest.raises(ValidationError, match=message):
        OwnData(**rules)


def test_rules_are_sent_without_their_paths():
    rules = {"label": "y", "subject": "s", "classes": [True, 2], "ignore": "z", "columns": ["x"]}
    rules |= {"categories": ["x"], "image_size": 8, "channels": 1, "encoding": "cp1251"}
    message = wire.write_rules(OwnData(path="secret", validation="secret", test="secret", **rules))
    assert b"secret" not in message.SerializeToString()
    assert wire.read_rules(message) == OwnData(**rules)
    message.channels = 7
    with pytest.raises(PeerError, match="channels"):
        wire.read_rules(message)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda m: setattr(m.columns[0].moments, "mean", float("nan")),
        lambda m: setattr(m.columns[0].moments, "deviation", 1e300),
        lambda m: setattr(m.columns[0].moments, "deviation", -1),
        lambda m: setattr(m.columns[0], "name", "RPM"),
        lambda m: setattr(m.columns[0], "name", "x" * 201),
        lambda m: setattr(m, "samples", 1 << 60),
        lambda m: setattr(m, "kind", 9),
        lambda m: m.classes.extend(map(str, range(1000))),
        lambda m: m.classes.append("x" * (3 << 20)),
        lambda m: m.shape.append(3),
    ],
)
def test_an_impossible_description_is_reported_as_a_peer_error(sources, spoil):
    message = wire.write_description(sources(FLEET[0])[0].describe())
    spoil(message)
    with pytest.raises(PeerError):
        wire.read_description(message)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda m: m.deviation.__setitem__(0, 0),
        lambda m: m.mean.__setitem__(0, float("inf")),
        lambda m: m.mean.append(0),
        lambda m: m.shape.extend([1 << 30, 1 << 30]),
        lambda m: m.columns.pop(),
    ],
)
def test_an_impossible_layout_is_reported_as_a_peer_error(sources, spoil):
    message = wire.write_layout(agreed(sources(*FLEET)))
    spoil(message)
    with pytest.raises(PeerError):
        wire.read_layout(message)


@pytest.mark.parametrize("name", DATASETS)
def test_a_built_in_layout_has_the_datasets_shape_and_number_of_classes(name):
    info = DATASETS[name]
    inputs = np.zeros((1, *info.shape), np.float32)
    samples = Samples(inputs, np.zeros(1, np.int64), Scaling.fit(inputs))
    layout = builtin_layout(name, Dataset(samples, samples, samples))
    assert (layout.shape, layout.outputs) == (info.shape, info.classes)


@pytest.mark.parametrize("name", ["iris", "wine", "breast-cancer"])
def test_built_in_names_and_scaling_are_the_publishers(tmp_path, name):
    from sklearn import datasets

    theirs, ours = getattr(datasets, f"load_{name.replace('-', '_')}")(), load(name, tmp_path, 0)
    layout = builtin_layout(name, ours)
    assert layout.inputs == list(theirs.feature_names)
    assert layout.classes == tuple(theirs.target_names)
    rows = np.arange(5)
    assert np.array_equal(layout.scaling.apply(ours.train.inputs[rows]), ours.train.batch(rows)[0])
