"""The built-in models, and moving weights into and out of a model."""

import math
from collections import OrderedDict
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import relu

from fedflock_common.config.seeds import derive_rng
from fedflock_common.errors import InputError
from fedflock_common.models.custom import build_own_model
from fedflock_common.models.names import check_fit
from fedflock_common.tensors.weights import Weights


def _mlp(shape: tuple[int, ...], classes: int) -> nn.Module:
    layers = OrderedDict(
        flatten=nn.Flatten(),
        dense1=nn.Linear(math.prod(shape), 128),
        relu1=nn.ReLU(),
        dense2=nn.Linear(128, 64),
        relu2=nn.ReLU(),
        output=nn.Linear(64, classes),
    )
    return nn.Sequential(layers)


class LeNet(nn.Module):
    """The LeNet-5 image classifier (LeCun et al. 1998), with ReLU and max-pooling."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        channels, *sides = shape
        padding = 2 if min(sides) < 16 else 0  # unpadded, nothing would be left of a small image
        for _ in range(2):
            sides = [(side + 2 * padding - 4) // 2 for side in sides]
        self.conv1 = nn.Conv2d(channels, 6, 5, padding=padding)
        self.conv2 = nn.Conv2d(6, 16, 5, padding=padding)
        self.dense1 = nn.Linear(16 * math.prod(sides), 120)
        self.dense2 = nn.Linear(120, 84)
        self.output = nn.Linear(84, classes)

    def forward(self, x: Tensor) -> Tensor:
        # Pooling before ReLU gives the same result from a quarter of the values.
        x = relu(torch.max_pool2d(self.conv1(x), 2))
        x = relu(torch.max_pool2d(self.conv2(x), 2))
        x = relu(self.dense1(x.flatten(1)))
        logits: Tensor = self.output(relu(self.dense2(x)))
        return logits


class Cnn1d(nn.Module):
    """A classifier for signals: three strided convolutions with BatchNorm, averaged over time."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv1d(shape[0], 32, 5, stride=2, padding=2, bias=False)
        self.norm1 = nn.BatchNorm1d(32)
        self.conv2 = nn.Conv1d(32, 32, 5, stride=2, padding=2, bias=False)
        self.norm2 = nn.BatchNorm1d(32)
        self.conv3 = nn.Conv1d(32, 64, 5, stride=2, padding=2, bias=False)
        self.norm3 = nn.BatchNorm1d(64)
        self.output = nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = relu(self.norm1(self.conv1(x)))
        x = relu(self.norm2(self.conv2(x)))
        x = relu(self.norm3(self.conv3(x)))
        logits: Tensor = self.output(x.mean(2))
        return logits


class _ResidualBlock(nn.Module):
    """ResNet's basic block: two 3x3 convolutions and a shortcut connection."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        stride = out_channels // in_channels
        self.conv1 = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(out_channels)
        self.conv2 = nn.Conv2d(out_channels, out_channels, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(out_channels)
        self.shortcut = nn.Sequential()
        if stride > 1:
            self.shortcut.append(nn.Conv2d(in_channels, out_channels, 1, stride, bias=False))
            self.shortcut.append(nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        residual = self.norm2(self.conv2(relu(self.norm1(self.conv1(x)))))
        return relu(residual + self.shortcut(x))


class ResNet18(nn.Module):
    """ResNet-18 (He et al. 2016), with the 3x3 stem that is usual for small images."""

    def __init__(self, shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(shape[0], 64, 3, padding=1, bias=False)
        self.norm = nn.BatchNorm2d(64)
        widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
        self.blocks = nn.Sequential(*map(_ResidualBlock, widths, widths[1:]))
        self.output = nn.Linear(512, classes)

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(relu(self.norm(self.conv(x))))
        logits: Tensor = self.output(x.mean((2, 3)))
        return logits


def build_model(name: str, shape: tuple[int, ...], classes: int, seed: int) -> nn.Module:
    """Build a model on `compute_device()`. Its initial weights depend only on the arguments."""
    if ":" in name:
        return build_own_model(name, shape, classes, seed).to(compute_device())
    try:
        check_fit(name, shape)
    except ValueError as error:
        raise InputError(str(error)) from None
    build = {"mlp": _mlp, "lenet": LeNet, "cnn1d": Cnn1d, "resnet18": ResNet18}[name]
    # On the meta device, layers do not draw initial weights from torch's global generator.
    with torch.device("meta"):
        model = build(shape, classes)
    model.to_empty(device=compute_device())
    rng = derive_rng(seed, "model")
    for layer in model.modules():
        _initialise(layer, rng)
    return model.to(memory_format=torch.channels_last)


@torch.no_grad()
def _initialise(layer: nn.Module, rng: np.random.Generator) -> None:
    """Initialise `layer` from PyTorch's default distributions, using `rng`."""
    if isinstance(layer, nn.BatchNorm1d | nn.BatchNorm2d):
        layer.reset_parameters()
    elif isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d):
        bound = 1 / math.sqrt(layer.weight[0].numel())
        for parameter in layer.parameters():
            parameter.copy_(torch.from_numpy(rng.uniform(-bound, bound, parameter.shape)))


def compute_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def view_weights(model: nn.Module, skip: Collection[str] = ()) -> Weights:
    """Return the parameters and buffers. On a CPU the arrays share the model's memory."""
    state = model.state_dict()
    return {name: value.cpu().numpy() for name, value in state.items() if name not in skip}


def get_weights(model: nn.Module, skip: Collection[str] = ()) -> Weights:
    """Return copies of the parameters and buffers, always in C order."""
    return {name: value.copy() for name, value in view_weights(model, skip).items()}


def weight_shapes(model: nn.Module, skip: Collection[str] = ()) -> Weights:
    """Return placeholders that have the shapes and dtypes of `get_weights` and use no memory."""
    return {
        name: np.broadcast_to(torch.zeros((), dtype=value.dtype).numpy(), value.shape)
        for name, value in model.state_dict().items()
        if name not in skip
    }


def set_weights(model: nn.Module, weights: Weights) -> None:
    """Copy `weights` into the model. Tensors that are not in `weights` keep their values."""
    state = model.state_dict()
    for name, value in weights.items():
        # from_numpy warns of a read-only array, although we only read it.
        state[name].copy_(torch.from_numpy(np.require(value, requirements=["W", "A"])))
