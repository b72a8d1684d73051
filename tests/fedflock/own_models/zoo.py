"""Small models that use what PyTorch allows. Each takes rows of six values."""

import torch
from torch import nn
from torch.ao import quantization


class Tied(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.first, self.second = nn.Linear(6, 6), nn.Linear(6, 6)
        self.second.weight, self.head = self.first.weight, nn.Linear(6, outputs)

    def forward(self, x):
        return self.head(x + self.second(self.first(x).relu()))


def plain(shape, outputs):
    return nn.Sequential(nn.Linear(6, 8), nn.ReLU(), nn.Linear(8, outputs))


def _quantized(outputs, qconfig):
    layers = nn.Sequential(quantization.QuantStub(), *plain(None, outputs))
    layers.qconfig = qconfig
    return quantization.prepare_qat(layers.train())


def fused_observers(shape, outputs):
    return _quantized(outputs, quantization.get_default_qat_qconfig("x86"))


def python_observers(shape, outputs):
    return _quantized(outputs, quantization.get_default_qat_qconfig("x86", version=0))


class Sparse(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.bins, self.head = nn.Embedding(12, 100, sparse=True), nn.Linear(600, outputs)

    def forward(self, x):
        return self.head(self.bins((2 * x + 6).clamp(0, 11).long()).flatten(1) / 4)


class Auxiliary(nn.Module):
    def __init__(self, shape, outputs):
        super().__init__()
        self.main, self.side = nn.Linear(6, outputs), nn.Linear(6, outputs)

    def forward(self, x):
        return (self.main(x), self.side(x)) if self.training else self.main(x)


class Named(Auxiliary):
    def forward(self, x):
        return {"loss": None, "features": self.side(x), "logits": self.main(x)}


class Buffers(nn.Module):
    """Buffers of many types, some of which change their values or their shapes."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.head = nn.Linear(6, outputs)
        self.phase = nn.Parameter(torch.ones(6, dtype=torch.complex64))
        self.register_buffer("gain", torch.full((6,), 1.5, dtype=torch.bfloat16))
        self.register_buffer("keep", torch.ones(6, dtype=torch.bool))
        self.register_buffer("seed", torch.tensor([2**62 + 1]))
        self.register_buffer("positions", torch.arange(6).expand(2, 6))
        self.register_buffer("graph", torch.eye(6).to_sparse())
        self.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("least", torch.full((200, 6), torch.inf))
        self.register_buffer("centre", None)
        self.register_buffer("last_batch", torch.zeros(0))

    def get_extra_state(self):
        return {"version": 1}

    def set_extra_state(self, state):
        assert state == {"version": 1}

    def forward(self, x):
        if self.training:
            self.count += 100 * len(x)
            self.least.copy_(torch.minimum(self.least, x.amin(0)))
            self.centre, self.last_batch = x.mean(0), x
        return self.head(((self.graph @ x.T).T * self.gain * self.keep * self.phase).real)


class Half(nn.Linear):
    def __init__(self, shape, outputs):
        super().__init__(6, outputs, dtype=torch.bfloat16)


class Squeezed(nn.Module):
    """With one sample, it loses the axis of the batch half way."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.norm, self.head = nn.BatchNorm1d(6), nn.Linear(6, outputs)

    def forward(self, x):
        return self.head(self.norm(x[:, :, None].squeeze()))


def lazy(shape, outputs):
    return nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.Linear(8, outputs))


class FirstBatch(nn.Linear):
    """Like ActNorm, it sets a parameter from the first batch that it trains on."""

    def __init__(self, shape, outputs):
        super().__init__(6, outputs)
        self.shift, self.is_set = nn.Parameter(torch.full((6,), 7.0)), False

    def forward(self, x):
        if self.training and not self.is_set:
            self.shift.data, self.is_set = x.mean(0), True
        return super().forward(x - self.shift)


class Tokens(nn.Module):
    """It takes only integers."""

    def __init__(self, shape, outputs):
        super().__init__()
        self.words, self.head = nn.Embedding(30, 8), nn.Linear(8, outputs)

    def forward(self, x):
        return self.head(self.words(x)[:, 0])


class CastTokens(Tokens):
    def forward(self, x):
        return super().forward(x.long())


class Padded(Tokens):
    """0 is padding, and a sequence must not be empty."""

    def forward(self, x):
        lengths = ((ids := x.long()) != 0).sum(1)
        nn.utils.rnn.pack_padded_sequence(ids, lengths, batch_first=True, enforce_sorted=False)
        return super().forward(ids)


class Mixed(Tokens):
    """The first input is an index, and the others are measurements."""

    def forward(self, x):
        return super().forward(x[:, :1].round().to(torch.int64)) + 0.01 * x[:, 1:2]


class Cramped(nn.Linear):
    """It has memory for eight samples."""

    def __init__(self, shape, outputs):
        super().__init__(6, outputs)

    def forward(self, x):
        if len(x) > 8:
            torch.empty(1 << 60, dtype=torch.uint8)
        return super().forward(x)


def huge(shape, outputs):
    return nn.Linear(1 << 29, 1 << 29)
