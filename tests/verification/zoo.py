"""Parts for small models with planted bugs, and for their sound twins."""

import torch
from torch import nn

from neuraltypes import LengthsType, NeuralType

B, T, D = 5, 12, 8
SEQUENCE, LENGTHS = NeuralType(("B", "T", "D")), NeuralType(("B",), LengthsType())


class Step(nn.Module):
    """Calls `function(self, *inputs)`, and holds the modules and parameters that it uses."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Sandwich(nn.Module):
    """Sound layers on both sides of `middle`, so that a witness has to find it."""

    def __init__(self, middle):
        super().__init__()
        self.first = nn.Sequential(nn.Linear(D, D), nn.Tanh())
        self.middle = middle
        self.last = nn.Sequential(nn.LayerNorm(D), nn.Linear(D, D))

    def forward(self, x, lengths=None):
        x = self.first(x)
        return self.last(self.middle(x) if lengths is None else self.middle(x, lengths))


def sandwich(function, **parts):
    return Sandwich(Step(function, **parts))


class Experts(nn.Module):
    """A mixture of experts. Its rounding depends on which other tokens go to the same expert."""

    def __init__(self, dropout=0.0, width=256):
        super().__init__()
        self.dropout = dropout
        self.router = nn.Linear(D, 3)
        self.experts = nn.ModuleList(
            nn.Sequential(nn.Linear(D, width), nn.Linear(width, D)) for _ in range(3)
        )

    def forward(self, x):
        tokens = x.flatten(0, 1)
        weight, choice = self.router(tokens).softmax(-1).max(-1)
        result = torch.zeros_like(tokens)
        for at, expert in enumerate(self.experts):
            result[choice == at] = nn.functional.dropout(
                expert(tokens[choice == at]), self.dropout, self.training
            )
        return (result * weight[:, None]).view_as(x)


def sequences(batch=B, steps=T):
    return torch.randn(batch, steps, D, generator=torch.Generator().manual_seed(1))


def tokens(batch=B, steps=T):
    return torch.randint(10, (batch, steps), generator=torch.Generator().manual_seed(1))


def lengths():
    return torch.tensor([12, 10, 8, 6, 4])


def valid(x, n):
    """A mask for a tensor of (B, T, D)."""
    return (torch.arange(x.shape[1]) < n[:, None])[..., None]


def conv(layer, x, padding=(0, 0)):
    """Applies a `Conv1d` to (B, T, D)."""
    return layer(nn.functional.pad(x.mT, padding)).mT


def attention(**options):
    return nn.MultiheadAttention(D, 2, batch_first=True, **options)


def gate(value=0.0):
    return nn.Parameter(torch.full((1,), value))
