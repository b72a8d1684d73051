import re
import unicodedata

import numpy as np
import pytest

from fedflock_common.data.own_data import limits
from fedflock_common.errors import InputError
from tests.common.data.own_data.reading import opened, read, written

CLEAN = """\
id,timestamp,Größe,pressure,mode,fault
1,2024-03-01 10:00,21.5,1013.25,auto,none
2,2024-03-01 10:01,22.75,1009.5,manual,usé
3,2024-03-01 10:02,-3.125,998.75,auto,none
4,2024-03-01 10:03,19,1001,manual,usé
"""
HEADER, *ROWS = CLEAN.splitlines()
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def cellwise(change):
    return "".join(",".join(change(line.split(","))) + "\n" for line in CLEAN.splitlines())


SAVED = {
    "clean": CLEAN,
    "bom": cellwise(lambda cells: [f'"{c}"' for c in cells[::-1]]).encode("utf-8-sig"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "excel unicode": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "excel code page": GERMAN.encode("cp1252"),
    "decimal commas": GERMAN,
    "decimal commas and tabs": GERMAN.replace(";", "\t"),
    "quoted decimal commas": cellwise(lambda cells: [f'"{c}"'.replace(".", ",") for c in cells]),
    "thousands points": GERMAN.replace("1013", "1.013").replace("1001", "1.001"),
    "thousands commas": CLEAN.replace("1013.25", '"1,013.25"').replace("1001", '"1,001"'),
    "bars": CLEAN.replace(",", "|"),
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n,,,,,\n  \n"),
    "title": "Pumps; March, 2024\n\n" + GERMAN,
    "title like the label": "Fault,,,,,\n" + CLEAN,
    "metadata": "sep=,\n# logger: 7\nexported,today\n" + CLEAN,
    "units": "\n".join([HEADER, ",,mm,hPa,,", *ROWS]),
    "totals": CLEAN + "Total,,60.125,4022.5,,4\n",
    "header again": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "last line cut short": CLEAN + "5,2024-03-01 10:04,2\0\0\0",
    "spaces": CLEAN.replace(",", " , "),
    "capitals": CLEAN.upper(),
    "decomposed": unicodedata.normalize("NFD", CLEAN),
    "index without a name": cellwise(lambda cells: [cells[0].replace("id", ""), *cells[1:]]),
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "typographic minus": CLEAN.replace("-3.125", "\u22123.125"),
}


@pytest.mark.parametrize("how", SAVED)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, how):
    data = read(written(tmp_path / "Pumps 1.CSV", SAVED[how]), label="fault")
    inputs = [name.casefold() for name in data.layout.inputs]
    assert inputs == ["grösse", "mode=auto", "mode=manual", "pressure"]
    assert data.raw.tolist() == [
        [21.5, 1, 0, 1013.25],
        [22.75, 0, 1, 1009.5],
        [-3.125, 1, 0, 998.75],
        [19, 0, 1, 1001],
    ]
    assert [name.lower() for name in data.names] == ["none", "usé", "none", "usé"]


def test_short_files_do_not_mislead_the_detectors(tmp_path):
    path = written(tmp_path / "a.csv", "Pumps, March\nTemp, °C;label\n-6,81;™\n2,5;µm\n1;²\n")
    data = read(path)
    assert (data.layout.inputs, data.names) == (["Temp, °C"], ["™", "µm", "²"])
    assert data.raw.ravel() == pytest.approx([-6.81, 2.5, 1])


def test_a_single_row_settles_the_separator_when_the_title_also_names_the_label(tmp_path):
    path = written(tmp_path / "a.csv", "Data, label, March\nx|y|label\n1.5|2|a\n")
    assert opened(path).describe().classes == ("a",)


def test_another_code_page_can_be_named(tmp_path):
    path = written(tmp_path / "a.csv", "ток;класс\n1,5;да\n2;нет\n".encode("cp1251"))
    assert read(path, label="КЛАСС", encoding="windows-1251").names == ["да", "нет"]


@pytest.mark.parametrize("empty", ["", " ", "NaN", "n/a", "NULL", "-", "#DIV/0!"])
def test_an_empty_cell_counts_as_the_mean(tmp_path, empty):
    data = read(written(tmp_path / "a.csv", f"x,label\n1,a\n{empty},b\n5,a\n"))
    assert (data.layout.mean, data.layout.deviation) == ((3,), (2,))
    assert data.scaled.ravel().tolist() == [-1, 0, 1]


def test_rows_without_a_label_are_left_out_and_none_is_a_class(tmp_path, caplog):
    data = read(written(tmp_path / "a.csv", "x,label\n1,2.0\n2,\n3,10\n4,NA\n5,none\n6,2\n"))
    assert data.layout.classes == ("2", "10", "none")
    assert (data.raw.ravel().tolist(), data.names) == ([1, 3, 5, 6], ["2", "10", "none", "2"])
    assert "1 row without a label, the first being row 3" in caplog.text


def test_ids_times_and_free_text_are_not_inputs_and_are_not_sent_to_the_server(tmp_path):
    lines = [f"{n},{n},{n},2024-05-0{n % 2 + 1},Ann {n},same,{n},{n % 2}" for n in range(8)]
    header = "deviceId,Time,cycle_time,day,note,site,grid,label\n"
    path = written(tmp_path / "a.csv", header + "\n".join(lines))
    assert read(path).layout.inputs == ["cycle_time", "grid"]
    assert not re.search("Ann|2024-", opened(path).describe().model_dump_json())
    assert read(path, ignore="GRID").layout.inputs == ["cycle_time"]
    assert read(path, columns=["time", "grid"]).layout.inputs == ["Time", "grid"]
    with pytest.raises(InputError, match="cannot learn from the `columns` 'note'"):
        read(path, columns=["note", "grid"])


