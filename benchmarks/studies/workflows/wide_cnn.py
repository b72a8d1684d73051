"""A network for 32-pixel colour images, with four to five times LeNet's channels."""

import torch
from torch import nn


def build(shape: tuple[int, ...], outputs: int) -> nn.Module:
    model = nn.Sequential(
        nn.Conv2d(shape[0], 32, 4, stride=2, padding=1),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Conv2d(32, 64, 3),
        nn.MaxPool2d(2),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(64 * 3 * 3, outputs),
    )
    model.to(memory_format=torch.channels_last)
    return model
