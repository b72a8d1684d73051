"""Trains the scheduler's policy in a process of its own."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

from fedflock_common.errors import FedflockError
from fedflock_common.tensors.weights import decode, encode
from fedflock_server.scheduling import Policy, SchedulingProblem


class PolicyTrainer:
    """Trains one PPO scheduling policy in a child process, so that the server stays responsive."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._closed = folder, False
        self._process: subprocess.Popen[bytes] | None = None

    def start(self) -> subprocess.Popen[bytes]:
        """Calling this early lets the process import its libraries while the devices join."""
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-m", __name__, str(os.getpid())],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=self._folder,  # so that no file in the user's folder shadows a module
            start_new_session=True,  # Ctrl-C is for the server, which then ends it
        )
        return self._process

    def train(self, problem: SchedulingProblem, seed: int) -> Policy:
        request = json.dumps([problem.parents, problem.seconds.tolist(), problem.layers, seed])
        process = self.start()
        if self._closed:  # on another thread, just before the process started
            self.close()
        policy, errors = process.communicate(request.encode())
        if process.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
            raise FedflockError(f"training the scheduler failed ({cause}); try scheduler: heft")
        return decode(policy)

    def close(self) -> None:
        self._closed = True
        if self._process:
            self._process.kill()
            self._process.wait()


def _end_with(server: int) -> None:
    while os.getppid() == server:
        time.sleep(0.2)
    os._exit(1)


def _main() -> None:
    if os.name == "posix":  # elsewhere an orphan keeps its parent's id
        threading.Thread(target=_end_with, args=(int(sys.argv[1]),), daemon=True).start()
    from fedflock_server.scheduling.training import train_policy

    if request := sys.stdin.read():  # empty if the server has died
        parents, seconds, layers, seed = json.loads(request)
        problem = SchedulingProblem(tuple(map(tuple, parents)), np.array(seconds), layers)
        sys.stdout.buffer.write(encode(train_policy(problem, seed)))


if __name__ == "__main__":
    _main()
