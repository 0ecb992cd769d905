"""What a program of the zoo is, and the parts that many of them share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

B, T, D, H, V = 6, 10, 16, 4, 12
"""The batch, the steps, the width, the heads and the classes."""
STEPS = 6


@dataclass
class Program:
    """A model with one batch. It is trained by the usual loop, unless it has a `loop` of its own."""

    model: nn.Module
    inputs: dict[str, Any]
    loss: Callable[[Any], Tensor] = lambda output: output.square().mean()
    optimizer: torch.optim.Optimizer | None = None
    loop: Callable[[], None] | None = None
    causal: bool = False

    def train(self) -> None:
        if self.loop:
            return self.loop()
        optimizer = self.optimizer or sgd(self.model)
        for _ in range(STEPS):
            optimizer.zero_grad()
            self.loss(self.model(**self.inputs)).backward()
            optimizer.step()
        self.model.eval()
        with torch.no_grad():
            self.loss(self.model(**self.inputs))


@dataclass(frozen=True)
class Entry:
    kind: str
    title: str
    has_bug: bool
    build: Callable[[], Program]


ENTRIES: list[Entry] = []


def bug[F: Callable[[bool], Program]](kind: str) -> Callable[[F], F]:
    """Add two programs: `build(True)`, which has the bug, and `build(False)`, in which it is fixed."""

    def add(build: F) -> F:
        title = build.__name__.replace("_", " ")
        ENTRIES.append(Entry(kind, title, True, partial(build, True)))
        ENTRIES.append(Entry(kind, f"{title}, fixed", False, partial(build, False)))
        return build

    return add


def sound[F: Callable[[], Program]](kind: str) -> Callable[[F], F]:
    """Add a correct program that resembles the bugs of this kind."""

    def add(build: F) -> F:
        ENTRIES.append(Entry(kind, build.__name__.replace("_", " "), False, build))
        return build

    return add


def sgd(*modules: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.SGD(nn.ModuleList(modules).parameters(), lr=0.01)


def perceptron(outputs: int = V, *last: nn.Module) -> nn.Sequential:
    return nn.Sequential(nn.Linear(D, 32), nn.ReLU(), nn.Linear(32, outputs), *last)


def features() -> dict[str, Tensor]:
    return {"input": torch.randn(B, D)}


def classes(*shape: int) -> Tensor:
    return torch.randint(V, shape or (B,))


def padded_tokens() -> dict[str, Tensor]:
    mask = torch.arange(T) < torch.linspace(T, T // 2, B).long()[:, None]
    return {"input_ids": torch.randint(1, V, (B, T)) * mask, "attention_mask": mask.long()}


def heads(x: Tensor) -> Tensor:
    return x.unflatten(-1, (H, -1)).transpose(1, 2)


def merged(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class Attention(nn.Module):
    """Embeds tokens, and gives their queries, keys and values. Each subclass attends in its own way."""

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.qkv, self.head = nn.Embedding(V, D), nn.Linear(D, 3 * D, bias=False), nn.Linear(D, V)

    def project(self, input_ids: Tensor) -> list[Tensor]:
        return [heads(part) for part in self.qkv(self.embed(input_ids)).chunk(3, dim=-1)]
