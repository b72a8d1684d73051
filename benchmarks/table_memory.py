"""Measures the memory in which a device loads a large table.

    python -m benchmarks.table_memory FOLDER --megabytes 1000 --columns 100

It writes a table into FOLDER, and deletes it afterwards. A new process then does what a device does
before its first round. The figure is that process's peak resident memory, less what it had after
its imports. It needs Linux.
"""

import argparse
import gzip
import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from pathlib import Path

import numpy as np

from fedflock_common.data.own_data import OwnData, negotiate_layout, open_source
from fedflock_common.data.own_data.holdout import hold_out, holdout_findings
from fedflock_common.data.own_data.suspect_columns import column_findings

BLOCK_ROWS = 5000
LIBRARIES = {".parquet": "pyarrow.parquet", ".xlsx": "python_calamine"}


def write_table(path: Path, megabytes: int, columns: int, missing: float) -> int:
    """Write as many rows as make a CSV file of this size, and return their number."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(BLOCK_ROWS, columns)).round(4)
    values[rng.random(values.shape) < missing] = np.nan
    labels, names = rng.choice(["ok", "worn"], BLOCK_ROWS), [f"x{n}" for n in range(columns)]
    rows = [[*row, str(label)] for row, label in zip(values.tolist(), labels, strict=True)]
    block = "".join(",".join(map(str, row)) + "\n" for row in rows).replace("nan", "NA").encode()
    blocks = -(-megabytes * 10**6 // len(block))
    if path.suffix == ".parquet":
        import pyarrow.parquet

        # The blocks differ, since Parquet would store repeated values only once.
        shifted = ([*(values + rng.random()).T, labels] for _ in range(blocks))
        tables = [pyarrow.table(each, [*names, "label"]) for each in shifted]
        pyarrow.parquet.write_table(pyarrow.concat_tables(tables), path)
    elif path.suffix == ".xlsx":
        import xlsxwriter

        with xlsxwriter.Workbook(path, {"constant_memory": True}) as book:
            sheet = book.add_worksheet()
            for number, row in enumerate([[*names, "label"], *rows * blocks]):
                sheet.write_row(number, 0, [None if cell != cell else cell for cell in row])
    else:
        pack = gzip.compress if path.suffix == ".gz" else bytes
        with path.open("wb") as file:
            file.write(pack(",".join([*names, "label\n"]).encode()))
            file.writelines([pack(block)] * blocks)
    return blocks * BLOCK_ROWS


def resident_bytes(field: str) -> int:
    return 1024 * int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0])


def peak_of_loading(path: Path) -> int:
    import_module(LIBRARIES.get(path.suffix, "clevercsv"))
    before = resident_bytes("VmRSS")
    source = open_source(path.name, path.parent, OwnData(), regression=False)
    layout = negotiate_layout(OwnData(), False, {"device": source.describe()}, None)
    sets = hold_out(source, layout, "content", seed=0)
    holdout_findings(source, layout, "content")
    column_findings(source, layout)
    sets.train.batch(np.arange(32))
    return resident_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--megabytes", type=int, default=1000, help="of the table as CSV")
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--missing", type=float, default=0, help="the share of cells that are NA")
    parser.add_argument("--format", choices=["csv", "csv.gz", "parquet", "xlsx"], default="csv")
    options = parser.parse_args()
    path = options.folder / f"table_memory.{options.format}"
    try:
        rows = write_table(path, options.megabytes, options.columns, options.missing)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            peak = pool.submit(peak_of_loading, path).result()
    finally:
        path.unlink(missing_ok=True)
    as_float32 = 4 * rows * options.columns
    print(
        f"{options.format}, {rows:,} x {options.columns}: float32 {as_float32 / 1e6:.0f} MB, peak "
        f"{peak / 1e6:.0f} MB, which is {peak / as_float32:.2f} times as much"
    )


if __name__ == "__main__":
    main()
