"""A run's folder, with models trained here on a user's files."""

import numpy as np
import torch
from PIL import Image
from torch.nn.functional import cross_entropy, mse_loss

from fedflock_common.models.builtin import build_model, get_weights
from fedflock_common.tensors.weights import encode
from tests.common.data.own_data.reading import read, written


def store(run, task, name, layout, module):
    (run / "models").mkdir(parents=True, exist_ok=True)
    metadata = {"task": task, "model": name, "layout": layout.model_dump_json()}
    metadata["format"] = layout.model_format
    (run / "models" / f"{task}.safetensors").write_bytes(encode(get_weights(module), metadata))


def train(run, task, name, data):
    module = build_model(name, data.layout.shape, data.layout.outputs, 0)
    inputs, labels = torch.from_numpy(data.scaled), torch.from_numpy(data.labels)
    for _ in range(80):
        module.zero_grad()
        outputs = module(inputs)
        loss = cross_entropy if data.layout.classes else mse_loss
        loss(outputs.squeeze(1), labels).backward()
        for parameter in module.parameters():
            parameter.data -= 0.1 * parameter.grad
    store(run, task, name, data.layout, module)


def train_all(folder):
    """`faults`: hot from 50 degrees. `wear`: 1000 + 10 x temp. `photos` and `signals`."""
    run = folder / "run"
    lines = [
        f"{t},{t},{'ab'[t % 2]},{'=1+1' if t > 50 else '-1'},{1000 + 10 * t}" for t in range(100)
    ]
    table = written(folder / "a.csv", "id,temp,mode,fault,wear\n" + "\n".join(lines))
    train(run, "faults", "mlp", read(table, label="fault", ignore="wear"))
    train(run, "wear", "mlp", read(table, True, label="wear", ignore="fault"))
    for colour in ("red", "blue"):
        (folder / "photos" / colour).mkdir(parents=True)
        Image.new("RGB", (20, 20), colour).save(folder / "photos" / colour / "1.png")
    train(run, "photos", "lenet", read(folder / "photos", image_size=16))
    levels = np.array([3.0, 9.0])[:, None, None]
    np.savez(folder / "a.npz", x=levels * np.ones((2, 2, 16)), y=["low", "high"])
    train(run, "signals", "cnn1d", read(folder / "a.npz"))
    return run
