"""Reads a Parquet file a batch at a time, with pyarrow."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from fedflock_common.data.datasets.readers import import_library
from fedflock_common.data.own_data import limits
from fedflock_common.data.own_data.cells import Cells, Mark
from fedflock_common.data.own_data.names import tidy
from fedflock_common.data.own_data.table_files.containers import reporting_damage
from fedflock_common.data.own_data.table_files.grid import Chunk, Request
from fedflock_common.errors import InputError

_BATCH_ROWS = 8192
_PANDAS_INDEX = "__index_level_"


@contextmanager
def open_parquet(path: Path, request: Request) -> Iterator["ParquetGrid"]:
    parquet = import_library("pyarrow.parquet")
    with reporting_damage(path):
        file = parquet.ParquetFile(path, buffer_size=1 << 16, pre_buffer=False)
    with file:
        yield ParquetGrid(path, file, request)


class ParquetGrid:
    """The columns of a Parquet file. Rows are numbered as in a CSV file, from 2."""

    header_row = 1
    columns_at_once = 8  # pyarrow keeps about 4 MB for each column that it is reading
    mark: Mark | None = None

    def __init__(self, path: Path, file: Any, request: Request) -> None:
        self._path, self._file, self._stored = path, file, file.schema_arrow.names
        if len(self._stored) > limits.MAX_COLUMNS:
            raise InputError(f"{path} has more than {limits.MAX_COLUMNS:,} columns")
        names = ["" if name.startswith(_PANDAS_INDEX) else tidy(name) for name in self._stored]
        if request.header is False or (request.header is not True and request.header[0] == "1"):
            names = [name and str(place + 1) for place, name in enumerate(names)]
        self.names: Sequence[str] = names

    def chunks(self, places: Sequence[int], label: int | None) -> Iterator[Chunk]:
        limits.check_rows(str(self._path), self._file.metadata.num_rows, len(places))
        names, first = [self._stored[place] for place in places], 2
        with reporting_damage(self._path):
            for batch in self._file.iter_batches(_BATCH_ROWS, columns=names, use_threads=False):
                rows, first = np.arange(first, first + len(batch)), first + len(batch)
                yield rows, [_cells(batch.column(name)) for name in names]


def _cells(column: Any) -> Cells:
    from pyarrow import types

    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if types.is_integer(column.type) or types.is_floating(column.type):
        return np.asarray(column.to_numpy(zero_copy_only=False))  # null becomes NaN
    if types.is_nested(column.type) or types.is_duration(column.type):
        return ["" if value is None else str(value) for value in column.to_pylist()]
    if "binary" in str(column.type) or "extension" in str(column.type):
        return [_text(value) for value in column.to_pylist()]
    return [value or "" for value in column.cast("string").to_pylist()]


def _text(value: object) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value or "")
