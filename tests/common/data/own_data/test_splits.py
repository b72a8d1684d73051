"""Which samples a device holds back, and what it notices about them."""

import shutil
import struct
from datetime import datetime, timedelta

import numpy as np
import pytest
from PIL import Image
from pydantic import ValidationError
from sklearn import datasets
from xxhash import xxh3_64_intdigest

from fedflock_common.data.own_data import OwnData, splitting
from fedflock_common.data.own_data.holdout import hold_out, holdout_findings
from fedflock_common.errors import InputError
from tests.common.data.own_data.reading import agreed, opened, written

ROWS = np.random.default_rng(0).integers(1, 250, (280, 3))
ROWS[:, 0], ROWS[:, 1] = divmod(np.arange(280), 100)  # the first two columns number the row


def raw(samples):
    inputs = samples.inputs if isinstance(samples.inputs, np.ndarray) else samples.inputs.read()
    return inputs.reshape(len(inputs), -1) if len(inputs) else np.empty((0, 3))


def sets_of(path, split="content", seed=0, **rules):
    """The numbers of the rows in the training, validation and test sets."""
    source = opened(path, split=split, **rules)
    held = hold_out(source, agreed([source]), split, seed)
    return [[int(100 * a + b) for a, b, *_ in raw(each)] for each in (held.train, *held.held_out)]


def findings(path, split="content", regression=False, **rules):
    source = opened(path, regression, split=split, **rules)
    return holdout_findings(source, agreed([source], regression), split)


def table(folder, rows, labels):
    lines = [
        f"{n},{a},{b},{c},{'xy'[c % 2]},{y}"
        for n, ((a, b, c), y) in enumerate(zip(rows, labels, strict=True))
    ]
    return written(folder / "t.csv", "\n".join(["id,a,b,c,mode,label", *lines]))


def array(folder, rows, labels):
    np.savez(folder / "a.npz", x=rows, y=labels)
    return folder / "a.npz"


def dataset(folder, rows, labels):
    pairs = list(zip(rows.tolist(), labels.tolist(), strict=True))
    written(folder / "d.py", f"def rows(): return {pairs}")
    return folder / "d.py:rows"


