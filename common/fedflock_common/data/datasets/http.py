"""Downloads one file with pooch, and continues where a broken transfer stopped."""

import io
import sys
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from fedflock_common.data.datasets.readers import import_library

_ATTEMPTS = 4
"""In a row, without getting further."""
_FIRST_WAIT_S = 1.0
_SILENCE_S = 30
_PARTIAL_CONTENT, _BAD_RANGE = 206, 416
_PASSING_FAULTS = (408, _BAD_RANGE, 429, 500, 502, 503, 504)


def download(url: str, target: Path, md5: str | None, max_bytes: int) -> None:
    """Complete `target`, which may hold the file's start. Raises OSError.

    After a failure it remains only if it is worth continuing.
    """
    pooch = import_library("pooch")
    print(f"downloading {url}", file=sys.stderr)
    had_start = target.exists()
    try:
        with _PartialFile(target, max_bytes) as file:
            _retrying(url, file)
    finally:
        if target.exists() and not target.stat().st_size:
            target.unlink()
    if md5 and (found := pooch.file_hash(target, "md5")) != md5:
        target.unlink()
        if not had_start:
            raise OSError(f"{url.rpartition('/')[2]} arrived with MD5 {found}, not {md5}")
        download(url, target, md5, max_bytes)


class _PartialFile(io.BufferedWriter):
    """A file that is appended to, up to a limit, since pooch has no limit of its own."""

    def __init__(self, path: Path, max_bytes: int) -> None:
        super().__init__(io.FileIO(path, "a"))
        self._max_bytes, self._version = max_bytes, ""

    def request_headers(self) -> dict[str, str]:
        # Ranges count the bytes as they are sent, so the server must not compress them.
        headers = {"User-Agent": f"fedflock/{version('fedflock')}", "Accept-Encoding": "identity"}
        if self.tell():
            headers["Range"] = f"bytes={self.tell()}-"
            headers |= {"If-Range": self._version} if self._version else {}
        return headers

    def note_response(self, response: Any, **_: Any) -> None:
        """Start again if the server sends the whole file, or has none as long as this."""
        if response.status_code in (200, _BAD_RANGE):
            self._empty()
        if response.status_code in (200, _PARTIAL_CONTENT):
            self._version = response.headers.get("ETag", response.headers.get("Last-Modified", ""))

    def write(self, data: Any, /) -> int:
        if self.tell() + len(data) > self._max_bytes:
            self._empty()
            raise OSError(f"it is larger than {self._max_bytes >> 30} GiB")
        return super().write(data)

    def _empty(self) -> None:
        self.seek(0)
        self.truncate()


def _retrying(url: str, file: _PartialFile) -> None:
    pooch, errors = import_library("pooch"), import_library("requests").exceptions
    failures, furthest = 0, file.tell()
    while True:
        downloader = pooch.HTTPDownloader(
            sys.stderr.isatty(),
            chunk_size=1 << 16,
            timeout=_SILENCE_S,
            headers=file.request_headers(),
            hooks={"response": file.note_response},
        )
        try:
            downloader(url, file, None)
            return
        except errors.RequestException as error:
            failures = 0 if file.tell() > furthest else failures + 1
            furthest = max(furthest, file.tell())
            is_refusal = isinstance(error, errors.SSLError) or (
                error.response is not None and error.response.status_code not in _PASSING_FAULTS
            )
            if is_refusal or failures >= _ATTEMPTS:
                raise
        print(f"trying again, from byte {file.tell():,}", file=sys.stderr)
        time.sleep(_FIRST_WAIT_S * 2 ** max(failures - 1, 0))
