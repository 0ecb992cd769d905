"""A typed module, and its types, for the tests of `torch.compile`."""

from neuraltypes import (
    LogitsType,
    NeuralModule,
    NeuralType,
    ProbsType,
    typecheck,
)

LOGITS, PROBS = NeuralType("BT", LogitsType()), NeuralType("BT", ProbsType())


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
