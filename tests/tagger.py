"""A small sequence tagger that uses both spellings, and its twin with no decorator at all."""

from typing import Annotated

import torch
from torch import Tensor, nn

from neuraltypes import (
    EncodedRepresentation,
    LengthsType,
    LogitsType,
    NeuralModule,
    NeuralType,
    spec,
    typecheck,
)

FEATURES, WIDTH, CLASSES = 6, 8, 4


class Encoder(NeuralModule):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(FEATURES, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)

    @property
    def input_types(self):
        return {"x": NeuralType(("B", "T", "D")), "lengths": NeuralType(("B",), LengthsType())}

    @property
    def output_types(self):
        return {
            "encoded": NeuralType(("B", "T", "D"), EncodedRepresentation()),
            "lengths": NeuralType(("B",), LengthsType()),
        }

    @typecheck()
    def forward(self, x, lengths):
        valid = torch.arange(x.shape[1], device=x.device) < lengths[:, None]
        return self.down(self.up(x).relu()) * valid[..., None], lengths


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(WIDTH, CLASSES)

    @typecheck
    def forward(
        self, encoded: Annotated[Tensor, spec("B T {self.project.in_features}", EncodedRepresentation)]
    ) -> Annotated[Tensor, spec("B T {self.project.out_features}", LogitsType, dtype="float")]:
        return self.project(encoded)


class Tagger(nn.Module):
    encoder_class, head_class = Encoder, Head

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder, self.head = self.encoder_class(), self.head_class()

    @typecheck
    def forward(
        self,
        x: Annotated[Tensor, spec("B T D", dtype="float")],
        lengths: Annotated[Tensor, spec("B", LengthsType, dtype="int")],
    ) -> Annotated[Tensor, spec("B T V", LogitsType)]:
        return self.head(self.encoder(x, lengths)[0])


class Miswired(Tagger):
    """It takes logits for an encoding, at sizes that give torch nothing to object to."""

    def __init__(self):
        super().__init__()
        self.first_head = Head()
        self.first_head.project = nn.Linear(WIDTH, WIDTH)

    def forward(self, x, lengths):
        return self.head(self.first_head(self.encoder(x, lengths)[0]))


def _undecorated(cls, **members):
    return type(cls.__name__, (cls,), {"forward": cls.forward.__wrapped__, **members})


Unchecked = _undecorated(Tagger, encoder_class=_undecorated(Encoder), head_class=_undecorated(Head))


def batch(seed=0, size=3, steps=5):
    """Features and their lengths."""
    random = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, steps + 1, (size,), generator=random)
    return torch.randn(size, steps, FEATURES, generator=random), lengths


def loss_of(logits):
    return -logits.float().log_softmax(-1)[..., 0].mean()


def train(model, batches):
    """Take a step on each batch, and return the losses."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.5), []
    for inputs in batches:
        optimizer.zero_grad()
        loss = loss_of(model(*inputs))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
