"""Runs trials side by side: in local processes, or on a Ray cluster."""

import logging
import multiprocessing
import os
import signal
import socket
import tempfile
import threading
from collections.abc import Generator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from contextlib import closing
from multiprocessing.connection import Connection, wait
from pathlib import Path
from urllib.parse import urlsplit

from fedflock.simulation.study.plan import Trial
from fedflock.simulation.study.results import Result, condense
from fedflock_common.data.datasets.loading import default_folder
from fedflock_common.errors import FedflockError, InputError, require_extra

Outcome = Result | FedflockError
Outcomes = Generator[tuple[Trial, Outcome], None, None]
"""In the order that they end. Closing it stops the runs under way."""


def run_trial(trial: Trial, out: Path, data: Path | None) -> Outcome:
    import torch

    from fedflock.simulation.simulator import simulate

    torch.set_num_threads(1)  # sums, and so results, vary with the number of threads
    logging.getLogger("fedflock").setLevel(logging.ERROR)
    try:
        summary = simulate(trial.workflow(), out, data or default_folder(), report=False)
        return condense(trial, summary, out)
    except FedflockError as error:
        return error


def in_processes(trials: Sequence[Trial], runs: Path, data: Path | None, jobs: int) -> Outcomes:
    """Each run has a folder in `runs`, from which it resumes."""
    context = multiprocessing.get_context("spawn")
    lifeline, held = context.Pipe(duplex=False)
    pool = ProcessPoolExecutor(min(jobs, len(trials)), context, _follow_parent, (lifeline,))
    with closing(lifeline), pool, closing(held):
        futures = {pool.submit(run_trial, trial, runs / trial.id, data): trial for trial in trials}
        try:
            for future in as_completed(futures):
                yield futures[future], future.result()
        except BrokenProcessPool:
            raise FedflockError(
                "a run's process died, perhaps for lack of memory. "
                "Repeat the command to go on, with fewer --jobs"
            ) from None


def _follow_parent(lifeline: Connection) -> None:
    """End when the parent lets go of the pipe, however it does. A run survives that."""

    def watch() -> None:
        wait([lifeline])
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


def on_ray(trials: Sequence[Trial], address: str, data: Path | None) -> Outcomes:
    """A run takes one of the cluster's CPUs. The nodes need not share a disk."""
    require_extra("ray", "ray")
    import ray

    try:
        if address != "auto":
            _knock(address)
        ray.init(address, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise InputError(f"--ray {address}: cannot join that cluster: {error}") from None
    try:
        remote = ray.remote(num_cpus=1)(_run_on_node)
        pending = {remote.remote(trial, data): trial for trial in trials}
        while pending:
            (done,), _ = ray.wait(list(pending))
            try:
                outcome = ray.get(done)
            except ray.exceptions.RayError as error:
                outcome = FedflockError(str(error).strip().splitlines()[-1])
            yield pending.pop(done), outcome
    finally:
        ray.shutdown()


def _knock(address: str) -> None:
    """Ray would retry a wrong address for minutes."""
    place = urlsplit(address if "://" in address else f"//{address}")
    if not (place.hostname and place.port):
        raise ValueError("write HOST:PORT, as `ray start --head` prints it, or auto")
    socket.create_connection((place.hostname, place.port), timeout=10).close()


def _run_on_node(trial: Trial, data: Path | None) -> Outcome:
    with tempfile.TemporaryDirectory(prefix="fedflock-") as out:
        return run_trial(trial, Path(out), data)
