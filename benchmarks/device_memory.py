"""A device's peak memory, against plain PyTorch training the same model on the same batches.

python -m benchmarks.device_memory      # Linux; half a minute
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

LIMIT_MODELS = 3

MODELS = """
from torch import nn

def build():
    layers = [nn.Linear(64, 1500)]
    for _ in range(5):
        layers += [nn.ReLU(), nn.Linear(1500, 1500)]
    return nn.Sequential(*layers, nn.ReLU(), nn.Linear(1500, 2))
"""

# SGD with momentum by hand: torch.optim would import 100 MB more, and flatter us.
PLAIN = """
import torch, models

model = models.build()
velocities = [torch.zeros_like(parameter) for parameter in model.parameters()]
for _ in range(6):
    outputs = model(torch.randn(32, 64))
    torch.nn.functional.cross_entropy(outputs, torch.randint(2, (32,))).backward()
    with torch.no_grad():
        for parameter, velocity in zip(model.parameters(), velocities):
            parameter.sub_(velocity.mul_(0.9).add_(parameter.grad), alpha=0.03)
    model.zero_grad()
"""

WORKFLOW = """
fleet: {devices: 1}
tasks: {task: {dataset: {}, model: "models.py:build", max_rounds: 5}}
"""


def peak_mb(folder, *arguments):
    process = subprocess.Popen([sys.executable, *arguments], cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"{arguments} failed")
    return usage.ru_maxrss * 1024 / 1e6


def main():
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "models.py").write_text(MODELS)
        (folder / "flow.yaml").write_text(WORKFLOW)
        inputs = np.random.default_rng(0).normal(size=(90, 64))
        np.savez(folder / "data.npz", x=inputs, y=np.arange(90) % 2)
        serve = "-m fedflock server flow.yaml --listen 127.0.0.1:0 --out out --invite-file invite"
        join = "-m fedflock client --join-file invite --state state --data task=data.npz"
        server = subprocess.Popen(
            [sys.executable, *serve.split()], cwd=folder, stdout=subprocess.DEVNULL
        )
        try:
            device = peak_mb(folder, *join.split(), "--model", "models.py:build")
        finally:
            server.terminate()
            server.wait()
        plain = peak_mb(folder, "-c", PLAIN)
        model = (folder / "out/models/task.safetensors").stat().st_size / 1e6
    extra = (device - plain) / model
    figures = {"model_mb": model, "plain_mb": plain, "device_mb": device, "extra_models": extra}
    print(json.dumps({key: round(value, 1) for key, value in figures.items()}))
    sys.exit(extra > LIMIT_MODELS)


if __name__ == "__main__":
    main()
