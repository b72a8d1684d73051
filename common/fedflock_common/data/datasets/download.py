"""Getting a publisher's files into the data folder: whole, checked, and once."""

import hashlib
import shutil
import tarfile
import zipfile
import zlib
from http.client import HTTPException
from pathlib import Path
from typing import IO
from urllib.request import urlopen

from filelock import FileLock
from rich.console import Console
from rich.progress import DownloadColumn, Progress

from fedflock_common.data.datasets.catalog import DatasetInfo, Download
from fedflock_common.errors import InputError

_SILENCE_S = 30
_CHUNK_BYTES = 1 << 16
_MAX_BYTES = 4 << 30  # of a download or its content; the largest built-in set is under 0.5 GiB


def fill_folder(name: str, info: DatasetInfo, folder: Path) -> None:
    """Download and unpack what `folder` lacks. A filled folder is not written to."""
    if not _wanted(info, folder):
        return
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / f".{name}.lock"):
            # Work happens here and is renamed into place, so no reader sees half a file.
            scratch = folder / f".{name}.partial"
            # Asked again, since another process may have held the lock to do the same.
            for download in _wanted(info, folder):
                shutil.rmtree(scratch, ignore_errors=True)
                scratch.mkdir()
                try:
                    _install(download, folder, scratch)
                finally:
                    shutil.rmtree(scratch)
    except (OSError, HTTPException) as error:
        steps = "".join(
            f"\n  get {download.url}\n  and save it as {folder / download.path}"
            for download in _wanted(info, folder)
        )
        reason = getattr(error, "reason", error)
        raise InputError(f"cannot download {name} ({reason}). To do it by hand:{steps}") from error
    if missing := _missing(info, folder):
        raise InputError(
            f"{missing[0]} is missing: restore it, or delete "
            f"{folder / missing[0].relative_to(folder).parts[0]} to download {name} again"
        )


def _missing(info: DatasetInfo, folder: Path) -> list[Path]:
    return [folder / file for file in info.files if not (folder / file).exists()]


def _wanted(info: DatasetInfo, folder: Path) -> list[Download]:
    if not _missing(info, folder):
        return []
    return [d for d in info.downloads if d.unpacks_to or not (folder / d.path).exists()]


def _install(download: Download, folder: Path, scratch: Path) -> None:
    saved = folder / download.path
    if download.unpacks_to is None:
        saved.parent.mkdir(parents=True, exist_ok=True)
        _download(download, scratch).replace(saved)
    elif not (folder / download.unpacks_to).exists():
        archive = saved if saved.exists() else _download(download, scratch)
        try:
            _unpack(archive, download.unpacks_to, scratch).replace(folder / download.unpacks_to)
        except (tarfile.TarError, zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
            origin = saved if archive == saved else download.url
            raise InputError(f"cannot unpack {origin}: {error}") from error


def _download(download: Download, scratch: Path) -> Path:
    target = scratch / Path(download.path).name
    digest = hashlib.md5(usedforsecurity=False)
    console = Console(stderr=True)
    progress = Progress(
        *Progress.get_default_columns(),
        DownloadColumn(),
        console=console,
        disable=not console.is_terminal,
    )
    with urlopen(download.url, timeout=_SILENCE_S) as reply, target.open("wb") as file, progress:
        size = reply.length
        if not console.is_terminal:
            console.out(f"downloading {download.url}", highlight=False)
        bar = progress.add_task(target.name, total=size)
        while chunk := reply.read(_CHUNK_BYTES):
            if max(size or 0, file.tell()) > _MAX_BYTES:
                raise OSError(f"{target.name} is larger than {_MAX_BYTES >> 30} GiB")
            file.write(chunk)
            digest.update(chunk)
            progress.advance(bar, len(chunk))
        if size is not None and file.tell() != size:
            raise OSError(f"{target.name} broke off after {file.tell()} of {size} bytes")
    if download.md5 not in (None, digest.hexdigest()):
        raise OSError(f"{target.name} arrived with MD5 {digest.hexdigest()}, not {download.md5}")
    return target


def _unpack(archive: Path, root: str, scratch: Path) -> Path:
    """Unpack `archive` in `scratch` and return its folder `root`."""
    _extract(archive, scratch)
    inner = scratch / f"{root}.zip"  # UCI wraps the authors' archive in one of its own
    if not (scratch / root).is_dir() and inner.is_file():
        _extract(inner, scratch)
    if not (scratch / root).is_dir():
        raise ValueError(f"it holds no folder {root!r}")
    return scratch / root


def _extract(archive: Path, into: Path) -> None:
    """Only plain files, and none outside `into`."""
    if archive.suffix == ".zip":
        with zipfile.ZipFile(archive) as zipped:
            _check_size(sum(member.file_size for member in zipped.infolist()))
            zipped.extractall(into)
    else:
        with tarfile.open(archive) as tarred:
            _check_size(sum(member.size for member in tarred))
            # Not extractall: Raspberry Pi OS Bookworm's Python, 3.11.2, has no filter for it.
            for member in tarred:
                if member.isfile() and (content := tarred.extractfile(member)):
                    _write_inside(into, member.name, content)


def _write_inside(folder: Path, name: str, content: IO[bytes]) -> None:
    path = (folder / name).resolve()
    if not path.is_relative_to(folder.resolve()):
        raise ValueError(f"{name!r} would land outside the destination")
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        shutil.copyfileobj(content, file)


def _check_size(size: int) -> None:
    if size > _MAX_BYTES:
        raise ValueError(f"its content is larger than {_MAX_BYTES >> 30} GiB")
