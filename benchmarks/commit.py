"""The size and time of a commit as the fleet grows: python -m benchmarks.commit

The real coordinator runs rounds of ten devices with a tiny model, and the real store commits them.
The time is that of encoding the changes and writing them to disk. Each figure is a median.
"""

import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.selection import run_rounds, timed
from fedflock_common.tensors.weights import encode
from fedflock_server.jobs.checkpoints import Checkpoint
from fedflock_server.jobs.store import Store
from fedflock_server.state.run_state import RunState

COHORT_SIZE, ROUNDS = 10, 30
MODEL = encode({"weight": np.ones(250, np.float32)})

if __name__ == "__main__":
    encoding, writing = timed(RunState, "take_changes"), timed(Store, "commit")
    for selector in ("adaptive", "fedcsga"):
        for devices in (50, 500, 5000):
            del encoding[:], writing[:]
            commits = run_rounds(selector, devices, COHORT_SIZE, ROUNDS)[:ROUNDS]
            with tempfile.TemporaryDirectory() as folder, closing(Store(Path(folder))) as store:
                for commit in commits:
                    store.commit(commit, Checkpoint(commit.round.round, MODEL))
            size = median(sum(len(value) for _, value in each.changes) for each in commits)
            ms = 1000 * (median(encoding) + median(writing))
            print(f"{selector}, {devices} devices: {size / 1000:.1f} kB of state, {ms:.1f} ms")
