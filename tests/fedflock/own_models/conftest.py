from pathlib import Path

import numpy as np
import pytest

from fedflock.simulation import simulator
from fedflock_server.workflow.reading import check_workflow

ZOO = Path(__file__).with_name("zoo.py")


@pytest.fixture
def rows(tmp_path):
    """Writes `rows.npz`, and `ids.npz` of integers. In both, the first value gives the class."""
    rng = np.random.default_rng(0)
    x, ids = rng.normal(size=(280, 6)).astype(np.float32), rng.integers(30, size=(280, 6))
    np.savez(tmp_path / "rows.npz", x=x, y=(x[:, 0] > 0).astype(int))
    np.savez(tmp_path / "ids.npz", x=ids, y=ids[:, 0] % 2)
    return {"rows.npz": x, "ids.npz": ids}


@pytest.fixture
def simulate(tmp_path, rows, monkeypatch):
    """Simulates the task `t` in the folder `out`, with a model of the zoo or a built-in one."""
    monkeypatch.chdir(tmp_path)

    def run(model, out="out", devices=3, **task):
        name = model if model in ("mlp", "resnet18") else f"{ZOO}:{model}"
        tasks = {"t": {"dataset": "rows.npz", "model": name, "max_rounds": 2} | task}
        settings = {"scheduler": "heft", "fleet": {"devices": devices}, "tasks": tasks}
        return simulator.simulate(check_workflow(settings, {}), Path(out), tmp_path, report=False)

    return run
