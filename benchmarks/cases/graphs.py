"""`ModelDesc.train_step` beside the same step written by hand, example inputs, and export.

The smallest model is the least that anyone would train, so it shows the most that `train_step` can add.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.contenders import NATIVE, Contender
from benchmarks.measures import Duration, Slowdown
from benchmarks.targets import Cheaper, Cost
from neuraltypes import (
    InputDesc,
    LengthsType,
    ModelDesc,
    NeuralModule,
    example_inputs,
    export,
    spec,
    typecheck,
)

CONTROL = Contender("by hand (the noise)")
TORCH = Contender("torch.export, shapes by hand")


class ByHand(nn.Module):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def forward(self, features: Tensor, label: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(features), label)


class Described(ModelDesc):
    def __init__(self, layers: nn.Module) -> None:
        super().__init__()
        self.layers = layers

    def inputs(self) -> list[InputDesc]:
        return [InputDesc(torch.float32, (None, 64), "features"), InputDesc(torch.int64, (None,), "label")]

    def build_graph(self, features: Tensor, label: Tensor) -> Tensor:
        return nn.functional.cross_entropy(self.layers(features), label)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=1e-5)


def step_by_hand(model: nn.Module, optimizer: torch.optim.Optimizer, features: Tensor, label: Tensor) -> Any:
    optimizer.zero_grad()
    cost = model(features, label)
    cost.backward()
    optimizer.step()
    return cost.detach()


def added_by_train_step(widths: tuple[int, ...], batch: int, rounds: int, contender: Contender) -> Slowdown:
    # Both share their weights and optimizer, so that neither has the luckier place in memory.
    torch.manual_seed(0)
    hidden = [layer for sizes in pairwise((64, *widths)) for layer in (nn.Linear(*sizes), nn.ReLU())]
    model = Described(nn.Sequential(*hidden, nn.Linear(widths[-1], 10)))
    by_hand = partial(step_by_hand, ByHand(model.layers), model.get_optimizer())
    features, label = torch.randn(batch, 64), torch.randint(10, (batch,))
    bare = partial(by_hand, features, label)
    if contender == CONTROL:
        return Slowdown(bare, bare, None, rounds)
    wrong = partial(model.train_step, features[0], label[0]), partial(by_hand, features[0], label[0])
    return Slowdown(partial(model.train_step, features, label), bare, wrong, rounds)


class Declaring(NeuralModule):
    def __init__(self, ports: dict[str, Any], layers: nn.Module) -> None:
        super().__init__()
        self.input_types, self.layers = ports, layers

    @typecheck
    def forward(self, x: Tensor, **others: Any) -> Any:
        return self.layers(x)


def making_examples(pairs: int, layers: int, options: dict[str, Any], _: Contender) -> Duration:
    ports = {"x": spec("B T D")}
    for at in range(pairs):
        ports |= {f"stream{at}": spec(f"B T_{at} D"), f"stream{at}_length": spec("B", LengthsType)}
    blocks = (nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(layers))
    return Duration(partial(example_inputs, Declaring(ports, nn.Sequential(*blocks)), **options), rounds=10)


def exporting(contender: Contender) -> Duration:
    layers = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, batch_first=True) for _ in range(6)))
    model, x = Declaring({"x": spec("B T 256")}, layers).eval(), torch.randn(2, 16, 256)
    if contender == NATIVE:
        return Duration(partial(export, model))
    shapes = ({0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC},)
    return Duration(partial(torch.export.export, layers, (x,), dynamic_shapes=shapes))


CASES = [
    *(
        Case(
            f"added by train_step, {title}",
            partial(added_by_train_step, *model),
            [Cost(NATIVE, under=2), Cost(CONTROL)],
        )
        for title, model in {
            "5,000 weights": ((64,), 32, 2000),
            "2 million weights": ((1024, 1024, 1024), 64, 100),
        }.items()
    ),
    *(
        Case(f"example_inputs, {title}", partial(making_examples, *declaration), [Cost(NATIVE)])
        for title, declaration in {
            "3 ports": (1, 0, {}),
            "201 ports": (100, 0, {}),
            "a transformer of 5 million weights whose width is found": (1, 6, {}),
            "the same with each size given": (1, 6, {"sizes": {"B": 3, "T": 16, "T_0": 24, "D": 256}}),
        }.items()
    ),
    Case("export of that transformer", exporting, [Cheaper(NATIVE, TORCH)]),
]
