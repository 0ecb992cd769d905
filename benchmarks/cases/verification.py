"""All the default checks of `verify` at batch size 32, beside one forward and backward pass of the model."""

from functools import partial
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.contenders import Contender
from benchmarks.measures import Duration
from benchmarks.targets import AtMost, Cost
from neuraltypes import LengthsType, LogitsType, spec, typecheck, verify

BATCH = 32
VERIFY, STEP = Contender("verify"), Contender("forward and backward")


class Tagger(nn.Module):
    """A transformer on padded tokens, which gives every check something to do."""

    def __init__(self, width: int, layers: int) -> None:
        super().__init__()
        self.table = nn.Embedding(100, width)
        layer = nn.TransformerEncoderLayer(width, 4, 4 * width, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, 20)

    @typecheck
    def forward(
        self, tokens: Annotated[Tensor, spec("B T")], lengths: Annotated[Tensor, spec("B", LengthsType)]
    ) -> Annotated[Tensor, spec("B T V", LogitsType)]:
        padding = torch.arange(tokens.shape[1]) >= lengths[:, None]
        logits: Tensor = self.head(self.encoder(self.table(tokens), src_key_padding_mask=padding))
        return logits


def tagger(width: int, layers: int, steps: int) -> tuple[nn.Module, Any]:
    lengths = torch.linspace(steps, steps // 2, BATCH).long()
    return Tagger(width, layers), (torch.randint(100, (BATCH, steps)), lengths)


def convolutional() -> tuple[nn.Module, Any]:
    blocks = (nn.Sequential(nn.Conv2d(n, 32, 3, 2), nn.BatchNorm2d(32), nn.ReLU()) for n in (3, 32, 32))
    return nn.Sequential(*blocks, nn.Flatten(), nn.Linear(288, 10)), (torch.randn(BATCH, 3, 32, 32),)


def perceptron() -> tuple[nn.Module, Any]:
    model = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Dropout(), nn.Linear(256, 10))
    return model, (torch.randn(BATCH, 784),)


def single_layer() -> tuple[nn.Module, Any]:
    return nn.Linear(16, 4), (torch.randn(BATCH, 16),)


def duration(build: Any, contender: Contender) -> Duration:
    torch.manual_seed(0)
    model, inputs = build()
    if contender == VERIFY:
        return Duration(lambda: verify(model, inputs).raise_if_failed())
    return Duration(lambda: model(*inputs).square().mean().backward(), rounds=30)


MODELS = {
    "a transformer of 4 layers, width 128": partial(tagger, 128, 4, 64),
    "a transformer of 1 layer, width 32": partial(tagger, 32, 1, 16),
    "a convolutional net with batch norm": convolutional,
    "a perceptron of 2 layers": perceptron,
}

CASES = [
    Case(title, partial(duration, build), [AtMost(VERIFY, 30, of=STEP)]) for title, build in MODELS.items()
]
CASES.append(
    Case("the fixed cost, on one tiny layer", partial(duration, single_layer), [Cost(VERIFY), Cost(STEP)])
)
