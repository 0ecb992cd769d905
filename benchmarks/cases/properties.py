"""The reference call of `calls`, with properties that reach their types in the ways that real code does."""

import inspect
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from torch import nn

from benchmarks.cases import Case
from benchmarks.cases.calls import ENCODED, FEATURES, LENGTHS
from benchmarks.contenders import NATIVE, NEMO, PYTHON, Contender
from benchmarks.library import LabelsType, NeuralModule, NeuralType, neural_types, typecheck
from benchmarks.measures import Overhead
from benchmarks.targets import Cheaper

SpectrogramType, LengthsType = neural_types.SpectrogramType, neural_types.LengthsType
EncodedRepresentation = neural_types.EncodedRepresentation
Y, M = ENCODED.tensor(), LENGTHS.tensor()


def base_class() -> Any:
    """A new one for each case, so that its method has seen no other calls."""

    class Base(NeuralModule):
        def __init__(self) -> None:
            super().__init__()
            self.time_first, self.books = False, 1
            self.preprocessor: Any = nn.Identity()
            self.preprocessor.config = SimpleNamespace(axes=["B", "D", "T"])

        @property
        def input_types(self) -> Any:
            return {
                "x": NeuralType(("B", "D", "T"), SpectrogramType()),
                "n": NeuralType(("B",), LengthsType()),
            }

        @property
        def output_types(self) -> Any:
            return {
                "y": NeuralType(("B", "D", "T"), EncodedRepresentation()),
                "m": NeuralType(("B",), LengthsType()),
            }

        @typecheck()
        def forward(self, x: Any, n: Any) -> Any:
            return Y, M

    return Base


def closure(base: Any) -> Any:
    port, features, lengths = NeuralType, SpectrogramType, LengthsType

    class Module(base):
        @property
        def input_types(self) -> Any:
            return {"x": port(("B", "D", "T"), features()), "n": port(("B",), lengths())}

    return Module


def module_alias(base: Any) -> Any:
    class Module(base):
        @property
        def input_types(self) -> Any:
            return {
                "x": neural_types.NeuralType(("B", "D", "T"), neural_types.SpectrogramType()),
                "n": neural_types.NeuralType(("B",), neural_types.LengthsType()),
            }

    return Module


def flags(base: Any) -> Any:
    class Module(base):
        @property
        def input_types(self) -> Any:
            axes = ("B", "T", "D") if self.books == 1 and self.time_first else ("B", "D", "T")
            return OrderedDict(x=NeuralType(axes, SpectrogramType()), n=NeuralType(tuple("B"), LengthsType()))

    return Module


def extending(base: Any) -> Any:
    class Module(base):
        @property
        def input_types(self) -> Any:
            types = super().input_types
            types.update({"mask": NeuralType(("B", "T"), LabelsType(), optional=True)})
            return types

    return Module


def submodule(base: Any) -> Any:
    class Module(base):
        @property
        def input_types(self) -> Any:
            axes = self.preprocessor.config.axes if hasattr(self.preprocessor, "config") else None
            return {"x": NeuralType(axes, SpectrogramType()), "n": NeuralType(("B",), LengthsType())}

    return Module


def opaque(base: Any) -> Any:
    class Module(base):
        @property
        def input_types(self) -> Any:
            axes = ("B", "T", "D") if vars(self)["time_first"] else ("B", "D", "T")
            return {"x": NeuralType(axes, SpectrogramType()), "n": NeuralType(("B",), LengthsType())}

    return Module


def call(subclass: Callable[[Any], Any], _: Contender) -> Overhead:
    typed = subclass(base_class())
    bare = type("Bare", (typed,), {"forward": inspect.unwrap(typed.forward)})
    return Overhead(
        "module.forward(x=x, n=n)",
        {"module": typed(), "x": FEATURES.tagged(), "n": LENGTHS.tagged()},
        bare={"module": bare()},
        wrong={"x": FEATURES.tagged(LabelsType())},
    )


WAYS = {
    "a constant": (lambda base: base, 100),
    "through a closure": (closure, 100),
    "through a module alias": (module_alias, 100),
    "flags of self": (flags, 60),
    "extending super()'s": (extending, 60),
    "the config of a submodule": (submodule, 60),
    "one that has to run at every call": (opaque, 20),
}
CASES = [
    Case(title, partial(call, subclass), [Cheaper(NATIVE, NEMO, times), Cheaper(PYTHON, NEMO)])
    for title, (subclass, times) in WAYS.items()
]
