"""`fedflock`, with LeNet's convolutions compiled for this CPU: python -m benchmarks.quick_lenet ...

The long studies spend nearly all their time there. The network is the same, and its outputs and
gradients differ from PyTorch's only by rounding. It needs gcc.
"""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch.nn.functional import relu

from fedflock.cli import main
from fedflock.common.models import LeNet

_SHAPES = {(1, 28, 28), (3, 32, 32)}
_plain_forward = LeNet.forward


@cache
def _library(channels: int, side: int) -> ctypes.CDLL:
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_suffix(".c"), f"{folder}/lenet.so"
        flags = ["-O3", "-march=native", "-shared", "-fPIC", f"-DC={channels}", f"-DS={side}"]
        subprocess.run(["gcc", *flags, source, "-o", built], check=True)
        return ctypes.CDLL(built)


def _call(function, count: int, *tensors: torch.Tensor) -> None:
    function(count, *(ctypes.c_void_p(tensor.data_ptr()) for tensor in tensors))


class _Stages(torch.autograd.Function):
    @staticmethod
    def forward(context, images, kernel1, bias1, kernel2, bias2):
        count, channels, side, _ = images.shape
        library = context.library = _library(channels, side)
        trace_bytes = ctypes.c_int.in_dll(library, "trace_bytes").value
        traces = torch.empty(count * trace_bytes, dtype=torch.uint8)
        out = torch.empty(count, 16 * (side // 4 - 3) ** 2)
        kernel1, kernel2 = (
            each.contiguous(memory_format=torch.channels_last) for each in (kernel1, kernel2)
        )
        parameters = kernel1, bias1, kernel2, bias2
        _call(library.forward, count, traces, out, images.contiguous(), *parameters)
        context.save_for_backward(traces, out, *parameters)
        return out

    @staticmethod
    def backward(context, slopes):
        traces, out, *parameters = context.saved_tensors
        gradients = [torch.zeros_like(each) for each in parameters]
        given = traces, out, slopes.contiguous(), parameters[2]
        _call(context.library.backward, len(out), *given, *gradients)
        return None, *gradients


def forward(net: LeNet, images: torch.Tensor) -> torch.Tensor:
    if images.shape[1:] not in _SHAPES or not images.is_cpu:
        return _plain_forward(net, images)
    x = _Stages.apply(images, net.conv1.weight, net.conv1.bias, net.conv2.weight, net.conv2.bias)
    return net.output(relu(net.dense2(relu(net.dense1(x)))))


if __name__ in ("__main__", "__mp_main__"):  # the second is how a study's workers import it
    LeNet.forward = forward
if __name__ == "__main__":
    main()
