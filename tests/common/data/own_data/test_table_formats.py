"""The same table, as other programs save it, gives the same samples on the same side of a split."""

import bz2
import gzip
import io
import lzma
import re
import tracemalloc
import zipfile
from datetime import datetime, timedelta
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter

from fedflock.trained.inputs import read_input
from fedflock_common.data.own_data import OwnData, limits, table
from fedflock_common.data.own_data.holdout import hold_out
from fedflock_common.errors import InputError
from tests.common.data.own_data.reading import agreed, opened, read, read_with, written

NAMES = ["date", "heat", "flow", "mode", "state"]
ROWS = [
    [
        datetime(2024, 3, 1, 10) - timedelta(hours=n),
        None if n == 2 else round(20.1 + 1.37 * n, 2),
        1000 - 7 * n * n,
        None if n == 3 else ["auto", "manual"][n % 2],
        ["idle", "busy", "idle"][n % 3],
    ]
    for n in range(8)
]


def lines(separator, empty="NA", quote="", rows=ROWS):
    def cell(value):
        if value is None:
            return empty
        return str(value) if isinstance(value, int | float) else f"{quote}{value}{quote}"

    return [separator.join(map(cell, row)) + "\n" for row in rows]


def text(separator=",", empty="", quote=""):
    return "".join(lines(separator, empty, quote, [NAMES, *ROWS]))


def with_row_names(separator, quote='"'):
    header, *rows = lines(separator, "NA", quote, [NAMES, *ROWS])
    return header + "".join(f"{quote}{n}{quote}{separator}{r}" for n, r in enumerate(rows, 140))


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(compression="snappy", extra=None, **types):
    columns = {name: pa.array([row[n] for row in ROWS]) for n, name in enumerate(NAMES)}
    columns |= {name: columns[name].cast(kind) for name, kind in types.items()}
    content = pa.table(columns | (extra or {}))
    pq.write_table(content, buffer := io.BytesIO(), row_group_size=3, compression=compression)
    return buffer.getvalue()


def workbook(sheets, at=(0, 0)):
    options = {"in_memory": True, "default_date_format": "dd/mm/yy hh:mm"}
    with xlsxwriter.Workbook(buffer := io.BytesIO(), options) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(at[0] + number, at[1], row)
    return buffer.getvalue()


CLEAN = text().encode()
SAVED = {
    "a.csv.gz": gzip.compress(CLEAN),
    "A.CSV.BZ2": bz2.compress(text(";").replace(".", ",").encode("utf-16")),
    "a.tsv.xz": lzma.compress(text("\t").encode()),
    "a.csv.zst": pa.compress(CLEAN, "zstd", asbytes=True),
    "a.zip": zipped({"logs/a.csv": CLEAN, "__MACOSX/logs/._a.csv": b"\0"}),
    "text.xls": text("\t"),
    "a.parquet": parquet(),
    "narrow.parquet.gzip": parquet("gzip", heat=pa.float32(), flow=pa.int16()),
    "typed.pq": parquet(heat=pa.decimal128(6, 2), mode=pa.dictionary(pa.int8(), pa.string())),
    "pandas.parquet": parquet(extra={"__index_level_0__": range(8)}, state=pa.binary()),
    "a.xlsx": workbook({"Log": [NAMES, *ROWS]}),
    "report.xlsx": workbook(
        {
            "Notes": [["by", "me"]],
            "Log": [["Pump 7"], [], NAMES, *ROWS[:4], [], *ROWS[4:], ["Total", 1, 2, None, 8]],
        },
        at=(2, 1),
    ),
    "write.table.txt": with_row_names(" "),
    "write.table.csv": with_row_names(","),
    "unquoted.tsv": with_row_names("\t", ""),
    "unquoted.csv": with_row_names(",", ""),
    "trailing.csv": with_row_names(",").replace("\n", ",\n"),
    "spaces.txt": text(" ", "NA").replace("\n", "  \r\n"),
    "titled.txt": "Pump state of May 2024\n\n" + text("   ", "NaN", '"'),
    "savetxt.txt": "# " + text(" ", "NA") + "# the end\n",
    "decimal commas.txt": text(" ", "NA", '"').replace(".", ","),
    "tabs below spaces.txt": text("\t", "NA", '"').replace("\t", " ", 4),
    "logger.dat": '"TOA5","Station","CR1000"\n'
    + text(",", '"NAN"', '"').replace(
        "\n", '\n"TS","Deg C","l/s","","code"\n"","Avg","Smp","","Smp"\n', 1
    ),
}
HEADLESS = {
    "writematrix.csv": "".join(lines(",")),
    "titled.csv": "Pump 7;;;;\n" + "".join(lines(";")).replace(".", ","),
    "octave.txt": "# Created by Octave\n# rows: 8\n " + " ".join(lines("  ", quote='"')),
    "logger.txt": "".join(lines(" ")),
    "a.xlsx": workbook({"Log": ROWS}),
}


