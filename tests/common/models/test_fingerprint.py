import pytest

from fedflock_common.models.fingerprint import difference, fingerprint, reference_fingerprint

MODEL = """
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(shape[0], 16), nn.BatchNorm1d(16), nn.ReLU())
        self.drop, self.head = nn.Dropout(0.1), nn.Linear(16, outputs)
        nn.init.zeros_(self.head.weight)

    def forward(self, x):
        return self.head(self.drop(self.body(x)))
"""


@pytest.fixture
def compared(tmp_path):
    def compared(old, new, both=MODEL):
        assert old in both
        (tmp_path / "server.py").write_text(both)
        (tmp_path / "device.py").write_text(both.replace(old, new))
        server = reference_fingerprint(f"{tmp_path}/server.py:Net", (5,), 3)
        return difference(server, fingerprint(f"{tmp_path}/device.py:Net", (5,), 3))

    return compared


@pytest.mark.parametrize(
    ("old", "new", "how"),
    [
        ("nn.ReLU()", "nn.GELU()", "other outputs"),
        ("nn.ReLU()", "nn.LeakyReLU()", "other outputs"),
        ("self.body(x)", "self.body(x.flip(1))", "other outputs"),
        ("self.body(x)))", "self.body(x))).softmax(1)", "other outputs"),
        ("0.1", "0.5", "other dropout"),
        ("16", "8", "other tensors"),
    ],
)
def test_code_that_computes_something_else_is_told_apart(compared, old, new, how):
    assert how in compared(old, new)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import torch", "import torch  # a comment\ndef other(): pass"),
        ("zeros_", "normal_"),
        ("self.body(x)", "self.body(x.double().mul(3).div(3.0000001).float())"),
    ],
)
def test_comments_initial_weights_and_rounding_make_no_difference(compared, old, new):
    assert compared(old, new) is None


def test_a_model_that_is_random_is_not_refused_for_it(compared):
    noisy = MODEL.replace("self.body(x)", "self.body(x + torch.randn_like(x))")
    assert compared("import torch", "import torch  # the same", noisy) is None
