import pytest
import torch

from benchmarks.quick_lenet import forward
from fedflock.common.models import build_model


@pytest.mark.parametrize("shape", [(1, 28, 28), (3, 32, 32)])
@pytest.mark.parametrize("batch", [1, 7, 32])
def test_the_studies_kernel_agrees_with_pytorch(shape, batch):
    net = build_model("lenet", shape, 10, seed=batch).cpu()
    images = torch.randn(batch, *shape, generator=torch.Generator().manual_seed(0))
    images[:, :, :9] = -0.8  # a plain background makes ties in the pools
    labels = torch.arange(batch) % 10

    def outcome(logits):
        loss = torch.nn.functional.cross_entropy(logits, labels)
        return logits, torch.autograd.grad(loss, list(net.parameters()))

    torch.testing.assert_close(
        outcome(forward(net, images)), outcome(net(images)), rtol=1e-4, atol=1e-6
    )
