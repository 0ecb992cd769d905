"""Typed modules to wire together, for the tests of `trace`."""

import torch
from torch import nn

from neuraltypes import LogprobsType, NeuralModule, ProbsType, trace, typecheck


class Source(NeuralModule):
    """Gives a new tensor of one type."""

    def __init__(self, gives):
        super().__init__()
        self.input_types, self.output_types = None, {"out": gives}

    @typecheck()
    def forward(self, x):
        meaning = self.output_types["out"].elements_type
        if isinstance(meaning, LogprobsType):
            return x.log_softmax(-1)
        return x.softmax(-1) if isinstance(meaning, ProbsType) else x + 1


class Sink(NeuralModule):
    """Takes a tensor of one type."""

    def __init__(self, takes):
        super().__init__()
        self.input_types, self.output_types = {"x": takes}, None

    @typecheck()
    def forward(self, x):
        return x.sum()


class Wired(nn.Module):
    """Has some modules, and a `forward` that is given as a function of the model and the inputs."""

    def __init__(self, wiring, **modules):
        super().__init__()
        self.wiring = wiring
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, *inputs):
        return self.wiring(self, *inputs)


def through(gives, operation, takes, shape=(2, 3, 5), device="cpu"):
    """The trace of a tensor that goes from a source, through `operation`, to a sink."""
    model = Wired(lambda m, x: m.sink(operation(m.source(x))), source=Source(gives), sink=Sink(takes))
    return trace(model, torch.rand(shape, device=device))


def arrival(result):
    """The connection that ends at the sink."""
    [connection] = [each for each in result.connections if each.consumer == "sink"]
    return connection
