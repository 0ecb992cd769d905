"""`trace` against a plain forward pass, with the usual checks on, of the same model on the same inputs."""

from collections.abc import Callable
from functools import partial

import torch
from examples.train_characters import CharacterTransformer, LogSoftmax
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.cases.training import BATCH, MODULES, TIME, WIDTH, Block
from benchmarks.contenders import NATIVE, Contender
from benchmarks.measures import Duration
from benchmarks.targets import AtMost, Cheaper
from neuraltypes import trace

FORWARD = Contender("a forward pass")
Workload = tuple[nn.Module, Tensor]


def demo(batch: int, time: int, depth: int = 2) -> Workload:
    model = nn.Sequential(CharacterTransformer(64, depth=depth), LogSoftmax())
    return model, torch.randint(64, (batch, time))


def typed_blocks() -> Workload:
    blocks = (Block(nn.Linear(WIDTH, WIDTH)) for _ in range(MODULES))
    return nn.Sequential(*blocks), torch.randn(BATCH, TIME, WIDTH)


def untyped_convolutions() -> Workload:
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(4)]
    return nn.Sequential(*(layer for group in layers for layer in group)), torch.randn(8, 16, 16, 16)


def duration(workload: Callable[[], Workload], contender: Contender) -> Duration:
    torch.manual_seed(0)
    model, inputs = workload()
    return Duration(partial(model, inputs) if contender == FORWARD else partial(trace, model, inputs), 50)


SMALL_MODELS = {
    "the demo's transformer, on its batch of 16 x 64": partial(demo, 16, 64),
    "the same with 24 layers": partial(demo, 16, 64, depth=24),
    "50 typed modules of one layer each": typed_blocks,
    "an untyped convolutional network": untyped_convolutions,
}
CASES = [
    *(
        Case(title, partial(duration, each), [AtMost(NATIVE, 3, of=FORWARD)])
        for title, each in SMALL_MODELS.items()
    ),
    # With next to nothing to compute, this shows what a trace costs by itself.
    Case(
        "the demo's transformer, on 2 x 5", partial(duration, partial(demo, 2, 5)), [Cheaper(NATIVE, FORWARD)]
    ),
]
