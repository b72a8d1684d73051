"""Runs iproute2's `tc` and `ip`, and turns their failures into errors that say what to do."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable
from contextlib import suppress

from fedflock_common.errors import FedflockError


class MissingKernelFeature(FedflockError):
    """The kernel lacks the queueing discipline, filter, action or device that was asked for."""


def run(command: str) -> str:
    """Run a `tc ...` or `ip ...` line, and return what it printed."""
    program, *arguments = command.split()
    result = subprocess.run(
        [_find(program), *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "LC_ALL": "C"},
        start_new_session=True,  # Ctrl-C must not stop the command that cleans up.
    )
    if result.returncode:
        raise _explain(command, result.stderr)
    return result.stdout


def query(command: str) -> list[dict[str, object]]:
    """Run a command that has the `-json` option, and return its parsed output."""
    rows: list[dict[str, object]] = json.loads(run(command) or "[]")
    return rows


class BatchProcess:
    """A long-lived `tc -batch` process, which avoids starting a process for each rate change."""

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [_find("tc"), "-batch", "-"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    def send(self, commands: Iterable[str]) -> None:
        """Queue `tc ...` lines. tc stops at one that fails, which the next call reports."""
        assert self._process.stdin and self._process.stderr
        if self._process.poll() is not None:
            raise _explain("tc -batch", self._process.stderr.read().decode(errors="replace"))
        if text := "".join(command.removeprefix("tc ") + "\n" for command in commands):
            with suppress(BrokenPipeError):
                self._process.stdin.write(text.encode())

    def close(self) -> None:
        self._process.communicate()


def _find(program: str) -> str:
    # A non-root PATH often lacks sbin, and the useful error for that user is about NET_ADMIN.
    path = shutil.which(program) or shutil.which(program, path="/usr/sbin:/sbin")
    if path is None:
        raise FedflockError(f"`{program}` is not installed: install iproute2, or use --relay")
    return path


def _explain(command: str, stderr: str) -> FedflockError:
    message = " ".join(stderr.split()) or "it was killed"
    if "not permitted" in message:
        return FedflockError(
            "shaping with tc needs NET_ADMIN: run as root, give the container "
            "`cap_add: [NET_ADMIN]`, or use --relay"
        )
    missing = ("unknown", "not found", "not supported", "no such file", "failed to load")
    is_missing = any(words in message.lower() for words in missing)
    kind = MissingKernelFeature if is_missing else FedflockError
    return kind(f"`{command}` failed: {message}")
