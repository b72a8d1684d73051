"""Driving a real Docker engine. Everything made here has a name or a label of its own."""

import json
import os
import shutil
import subprocess
import time
import uuid
from functools import cache
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LABEL = "fedflock.test"
PATIENCE_S = 600


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    if result.returncode:
        pytest.fail(f"{command} failed:\n{result.stdout[-4000:]}\n{result.stderr[-4000:]}")
    return result.stdout.strip()


def docker(*arguments):
    return run("docker", *arguments)


def succeeds(*command):
    found = shutil.which(command[0])
    return found and not subprocess.run(command, capture_output=True).returncode


def unavailable(reason):
    """Skip the calling test. In CI, where it must run, fail."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


@cache
def compose_command():
    if not succeeds("docker", "info"):
        unavailable("no Docker engine answers this user")
    for command in (["docker", "compose"], ["docker-compose"]):
        if succeeds(*command, "version"):
            return command
    return unavailable("neither `docker compose` nor `docker-compose` is installed")


class Project:
    """One compose file under a project name of its own."""

    def __init__(self, file, environment, *more_files):
        self.name = f"fedflock-test-{uuid.uuid4().hex[:8]}"
        self._log = file.with_name(f"{self.name}.log")
        files = [word for path in (file, *more_files) for word in ("-f", str(path))]
        self._command = [*compose_command(), "-p", self.name, *files]
        self._environment = {**os.environ, "COMPOSE_HTTP_TIMEOUT": "600", **environment}
        self._process = None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            self._process.kill()
            self._process.wait()
            print(self.log())  # pytest shows it for a test that failed.
        self.compose("down", "--volumes", "--timeout", "1")

    def compose(self, *arguments):
        return run(*self._command, *arguments, env=self._environment)

    def start(self, *options):
        """`up`, in the foreground of a process of its own, as a person would run it."""
        with self._log.open("a") as log:
            self._process = subprocess.Popen(
                [*self._command, "up", "--no-color", *options],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )

    def wait(self, timeout_s=PATIENCE_S):
        """For `up` to return by itself. Gives its exit status."""
        return self._process.wait(timeout_s)

    def wait_until(self, condition, even_after_up=False):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert even_after_up or self._process.poll() is None, "the testbed ended too soon"
            assert time.monotonic() < deadline, "waited too long"
            time.sleep(0.5)

    def log(self):
        return self._log.read_text(errors="replace")

    def containers(self):
        """`docker inspect`, by service."""
        ids = docker("ps", "-aq", "--filter", f"label=com.docker.compose.project={self.name}")
        found = json.loads(docker("inspect", *ids.split())) if ids else []
        return {one["Config"]["Labels"]["com.docker.compose.service"]: one for one in found}

    def execute(self, service, *command):
        return docker("exec", self.containers()[service]["Id"], *command)
