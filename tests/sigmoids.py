"""A typed module, and its types, for the tests of `torch.compile`."""

import pytest
import torch

from neuraltypes import (
    LogitsType,
    NeuralModule,
    NeuralType,
    ProbsType,
    typecheck,
)

LOGITS, PROBS = NeuralType("BT", LogitsType()), NeuralType("BT", ProbsType())


after_2_6 = pytest.mark.skipif(torch.__version__ < "2.7", reason="compiled code cannot tag its outputs")


class Constant(NeuralModule):
    @property
    def input_types(self):
        return {"x": NeuralType(("B", "T"), LogitsType())}

    @property
    def output_types(self):
        return {"y": NeuralType(("B", "T"), ProbsType())}

    @typecheck()
    def forward(self, x):
        return x.sigmoid()
