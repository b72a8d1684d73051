"""Runs each emulated device in its own process.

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
from importlib import import_module
from multiprocessing.connection import wait
from pathlib import Path

from pydantic import TypeAdapter

from fedflock_client.options import DeviceOptions
from fedflock_common.errors import FedflockError
from fedflock_common.io.text import printable

_OPTIONS = TypeAdapter(list[DeviceOptions])


class DeviceHost:
    """Controls the helper process that imports torch once and forks the emulated devices."""

    def __init__(self, folder: Path) -> None:
        """Start the helper process, which imports its modules and then waits for `start`."""
        self._started = False
        # If the server's datasets needed these, each device would spend 2 s and 150 MB on them.
        libraries = sys.modules.keys() & {"medmnist", "torchvision"}
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, Path.cwd(), *libraries],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=folder,  # so that the user's files cannot shadow a module
            start_new_session=True,  # Ctrl-C reaches only the launcher, which closes the host
        )

    def start(self, devices: Sequence[DeviceOptions]) -> None:
        assert self._process.stdin
        self._started = True
        with suppress(BrokenPipeError):  # `wait_for_failure` detects that the host has exited
            # The options contain the invite, and other users can read a command line.
            self._process.stdin.write(_OPTIONS.dump_json(list(devices)) + b"\n")
            self._process.stdin.flush()

    def wait_for_failure(self) -> str | None:
        """Wait for a device to fail and describe its exit. Return None once all have exited."""
        assert self._process.stdout
        return self._process.stdout.readline().decode().strip() or None

    def close(self) -> None:
        assert self._process.stdin
        with suppress(BrokenPipeError):
            self._process.stdin.close()
        if not self._started:
            self._process.kill()  # it may be loading still
        self._process.wait()


def _exit_with_host() -> None:
    if host := multiprocessing.parent_process():
        host.join()
        os._exit(1)


def _device_main(options: DeviceOptions) -> None:
    from fedflock_client.device import run_device

    threading.Thread(target=_exit_with_host, daemon=True).start()
    os.dup2(2, 1)  # the host's standard output is its pipe to the launcher
    logging.getLogger("fedflock").addHandler(logging.NullHandler())  # the server logs the events
    try:
        asyncio.run(run_device(options))
    except FedflockError as error:
        print(f"{options.name}: {printable(str(error))}", file=sys.stderr)
        sys.exit(1)


def _main() -> None:
    # Each device's first build_model would import this, which takes 0.7 s and 35 MB.
    import torch.fx.experimental.symbolic_shapes  # noqa: F401

    import fedflock_client.device
    import fedflock_client.learners.worker  # noqa: F401

    for library in sys.argv[2:]:
        import_module(library)
    os.chdir(sys.argv[1])  # a user's code may open files as it does in the launcher
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    running = {}
    for options in _OPTIONS.validate_json(sys.stdin.readline() or "[]"):
        process = context.Process(target=_device_main, args=(options,), name=options.name)  # type: ignore[attr-defined]
        process.start()
        running[process.sentinel] = process
    processes = list(running.values())

    def kill_all() -> None:
        sys.stdin.read()
        for process in processes:
            process.kill()

    threading.Thread(target=kill_all, daemon=True).start()
    while running:
        for sentinel in wait(list(running)):
            process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                with suppress(BrokenPipeError):
                    os.write(1, f"{process.name} ended with status {process.exitcode}\n".encode())
    os._exit(0)  # unloading torch takes a second


if __name__ == "__main__":
    _main()
