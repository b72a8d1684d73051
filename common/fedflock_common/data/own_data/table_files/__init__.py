"""Reads a table from text, a workbook or a Parquet file, whichever the file's content is."""

from fedflock_common.data.own_data.table_files.reading import read_columns, read_labelled

__all__ = ["read_columns", "read_labelled"]
