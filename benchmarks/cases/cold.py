"""`module(x=x)` with a fresh output, between the layers of a real model, where the CPU's caches are cold."""

import inspect
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.annotating import checked, module_with, tensor
from benchmarks.cases import Case
from benchmarks.cases.calls import empty_decorator
from benchmarks.contenders import JAXTYPING, JAXTYPING_ANNOTATIONS, NATIVE, NEMO, SPEC, WRAPS, Contender
from benchmarks.library import EncodedRepresentation, NeuralModule, NeuralType, typecheck
from benchmarks.measures import ColdOverhead
from benchmarks.targets import Cheaper

BATCH, TIME, WIDTH = 4, 32, 128


class WithProperties(NeuralModule):
    @property
    def input_types(self) -> Any:
        return {"x": NeuralType(("B", "T", "D"), EncodedRepresentation())}

    @property
    def output_types(self) -> Any:
        return {"y": NeuralType(("B", "T", "D"), EncodedRepresentation())}

    @typecheck()
    def forward(self, x: Tensor) -> Tensor:
        return x.detach()


def typed_module(contender: Contender) -> Any:
    if contender in (NATIVE, NEMO):
        return WithProperties()

    def forward(self: Any, x: Tensor) -> Tensor:
        return x.detach()

    if contender == WRAPS:
        return module_with(contender, empty_decorator(forward))
    forward.__annotations__ = dict.fromkeys(["x", "return"], tensor(contender, "B T D"))
    return module_with(contender, checked(contender, forward))


def between_layers(contender: Contender) -> ColdOverhead:
    module = typed_module(contender)
    bare = MethodType(inspect.unwrap(type(module).forward), module)
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0.0, batch_first=True)
    batch = torch.randn(BATCH, TIME, WIDTH)
    wrong = None if contender == WRAPS else batch[0]
    return ColdOverhead(module, module.forward, bare, partial(layer, batch), wrong)


TARGETS = [
    Cheaper(NATIVE, NEMO, 80),
    Cheaper(SPEC, JAXTYPING, 80),
    Cheaper(JAXTYPING_ANNOTATIONS, JAXTYPING, 80),
    Cheaper(NATIVE, WRAPS),
]

CASES = [Case("after a transformer layer", between_layers, TARGETS)]
