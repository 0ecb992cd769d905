"""Puts declarations on models that have none."""

from typing import Annotated

import torch
from torch import Tensor, nn

from neuraltypes import InputDesc, ModelDesc, spec, typecheck


def T(*args, **options):
    return Annotated[Tensor, spec(*args, **options)]


def declaring(annotation, inner):
    """A module with one port, `x`, that it hands to `inner`."""

    class Net(nn.Module):
        @typecheck
        def forward(self, x: annotation):
            return self.inner(x)

    net = Net()
    net.inner = inner
    return net


def lenet():
    blocks = [nn.Conv2d(3, 6, 5), nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), nn.MaxPool2d(2)]
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(400, 10))


class Decayed(nn.Linear):
    def forward(self, x):
        ModelDesc.add_regularization(0.1 * self.weight.square().sum())
        return super().forward(x)


class Regressor(ModelDesc):
    def __init__(self):
        super().__init__()
        self.layer = Decayed(4, 1)

    def inputs(self):
        return [InputDesc(torch.float32, (None, 4), "x"), InputDesc(torch.float32, (None,), "y")]

    def build_graph(self, x, y=None):
        guess = self.layer(x)[:, 0]
        return guess if y is None else (guess - y).square().mean()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.5)


def regression(rows=8):
    """The same model and data at every call."""
    torch.manual_seed(0)
    return Regressor(), torch.randn(rows, 4), torch.randn(rows)
