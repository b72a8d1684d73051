"""Tells a file's format from its first bytes, and opens compressed files."""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, Literal

from fedflock_common.data.datasets.readers import import_library
from fedflock_common.data.own_data.names import listing
from fedflock_common.errors import InputError

Format = Literal["text", "gzip", "bzip2", "xz", "zstd", "zip", "workbook", "parquet"]

_SIGNATURES: dict[bytes, Format] = {
    b"\x1f\x8b": "gzip",
    **{b"BZh%d1AY&SY" % level: "bzip2" for level in range(1, 10)},
    b"\xfd7zXZ\0": "xz",
    b"\x28\xb5\x2f\xfd": "zstd",
    b"PK\x03\x04": "zip",
    b"\xd0\xcf\x11\xe0": "workbook",
    b"PAR1\x15": "parquet",
}
_WORKBOOK_MEMBERS = {"[Content_Types].xml", "content.xml"}
_NAMED: dict[str, Format] = {".parquet": "parquet", ".xlsx": "workbook", ".ods": "workbook"}


def file_format(path: Path) -> Format:
    """The content decides, since loggers write text into files named .xls."""
    with path.open("rb") as file:
        start = file.read(10)
    found = (format for signature, format in _SIGNATURES.items() if start.startswith(signature))
    format = next(found, _NAMED.get(path.suffix.lower(), "text"))
    if format == "zip":
        with reporting_damage(path), zipfile.ZipFile(path) as archive:
            return "workbook" if _WORKBOOK_MEMBERS & set(archive.namelist()) else "zip"
    return format


@contextmanager
def reporting_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # the libraries raise nearly anything on a damaged file
        cause = str(error).strip().partition("\n")[0][:200]
        raise InputError(f"cannot read {path}, which may be damaged: {cause}") from error


@contextmanager
def decompressed(path: Path, format: Format) -> Iterator[IO[bytes]]:
    file: Any
    if format == "zip":
        with zipfile.ZipFile(path) as archive:
            file = archive.open(_only_member(path, archive))
    elif format == "zstd":
        file = io.BufferedReader(import_library("pyarrow").input_stream(str(path), "zstd"))
    else:
        openers: dict[Format, Any] = {"gzip": gzip.open, "bzip2": bz2.open, "xz": lzma.open}
        file = openers.get(format, open)(path, "rb")
    with file:
        yield file


def _only_member(path: Path, archive: zipfile.ZipFile) -> str:
    names = [
        member.filename
        for member in archive.infolist()
        if not (member.is_dir() or Path(member.filename).name.startswith("."))
    ]
    if len(names) != 1:
        held = listing(names) or "no file"
        raise InputError(f"{path} holds {held}; unpack it, and name one table or folder")
    return names[0]