def contents(path, **rules):
    source = opened(path, **rules)
    layout = agreed([source], **rules)
    return source, layout


def assert_like_clean(path, **rules):
    clean, layout = contents(written(path.with_name("clean.csv"), CLEAN), label="state")
    assert layout.inputs == ["flow", "heat", "mode=auto", "mode=manual"]
    expected, source = read_with(clean, layout), opened(path, **rules)
    assert [column.name for column in source.describe().columns] == NAMES[:-1]
    data = read_with(source, layout)
    assert np.array_equal(data.raw, expected.raw, equal_nan=True)
    assert data.names == expected.names
    assert np.array_equal(source.inputs.hashes(layout), clean.inputs.hashes(layout))
    predicted = read_input(path, agreed([source, clean], **rules, columns=["flow", "heat"]))
    assert np.array_equal(predicted.inputs, expected.raw[:, :2], equal_nan=True)
    times = opened(path, **rules, split="time", split_by="date").split_keys
    assert np.diff(times).tolist() == [-3600] * 7


@pytest.mark.parametrize("name", SAVED)
def test_a_table_is_the_same_in_every_format(tmp_path, name):
    assert_like_clean(written(tmp_path / name, SAVED[name]), label="state")


@pytest.mark.parametrize("name", HEADLESS)
def test_a_lacking_header_is_explained_and_can_be_given(tmp_path, name):
    path = written(tmp_path / name, HEADLESS[name])
    with pytest.raises(InputError, match=r"lack a header.*`header: \[.*`header: false`"):
        opened(path)
    assert_like_clean(path, header=NAMES)


def test_columns_without_names_are_numbered_and_the_last_is_the_label(tmp_path):
    path = written(tmp_path / "a.txt", "   1.5000000e+00  -2.0e+01   1\n   2.5e+00   3.0e+01   2\n")
    data = read(path, header=False)
    assert (data.raw.tolist(), data.names) == ([[1.5, -20], [2.5, 30]], ["1", "2"])
    assert (data.layout.inputs, data.layout.label) == (["1", "2"], "3")
    with pytest.raises(InputError, match="lack a header"):
        opened(path, label=1)


def test_predict_takes_a_table_without_a_header_with_or_without_its_label(tmp_path):
    path = written(tmp_path / "a.csv", "a,1,2,9\nb,3,4,9\n")
    layout = read(path, header=False, label=1, ignore=[4]).layout
    for content in ("a,1,2,9\n", ",1,2,9\n", "1,2,9\n"):
        assert read_input(written(path, content), layout).inputs.tolist() == [[1, 2]]
    with pytest.raises(InputError, match="2 cells, but the `header` has 4 columns"):
        read_input(written(path, "1,2\n"), layout)
    named = read(written(path, "1,2,a\n3,4,b\n"), header=["x", "y", "z"]).layout
    assert read_input(written(path, "Y,X\n2,1\n"), named).inputs.tolist() == [[1, 2]]


def test_predict_numbers_rows_alike_in_every_format(tmp_path):
    layout = read(written(tmp_path / "a.csv", CLEAN), label="state").layout
    for name in ("a.parquet", "a.xlsx", "a.csv.gz"):
        assert read_input(written(tmp_path / name, SAVED[name]), layout).items == [*range(2, 10)]
    assert read_input(written(tmp_path / "b.xlsx", SAVED["report.xlsx"]), layout).items[0] == 6


def test_a_unit_stays_with_its_name_where_spaces_separate(tmp_path):
    path = written(tmp_path / "a.txt", "heat (C)  flow [l/s]  label\n1 2 a\n3 4 b\n")
    assert read(path).layout.inputs == ["flow [l/s]", "heat (C)"]


def test_of_several_sheets_with_the_label_the_first_is_read_with_a_warning(tmp_path, caplog):
    content = workbook({"May": [NAMES, *ROWS], "June": [NAMES, *ROWS[:2]]})
    assert len(opened(written(tmp_path / "a.xlsx", content), label="state")) == 8
    assert "only the sheet 'May' is read, and not 'June'" in caplog.text


