"""What the pickles in `0.1.0/` were made from. They name this module and its classes."""

from pathlib import Path
from typing import Annotated

import torch
from torch import Tensor, nn

import neuraltypes as nt
from neuraltypes import AxisKind, AxisType, NeuralType, spec, typecheck


class Boxes(nt.ElementType): ...


def types():
    return [
        NeuralType(),
        NeuralType("BTD", nt.LogitsType(), optional=True),
        NeuralType("BT", nt.AudioSignal(freq=8000)),
        NeuralType((AxisType(AxisKind.Batch, is_list=True), AxisType(AxisKind.Dimension, 4)), Boxes()),
        spec("*batch #T 2*D T//4 {self.width} _ 3", nt.LogprobsType, dtype=torch.float16),
        spec("... n", Boxes, dtype="float"),
        spec(""),
        nt.InputDesc(torch.float32, (None, 3), "x"),
        nt.NeuralTypeComparisonResult.SAME,
        nt.PretrainedModelInfo("tiny", "A tiny model.", "https://example.org/tiny.nemo"),
    ]


class Scale(nt.NeuralModule):
    def __init__(self, width, options=None):
        super().__init__()
        self.options, self.linear = options, nn.Linear(width, 2)
        self.output_types = {"y": NeuralType("BD", nt.LogitsType())}

    @typecheck
    def forward(self, x: Annotated[Tensor, spec("B {self.linear.in_features}")]):
        return self.linear(x)


class Configured(nt.NeuralModule, nt.Model):
    def __init__(self, cfg):
        super().__init__()
        self.cfg, self.scale = cfg, Scale(cfg.width)

    def forward(self, x):
        return self.scale(x)


class Words(nt.NeuralModule):
    def __init__(self, path):
        super().__init__()
        self.words = Path(self.register_artifact("path", path)).read_text().split()

    def forward(self, x):
        return x * len(self.words)


class Described(nt.ModelDesc):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def inputs(self):
        return [nt.InputDesc(torch.float32, (None, 3), "x")]

    def build_graph(self, x):
        return self.linear(x).square().mean()

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def models():
    frozen = Scale(3)
    frozen.freeze()
    return {
        "module": Scale(3, options={"sizes": [1, 2]}),
        "frozen": frozen,
        "configured": Configured.from_config_dict({"width": 3}),
        "desc": Described(),
    }