def test_codes_can_be_declared_categories(tmp_path):
    path = written(tmp_path / "a.csv", "gear,label\n1,a\n2.0,b\nR,a\n,b\n")
    data = read(path, categories=["gear"])
    assert data.layout.inputs == ["gear=1", "gear=2", "gear=R"]
    assert data.scaled.tolist() == [[1, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]


def test_a_row_is_reshaped_in_the_files_order_with_a_scale_for_each_channel(tmp_path):
    path = written(tmp_path / "a.csv", "id,z0,z1,a0,a1,label\n7,0,2,10,30,a\n8,2,0,30,10,b\n")
    data = read(path, shape=[2, 2])
    assert data.raw[0].tolist() == [[0, 2], [10, 30]]
    assert (data.layout.mean, data.layout.deviation) == ((1, 20), (1, 10))
    with pytest.raises(InputError, match="shape 3x2 takes 6 values, but the columns give 4"):
        read(path, shape=[3, 2])


def test_a_long_file_is_read_across_chunks(tmp_path):
    lines = [f"{'n/a' if n == 40_000 else n},{'ab'[n // 45_000]},{n % 3}" for n in range(50_000)]
    data = read(written(tmp_path / "a.csv", "x,y,label\n" + "\n".join(lines)))
    assert np.flatnonzero(np.isnan(data.raw[:, 0])).tolist() == [40_000]
    assert data.raw[-1].tolist() == [49_999, 0, 1]
    assert data.raw[:, 1].sum() == 45_000


def test_subjects_and_strata_follow_the_rows_that_are_taken(tmp_path):
    path = written(tmp_path / "a.csv", "who,x,label\nBo,1,z\nal,2,a\nbo,3,m\n")
    source = opened(path, subject="Who")
    assert (source.subjects.tolist(), source.strata.tolist()) == ([1, 0, 1], [2, 0, 1])
    part = source.take(np.array([2, 1]))
    assert (len(part), part.subjects.tolist()) == (2, [1, 0])
    assert part.describe().classes == ("a", "m")
    assert [column.name for column in part.describe().columns] == ["x"]
    assert source.take(np.array([], int)).describe().samples == 0


def test_many_numbers_are_a_regression(tmp_path):
    lines = "".join(f"{n},{n / 2}\n" for n in range(40))
    path = written(tmp_path / "a.csv", "x,price\n" + lines)
    with pytest.raises(InputError, match=r"'price' holds 40 different numbers.*`loss: mse`"):
        opened(path, label="price")
    data = read(path, regression=True, label="price")
    assert (data.layout.classes, data.layout.outputs, data.labels.dtype) == ((), 1, np.float32)
    prices = data.labels * data.layout.label_deviation + data.layout.label_mean
    assert prices == pytest.approx(np.arange(40) / 2, abs=1e-5)
    assert data.labels.std() == pytest.approx(1)
    assert np.bincount(opened(path, True, label="price").strata).tolist() == [4] * 10
    with pytest.raises(InputError, match="row 42, column 'price': 'dear' is no usable number"):
        opened(written(path, f"x,price\n{lines}1,dear\n"), True, label="price")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("x,label\n", "no rows of data"),
        ("x,y\n1,2\n", "no label column 'label'; it has 'x', 'y'"),
        ("Title\n\nx,label\n1,a\nabout 2,b\n3,a\n", "row 5, column 'x': 'about 2' is no usable"),
        ("x,label\n1,a\n10²,b\n", "row 3, column 'x': '10²'"),
        ("x,label\n1,a\ninf,b\n", "row 3, column 'x': 'inf'"),
        ("x,label\n1,a\n1e99,b\n", "row 3, column 'x': '1e99'"),
        ("x\tlabel\n7\ta\n1,234\tb\n", "row 3, column 'x': the comma in '1,234' may mark"),
        ("x,label\n1,a\n2,5,b\n", "row 3: 3 cells, but the header in row 1 has 2"),
        ("label,x,y\na,1,2\nb,1\n", "row 3: 2 cells, but the header in row 1 has 3"),
        ("x,X ,label\n1,2,a\n", "row 1, column 1: 'x' also names column 2"),
        ("a" * 200_000, "row 1: field larger than field limit"),
        ('x,label\n1,a\n2,"b\n3,a\n', "row 3: unexpected end of data"),
        (b"\x81\x8d\xff\x00\x90" * 50, "is not text"),
        ("c," * limits.MAX_COLUMNS + "label\n", "more than 10,000 columns"),
        ("x,label\n" + "".join(f"1,c{n}\n" for n in range(1001)), "more than 1,000 classes"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, text, message):
    with pytest.raises(InputError, match=f"a.csv.*{re.escape(message)}"):
        read(written(tmp_path / "a.csv", text))


def test_other_files_and_too_many_rows_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match=r"gone\.csv: No such file"):
        opened(tmp_path / "gone.csv")
    with pytest.raises(InputError, match="save a table as CSV"):
        opened(written(tmp_path / "a.mat", b"MATLAB"))
    monkeypatch.setattr(limits, "MAX_SAMPLES", 3)
    with pytest.raises(InputError, match="more than 3 rows"):
        opened(written(tmp_path / "a.csv", CLEAN), label="fault")