def test_classes_and_categories_keep_all_their_digits(tmp_path):
    codes = [123456789, 123456790] * 2
    columns = {"part": codes, "gear": pa.array([0.1, 0.2] * 2, pa.float32()), "label": codes}
    pq.write_table(pa.table(columns | {"price": [Decimal("1.5")] * 4}), tmp_path / "a.parquet")
    layout = read(tmp_path / "a.parquet", categories=["part", "gear"]).layout
    assert layout.inputs[:4] == ["gear=0.1", "gear=0.2", "part=123456789", "part=123456790"]
    assert layout.classes == ("123456789", "123456790")


def test_a_code_page_is_recognised_after_a_long_stretch_of_ascii(tmp_path):
    content = "x,note,label\n" + f"1,{'a' * 2000},ok\n" * 600 + "2,,usé\n"
    source = opened(written(tmp_path / "a.csv", content.encode("cp1252")))
    assert source.describe().classes == ("ok", "usé")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv.gz", SAVED["a.csv.gz"][:-20], "may be damaged"),
        ("a.parquet", SAVED["a.parquet"][:-20], "may be damaged"),
        ("a.xlsx", SAVED["a.xlsx"][:-200], "may be damaged"),
        ("a.xlsx", workbook({"Log": []}), "is empty"),
        ("a.xlsx", workbook({"Log": [NAMES]}, at=(999_999, 200)), "reaches to cell GW1000000"),
        ("a.zip", zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "holds 'a.csv', 'b.csv'; unpack it"),
        ("a.tar.gz", gzip.compress(b"tar"), "save a table as CSV, Parquet or .xlsx"),
        ("a.txt", "x state y\n1 a 2\n3 b 4\n5 c\n6 a 7\n", "row 4: 2 cells.*separator is a space"),
        ("a.csv", "x,state\n2,5,a\n7,1,b\n4,2,a\n", "row 2: 3 cells, but the header"),
    ],
    ids=range(9),
)
def test_a_file_that_cannot_be_read_is_explained(tmp_path, name, content, message):
    with pytest.raises(InputError, match=f"{re.escape(name)}.*{message}"):
        opened(written(tmp_path / name, content), label="state")


@pytest.mark.parametrize(
    ("name", "limit"),
    [("a.csv.gz", "MAX_TABLE_BYTES"), ("a.xlsx", "MAX_WORKBOOK_BYTES"), ("a.parquet", "MAX_CELLS")],
)
def test_limits_apply_to_what_a_file_unpacks_to(tmp_path, monkeypatch, name, limit):
    monkeypatch.setattr(limits, limit, 20 if limit == "MAX_CELLS" else len(SAVED[name]) + 1)
    with pytest.raises(InputError, match="more than"):
        opened(written(tmp_path / name, SAVED[name]), label="state")


@pytest.mark.parametrize(
    ("header", "message"), [("none", "give false, or a list"), (["a", "b"], "not name the label")]
)
def test_a_wrong_header_key_is_explained(header, message):
    with pytest.raises(ValueError, match=message):
        OwnData(header=header, label="c")


def test_a_large_table_gives_the_same_samples_a_batch_at_a_time(tmp_path, monkeypatch):
    source, layout = contents(written(tmp_path / "a.csv", CLEAN), label="state")
    part = source.take(np.array([7, 5, 3, 2, 0, 1]))
    copied = hold_out(part, layout, "content", 0).train
    monkeypatch.setattr(table, "_MOST_COPIED", 1)
    lazy = hold_out(part, layout, "content", 0).train
    assert not isinstance(lazy.inputs, np.ndarray)
    batch = np.arange(len(copied))[::-1]
    assert all(map(np.array_equal, lazy.batch(batch), copied.batch(batch)))


@pytest.mark.slow
def test_a_table_is_in_memory_once_as_float32(tmp_path, monkeypatch):
    monkeypatch.setattr(table, "_MOST_COPIED", 1 << 16)
    values = np.random.default_rng(0).normal(size=(25_000, 60)).astype(np.float32)
    columns = {f"x{n}": column for n, column in enumerate(values.T)} | {"label": values[:, 0] > 0}
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    tracemalloc.start()
    source, layout = contents(tmp_path / "a.parquet")
    hold_out(source, layout, "content", 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * values.nbytes
    assert np.array_equal(source.samples(layout).inputs.read(), values)
