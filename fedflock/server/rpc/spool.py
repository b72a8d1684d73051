"""An update on its way in. A large one waits on disk, so memory does not grow with the cohort."""

import mmap
import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from fedflock.common.codec import Codec, read_update
from fedflock.common.errors import PeerError
from fedflock.common.tensors import Weights, check_update
from fedflock.common.transfer import SMALL_MODEL_BYTES, Digest
from fedflock.common.work import Transfer
from fedflock.server.store import write_failure
from fedflock.v1.work_pb2 import Blob


class Spool:
    """Its file has no name, so it goes when the last reference does, or the process."""

    def __init__(self, announced: Blob, folder: Path, codec: Codec, base: Weights) -> None:
        """`base` is the model that the device was sent."""
        self._codec, self._base = codec, base
        self.announced, self.received = announced, 0
        self._folder = folder
        # Not a SpooledTemporaryFile: on a full disk it would lose bytes as it rolls over.
        self._file: IO[bytes] = BytesIO()
        if announced.size > SMALL_MODEL_BYTES:
            try:
                self._file = TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
            except OSError as error:
                raise write_failure(folder, error) from error
        weakref.finalize(self, self._file.close)
        self._hash = Digest()
        self._lock = threading.Lock()  # a thread may outlive the stream that started it
        self._seconds = 0.0

    @property
    def measured(self) -> Transfer | None:
        return Transfer(self.received, self._seconds) if self.received else None

    @contextmanager
    def timed(self) -> Iterator[None]:
        started = time.perf_counter()
        try:
            yield
        finally:
            self._seconds += time.perf_counter() - started

    def add(self, offset: int, piece: bytes) -> None:
        if not piece or offset + len(piece) > self.announced.size:
            raise PeerError("its pieces do not add up to the size that it announced")
        with self._lock:
            fresh = memoryview(piece)[self.received - offset :]
            self._hash.update(fresh)
            try:
                while fresh:
                    written = self._file.write(fresh)
                    self.received += written
                    fresh = fresh[written:]
            except OSError as error:
                raise write_failure(self._folder, error) from error

    def check(self) -> None:
        if self._hash.digest() != self.announced.digest:
            raise PeerError("its digest is not the one announced")
        check_update(self.read(), self._base)

    def read(self) -> Weights:
        if isinstance(self._file, BytesIO):
            return read_update(self._file.getvalue(), self._codec, self._base)
        mapped = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return read_update(memoryview(mapped), self._codec, self._base)
