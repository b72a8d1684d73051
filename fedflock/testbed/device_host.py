"""A process for each emulated device.

They are forked from one host that has imported torch, which saves each of them seconds and most
of its memory. The host lives until its standard input closes, so nothing outlives the launcher.
"""

import asyncio
import logging
import multiprocessing
import os
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from multiprocessing.connection import wait
from pathlib import Path

from pydantic import TypeAdapter

from fedflock_client.options import DeviceOptions
from fedflock_common.errors import FedflockError
from fedflock_common.io.text import printable

_OPTIONS = TypeAdapter(list[DeviceOptions])


class DeviceHost:
    def __init__(self, folder: Path) -> None:
        """It loads from now on, and starts no device until it is told to."""
        self._started = False
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, Path.cwd()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,  # where no file of the user's can hide a module
            start_new_session=True,  # Ctrl-C is for the launcher, which then ends it
        )

    def start(self, devices: Sequence[DeviceOptions]) -> None:
        assert self._process.stdin
        self._started = True
        with suppress(BrokenPipeError):  # `next_death` will tell
            # Through a pipe, since anyone may read a command line, and it holds the invite.
            self._process.stdin.write(_OPTIONS.dump_json(list(devices)) + b"\n")
            self._process.stdin.flush()

    def next_death(self) -> str | None:
        """Wait for a device to end by itself, and say how. None once there are no devices."""
        assert self._process.stdout
        return self._process.stdout.readline().decode().strip() or None

    def close(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        if not self._started:
            self._process.kill()  # it may be loading still
        self._process.wait()


def _end_with_host() -> None:
    if host := multiprocessing.parent_process():
        host.join()
        os._exit(1)


def _device(options: DeviceOptions) -> None:
    from fedflock_client.device import run_device

    threading.Thread(target=_end_with_host, daemon=True).start()
    os.dup2(2, 1)  # the host's own output is a channel to the launcher
    logging.getLogger("fedflock").addHandler(logging.NullHandler())  # the server reports for it
    try:
        asyncio.run(run_device(options))
    except FedflockError as error:
        print(f"{options.name}: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)


def _main() -> None:
    import torch.fx.experimental.symbolic_shapes  # noqa: F401  # build_model would: 0.7 s, 35 MB

    import fedflock_client.device
    import fedflock_client.learners.worker  # noqa: F401

    os.chdir(sys.argv[1])  # a user's code may open files as it does in the launcher
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    living = {}
    for options in _OPTIONS.validate_json(sys.stdin.readline() or "[]"):
        process = context.Process(target=_device, args=(options,), name=options.name)  # type: ignore[attr-defined]
        process.start()
        living[process.sentinel] = process
    everyone = list(living.values())

    def end_all() -> None:
        sys.stdin.read()
        for process in everyone:
            process.kill()

    threading.Thread(target=end_all, daemon=True).start()
    while living:
        for sentinel in wait(list(living)):
            process = living.pop(sentinel)
            process.join()
            if process.exitcode:
                with suppress(BrokenPipeError):
                    os.write(1, f"{process.name} ended with status {process.exitcode}\n".encode())
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    _main()
