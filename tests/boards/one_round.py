"""A server from this environment, and a device from another."""

import sys
from pathlib import Path

import numpy as np

from tests.compose.engine import run

TASK = {"dataset": {"label": "y"}, "model": "lenet", "max_rounds": 1}
WORKFLOW = {"scheduler": "heft", "fleet": {"devices": 1}, "tasks": {"bars": TASK}}


def uv(*arguments):
    return run(sys.executable, "-m", "uv", "--no-python-downloads", *arguments)


def make_venv(folder, version):
    """Returns its interpreter. The Python of that version must be on PATH, or in pyenv."""
    in_pyenv = Path.home().glob(f".pyenv/versions/{version}.*/bin/python")
    uv("venv", "--python", next(in_pyenv, version), folder)
    return folder / "bin/python"


def save_bars(path):
    """Noise with an upright or a level bar. As an .npz, which the base install can read."""
    images = np.random.default_rng(0).random((56, 1, 28, 28), np.float32)
    images[0::2, :, 12:16, :] += 2
    images[1::2, :, :, 12:16] += 2
    np.savez(path, x=images, y=np.arange(len(images)) % 2)


def train_a_round(terminals, python, timeout_s=300):
    """With a device that runs on the interpreter `python`."""
    save_bars(terminals.folder / "bars.npz")
    terminals.workflow(WORKFLOW)
    server = terminals.server()
    options = ("--join-file", "invite", "--state", "state", "--data", "bars=bars.npz")
    client = (python, "-m", "fedflock", "client", "--name", "board", "--threads", 1, *options)
    run(*client, cwd=terminals.folder, timeout=timeout_s)
    assert_trained(terminals, server)


def assert_trained(terminals, server):
    assert server.wait() == 0, server.output
    ((device,),) = [each["devices"] for each in terminals.rounds()]
    assert (device["id"], device["outcome"]) == ("board", "accepted")
    assert device["samples"] > 0 and 0 < device["loss"] < 1
