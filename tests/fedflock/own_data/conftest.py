import csv

import numpy as np
import pytest

MODELS = """
from collections import OrderedDict
from torch import nn

def build(shape, outputs, width=256):
    body = nn.Sequential(nn.Linear(shape[0], width), nn.BatchNorm1d(width), nn.ReLU(),
                         nn.Dropout(0.1), nn.Linear(width, 32), nn.ReLU())
    return nn.Sequential(OrderedDict(body=body, head=nn.Linear(32, outputs)))

def narrow(shape, outputs):
    return build(shape, outputs, 16)
"""
CENTRES = {"ok": (20, 1000), "hot": (80, 1000), "loose": (20, 3000)}


@pytest.fixture
def readings(tmp_path):
    """Writes a pump's log. `power` is twice `heat`, give or take 1."""
    (tmp_path / "models.py").write_text(MODELS)

    def write(name, classes=tuple(CENTRES), columns=("heat", "shake", "fault"), each=70):
        rng = np.random.default_rng(list(name.encode()))
        with (tmp_path / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, columns, extrasaction="ignore")
            writer.writeheader()
            for fault in classes:
                for heat, shake in rng.normal(CENTRES[fault], (5, 150), (each, 2)):
                    power = 2 * heat + rng.normal()
                    writer.writerow({"heat": heat, "shake": shake, "fault": fault, "power": power})
        return name

    return write
