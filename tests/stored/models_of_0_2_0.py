"""What the archives in `0.2.0/` were made from. They name this module and its classes."""

import enum
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from neuraltypes import NeuralModule


class Pooling(enum.Enum):
    MEAN = 1
    MAX = 2


@dataclass
class Options:
    kernel: tuple[int, int] = (3, 3)
    pooling: Pooling = Pooling.MEAN


class Head(NeuralModule):
    def __init__(self, width, classes):
        super().__init__()
        self.linear = nn.Linear(width, classes)


class Tagger(NeuralModule):
    def __init__(self, vocabulary, head, options, activation, scale, extras, rate=0.25):
        super().__init__()
        self.words = Path(self.register_artifact("vocabulary", vocabulary)).read_text("utf-8").split()
        self.options, self.scale, self.extras, self.rate, self.best = options, scale, extras, rate, None
        self.embedding, self.head = nn.Embedding(len(self.words), 2), head
        self.activation, self.dropout = activation(), nn.Dropout(rate)
        self.register_buffer("noise", torch.rand(2), persistent=False)
        self.register_buffer("row", torch.rand(2))

    def get_extra_state(self):
        return {"best": self.best}

    def set_extra_state(self, state):
        self.best = state["best"]


def tagger(folder):
    """The saved model, with values that depend on no random number."""
    vocabulary = folder / "wörter.txt"
    vocabulary.write_text("ja nein größe", "utf-8")
    extras = {"runs": Path("runs"), "dtype": torch.bfloat16, "tags": {"a"}, 7: "nemo:text ${kept}"}
    model = Tagger(vocabulary, Head(2, 3), Options((5, 1), Pooling.MAX), nn.GELU, torch.arange(2.0), extras)
    model.double().head.linear.weight = model.embedding.weight
    for tensor in *model.parameters(), model.noise:
        tensor.data.copy_(torch.arange(tensor.numel()).view_as(tensor) / 4)
    model.row, model.best, model.dropout.p = model.embedding.weight.data[1], np.float32(0.5), 0.125
    model.head.linear.bias.requires_grad_(False)
    model.dropout.eval()
    return model


class Projector(NeuralModule):
    def __init__(self):
        super().__init__()
        self.projection, self.activation = torch.randn(2, 2), torch.relu
        self.steps = nn.Sequential(nn.Tanh(), nn.Softplus())
        self.register_buffer("shift", torch.zeros(3, 2), persistent=False)

    def forward(self, x):
        return self.steps(self.activation(x @ self.projection + self.shift))


def projector():
    """The saved model, in which nothing that was changed shows in the state dict."""
    model = Projector()
    model.projection, model.activation = torch.arange(4.0).view(2, 2) / 4, torch.sin
    model.steps[0], model.steps[1] = model.steps[1], model.steps[0]
    model.shift = torch.tensor([0.5, -0.5]).expand(3, 2)
    return model
