"""Trains the scheduler's policy in a process of its own, which loads while the devices join."""

import asyncio
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

from fedflock.common.errors import FedflockError
from fedflock.common.tensors import decode, encode
from fedflock.server.scheduling import Policy, Problem


class Planner:
    """Good for one policy."""

    def __init__(self, folder: Path) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=folder,  # where no file of the user's can hide a module
            start_new_session=True,  # Ctrl-C is for the server, which then ends it
        )

    async def train(self, problem: Problem, seed: int) -> Policy:
        request = json.dumps([problem.parents, problem.seconds.tolist(), problem.layers, seed])
        policy, errors = await asyncio.to_thread(self._process.communicate, request.encode())
        if self._process.returncode:
            cause = errors.decode(errors="replace").strip().rpartition("\n")[2] or "it was killed"
            raise FedflockError(f"training the scheduler failed ({cause}); try scheduler: heft")
        return decode(policy)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _main() -> None:
    from fedflock.server.scheduling.training import train_policy

    if request := sys.stdin.read():  # empty if the server has died
        parents, seconds, layers, seed = json.loads(request)
        problem = Problem(tuple(map(tuple, parents)), np.array(seconds), layers)
        sys.stdout.buffer.write(encode(train_policy(problem, seed)))


if __name__ == "__main__":
    _main()