def photos(folder, rows, labels):
    shutil.rmtree(folder / "photos", ignore_errors=True)
    for number, (row, label) in enumerate(zip(rows, labels, strict=True)):
        (parent := folder / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(row.astype(np.uint8).reshape(1, 1, 3)).save(parent / f"{number}.bmp")
    return folder / "photos"


@pytest.mark.parametrize("write", [table, array, dataset, photos])
def test_a_sample_keeps_its_set_when_the_data_is_changed_around_it(tmp_path, write):
    rng = np.random.default_rng(1)

    def places(numbers, seed):
        source = opened(
            write(tmp_path, ROWS[numbers], rng.integers(2, size=len(numbers))), image_size=1
        )
        held = hold_out(source, agreed([source]), "content", seed)
        sets = enumerate((held.train, *held.held_out))
        return {(int(100 * a + b), n) for n, each in sets for a, b, *_ in raw(each)}

    first = places(np.arange(140), seed=0)
    # It has lost rows, gained others, holds copies, is shuffled and has other labels.
    second = places(rng.permutation([*range(40, 280), *range(100, 200)]), seed=1)

    assert len(second) == 240  # no copy is in a second set
    assert {each for each in first if each[0] >= 40} <= second
    assert np.bincount([n for _, n in second]) / 240 == pytest.approx(
        [5 / 7, 1 / 7, 1 / 7], abs=0.07
    )


def test_the_way_that_a_table_is_saved_moves_no_row(tmp_path):
    plain = sets_of(table(tmp_path, ROWS, ROWS[:, 2] % 3))
    lines = [f"{c % 3};{'XY'[c % 2]};{c},0;{b},00;{a}" for a, b, c in ROWS]
    assert sets_of(written(tmp_path / "o.csv", "\r\n".join(["Label;Mode;C;B;A", *lines]))) == plain


def test_the_hash_never_changes(tmp_path):
    """Another hash would score rows that the models of earlier runs have trained on."""
    for write, has_mode in ((array, False), (table, True)):
        sevenths = []
        for a, b, c in ROWS.tolist():
            mode = struct.pack("<Q", xxh3_64_intdigest("xy"[c % 2].encode()))[:4]
            sevenths.append(xxh3_64_intdigest(struct.pack("<3f", a, b, c) + mode * has_mode) % 7)
        expected = [[row for row, n in enumerate(sevenths) if n == held] for held in (1, 4)]
        assert sets_of(write(tmp_path, ROWS, ROWS[:, 0] % 2))[1:] == expected


def test_a_tiny_shard_trains_and_validates_and_as_it_grows_hardly_scores_a_trained_sample():
    scored = 0
    for hashes in np.random.default_rng(0).integers(2**63, size=(300, 12), dtype=np.uint64):
        trained = np.zeros(12, bool)
        for size in range(1, 13):
            sets = splitting.split_by_hash(hashes[:size])
            assert splitting.TRAIN in sets and (size == 1 or splitting.VALIDATION in sets)
            if size >= 5:
                trained[:size] |= sets == splitting.TRAIN
        scored += (trained & (sets != splitting.TRAIN)).sum()
    assert scored < 3


SPELLINGS = [
    *("%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%SZ", "%Y/%m/%d %H:%M", "%d/%m/%Y %H:%M", "%s"),
    *("%m/%d/%y %I:%M %p", "%d.%m.%Y %H:%M", "%d %b %Y %H:%M", "%Y%m%d%H%M", "%H:%M %d-%m-%Y"),
]


def timed(tmp_path, times, name="Taken at"):
    order = np.random.default_rng(0).permutation(len(times))
    lines = [f"{ROWS[n, 0]},{ROWS[n, 1]},{times[n]},{n % 2}" for n in order]
    return written(tmp_path / "t.csv", "\n".join([f"a,b,{name},label", *lines]))


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_the_newest_rows_are_held_back_however_times_are_spelt(tmp_path, spelling):
    times = [datetime(2023, 11, 1) + timedelta(hours=37 * n) for n in range(70)]
    path = timed(tmp_path, [time.strftime(spelling) for time in times])
    sets = sets_of(path, "time", split_by="taken_at")
    assert list(map(sorted, sets)) == [[*range(50)], [*range(50, 60)], [*range(60, 70)]]
    assert agreed([opened(path, split="time", split_by="taken at")]).inputs == ["a", "b"]


@pytest.mark.parametrize(
    ("times", "message"),
    [
        (["01/02/2024", "02/01/2024"], "may start with the day or with the month"),
        (["2024-01-02", "soon"], r"row \d, column 'Taken at': 'soon' is not a date"),
        (["13/01/2024", "01/13/2024"], "some dates start with the day"),
        (["12:00", "13:00"], "'1.:00' is not a date"),
        (["2024-01-02", "17"], "write all times in one way"),
    ],
)
def test_times_that_cannot_be_ordered_are_refused(tmp_path, times, message):
    with pytest.raises(InputError, match=message):
        opened(timed(tmp_path, times), split="time", split_by="taken at")


def test_a_long_log_keeps_all_of_its_times(tmp_path, monkeypatch):
    monkeypatch.setattr("fedflock_common.data.own_data.cells._MAX_WORDS", 5)
    path = timed(tmp_path, [f"2024-01-{day:02}" for day in range(1, 15)])
    assert list(map(sorted, sets_of(path, "time", split_by="taken at")[1:])) == [[10, 11], [12, 13]]


def test_arrays_are_split_by_their_order_or_by_an_array_of_times(tmp_path):
    days = np.datetime64("2024-03-01") - np.arange(14)
    np.savez(path := tmp_path / "a.npz", x=ROWS[:14], y=np.arange(14) % 2, day=days)
    assert sets_of(path, "time")[1:] == [[10, 11], [12, 13]]
    assert sets_of(path, "time", split_by="day")[1:] == [[2, 3], [0, 1]]
    with pytest.raises(InputError, match="no column or array 'hour', for `split: time`"):
        sets_of(path, "time", split_by="hour")


@pytest.mark.parametrize("key", ["split_by", "subject"])
def test_a_group_stays_together_and_in_its_set(tmp_path, key):
    def groups(rows):
        path = timed(tmp_path, [f"{'Pp'[n % 2]}ump {n // 7}" for n in range(rows)], "pump")
        return [{n // 7 for n in each} for each in sets_of(path, "group", **{key: "pump"})]

    before, after = groups(140), groups(280)
    assert all(before) and sum(map(len, after)) == 40
    assert all(map(set.issubset, before, after))


def test_photos_are_grouped_by_subfolder_and_timed_by_name(tmp_path):
    for number in range(28):
        (parent := tmp_path / "ab"[number % 2] / f"film {number // 4}").mkdir(
            parents=True, exist_ok=True
        )
        Image.fromarray(ROWS[number].astype(np.uint8).reshape(1, 1, 3)).save(
            parent / f"{number}.bmp"
        )
    assert sorted(sets_of(tmp_path, "time", image_size=1)[2]) == [24, 25, 26, 27]
    films = [{n // 4 for n in each} for each in sets_of(tmp_path, "group", image_size=1)]
    assert films[1] and sum(map(len, films)) == 7


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ({"split_by": "day"}, "needs `split: time` or `split: group`"),
        ({"split": "time", "validation": "v.csv"}, "devices hold nothing back"),
        ({"split": "Time", "split_by": "a", "columns": ["A"]}, "is not an input"),
    ],
)
def test_keys_that_contradict_the_split_are_refused(rules, message):
    with pytest.raises(ValidationError, match=message):
        OwnData(**rules)


def series(kind):
    rng = np.random.default_rng(0)
    noise = rng.normal(size=4000)
    windows = np.lib.stride_tricks.sliding_window_view(noise, 32)
    return {
        "windows of noise": windows[::4],
        "windows that overlap by half": windows[::16],
        "shuffled windows": rng.permutation(windows[::4]),
        "features of windows": np.stack([f(windows, axis=1) for f in (np.mean, np.std, np.max)], 1),
        "slow readings": rng.normal(size=(600, 4)).cumsum(0),
    }[kind]


@pytest.mark.parametrize(
    "kind",
    [
        "windows of noise",
        "windows that overlap by half",
        "shuffled windows",
        "features of windows",
        "slow readings",
    ],
)
def test_a_leak_between_neighbours_is_noticed_unless_the_split_prevents_it(tmp_path, kind):
    path = array(tmp_path, rows := series(kind), np.arange(len(rows)) // 50 % 2)
    assert "`split: time`" in findings(path)["leaking_neighbours"]
    assert findings(path, "time") == {}


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes"])
def test_ordinary_data_gets_no_notice_however_it_is_sorted(tmp_path, name):
    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    x, y, column = x[:400], y[:400], x[:400, 2]
    for order in (np.arange(len(y)), np.argsort(y), np.argsort(column), np.lexsort((column, y))):
        path = array(tmp_path, np.repeat(x[order], 2, 0), np.repeat(y[order], 2))
        assert findings(path, regression=name == "diabetes") == {}


def test_data_of_which_little_can_be_held_back_is_noticed(tmp_path):
    path = table(tmp_path, np.tile(ROWS[:4], (30, 1)), np.arange(120) % 2)
    assert "only 4 different rows" in findings(path)["little_held_back"]
    path = timed(tmp_path, ["one"] * 20, "pump")
    assert "a single group" in findings(path, "group", split_by="pump")["little_held_back"]


AUGMENTING = """
import numpy as np

class Rows:
    def __init__(self, noise): self.noise = noise
    def __len__(self): return 70
    def __getitem__(self, n): return np.array([0, n, self.noise * np.random.rand()]), n % 2

def always(): return Rows(1)
def optional(augment=True): return Rows(int(augment))
def off(augment=False): return Rows(int(augment))
"""


def test_only_training_samples_are_augmented_or_else_the_user_is_told(tmp_path):
    written(tmp_path / "d.py", AUGMENTING)

    def noisy(name):
        source = opened(tmp_path / f"d.py:{name}")
        held = hold_out(source, agreed([source]), "content", 0)
        return [bool(raw(each)[:, 2].any()) for each in (held.train, held.plain, *held.held_out)]

    assert noisy("optional") == [True, False, False, False]
    assert noisy("off") == [False] * 4
    assert "augmented_validation" not in findings(tmp_path / "d.py:optional")
    assert "`augment=True`" in findings(tmp_path / "d.py:always")["augmented_validation"]
    assert sets_of(tmp_path / "d.py:always") == sets_of(tmp_path / "d.py:always")
