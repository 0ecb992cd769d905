"""A whole training step (forward, loss, backward, AdamW) of a small model made of 50 typed modules.

Each module is a residual linear layer of width 64, and a batch is 8 sequences of 32: 208,000 parameters and
about 0.1 ms of work a module. Real models do far more work between two checks.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.annotating import checked, tensor
from benchmarks.cases import Case
from benchmarks.contenders import JAXTYPING, NATIVE, NEMO, SPEC, Contender
from benchmarks.library import EncodedRepresentation, NeuralModule, NeuralType, typecheck
from benchmarks.measures import Duration, Slowdown
from benchmarks.targets import Cost

MODULES, BATCH, TIME, WIDTH = 50, 8, 32, 64
UNCHECKED = Contender("unchecked")
CONTROL = Contender("unchecked (the noise)")


class Block(NeuralModule):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.linear = linear

    @property
    def input_types(self) -> Any:
        return {"x": NeuralType(("B", "T", "D"), EncodedRepresentation())}

    @property
    def output_types(self) -> Any:
        return {"y": NeuralType(("B", "T", "D"), EncodedRepresentation())}

    @typecheck()
    def forward(self, x: Tensor) -> Tensor:
        return torch.add(x, self.linear(x).tanh(), alpha=0.1)


def block_class(contender: Contender) -> Any:
    if contender in (NATIVE, NEMO):
        return Block

    def forward(self: Any, x: Tensor) -> Tensor:
        return torch.add(x, self.linear(x).tanh(), alpha=0.1)

    if contender in (SPEC, JAXTYPING):
        forward.__annotations__ = dict.fromkeys(["x", "return"], tensor(contender, "B T D"))
        forward = checked(contender, forward)
    return type("Block", (Block,), {"forward": forward, "input_types": None, "output_types": None})


def step(blocks: list[nn.Module], optimizer: torch.optim.Optimizer, batch: Tensor) -> None:
    x = batch
    for block in blocks:
        x = block(x=x)
    optimizer.zero_grad()
    nn.functional.mse_loss(x, batch.roll(1, 0)).backward()  # type: ignore[no-untyped-call]
    optimizer.step()


def slowdown(contender: Contender) -> Slowdown:
    # Both models share their weights and optimizer, so that neither has the luckier place in memory.
    torch.manual_seed(0)
    linears = [nn.Linear(WIDTH, WIDTH) for _ in range(MODULES)]
    optimizer = torch.optim.AdamW(nn.ModuleList(linears).parameters())
    typed, bare = (
        partial(step, [*map(block_class(who), linears)], optimizer) for who in (contender, UNCHECKED)
    )
    batch = torch.randn(BATCH, TIME, WIDTH)
    wrong = partial(typed, batch[0]), partial(bare, batch[0])
    return Slowdown(partial(typed, batch), partial(bare, batch), None if contender == CONTROL else wrong)


def duration(contender: Contender) -> Duration:
    return Duration(slowdown(contender).bare, rounds=50)


CASES = [
    Case("a step of 50 modules", duration, [Cost(UNCHECKED)]),
    Case(
        "added to that step",
        slowdown,
        [Cost(NATIVE, under=1), Cost(SPEC, under=1), Cost(NEMO), Cost(JAXTYPING), Cost(CONTROL)],
    ),
]
