"""One call of a module in NeMo's spelling, for several signatures. The bodies do no work."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from types import MethodType
from typing import Any

import torch

from benchmarks.cases import Case
from benchmarks.contenders import NATIVE, NEMO, PYTHON, WRAPS, Contender
from benchmarks.library import LabelsType, NeuralModule, NeuralType, neural_types, typecheck
from benchmarks.measures import Overhead
from benchmarks.targets import AtMost, Cheaper

# What a property costs depends on its code, so each module is compiled from source as a user writes it.
SOURCE = """
class Module(NeuralModule):
    def __init__(self):
        super().__init__()
        self.sample_rate = 16000

    @property
    def input_types(self):
        return {inputs}

    @property
    def output_types(self):
        return {outputs}

    @typecheck({arguments})
    def forward(self, {parameters}):
        return {returned}
"""
NAMES = {name: value for name, value in vars(neural_types).items() if name[0].isupper()}


@dataclass(frozen=True)
class Port:
    axes: str
    elements: str
    optional: bool = False
    given: str | None = None  # the elements in the argument's tag, where they are not the port's own
    passed: bool = True

    def source(self) -> str:
        return f"NeuralType({tuple(self.axes)}, {self.elements}{', optional=True' * self.optional})"

    def tensor(self) -> Any:
        return torch.zeros([4, 8, 16][: len(self.axes)])

    def tagged(self, elements: object = None) -> Any:
        tensor = self.tensor()
        tensor.neural_type = NeuralType(
            tuple(self.axes), elements or eval(self.given or self.elements, NAMES)
        )
        return tensor


@dataclass(frozen=True)
class Signature:
    inputs: dict[str, Port]  # the first is named x
    outputs: dict[str, Port]
    positional: bool = False


FEATURES = Port("BDT", "SpectrogramType()")
ENCODED = Port("BDT", "EncodedRepresentation()")
LENGTHS = Port("B", "LengthsType()")
MASK = Port("BT", "MaskType()", optional=True)
AUDIO = Port("BDT", "AudioSignal(self.sample_rate)", given="AudioSignal(16000)")

REFERENCE = Signature({"x": FEATURES, "n": LENGTHS}, {"y": ENCODED, "m": LENGTHS})
SIGNATURES = {
    "reference": REFERENCE,
    "positional": replace(REFERENCE, positional=True),
    "1 in, 1 out": Signature({"x": FEATURES}, {"y": ENCODED}),
    "8 in, 4 out": Signature(
        {"x": FEATURES, "n": LENGTHS} | {f"h{index}": ENCODED for index in range(6)},
        {f"y{index}": ENCODED for index in range(4)},
    ),
    "optional ports": replace(
        REFERENCE, inputs={"x": FEATURES, "n": LENGTHS, "skipped": replace(MASK, passed=False), "mask": MASK}
    ),
    "subtypes": replace(
        REFERENCE,
        inputs={
            "x": replace(FEATURES, given="MelSpectrogramType()"),
            "h": replace(ENCODED, given="AcousticEncodedRepresentation()"),
        },
    ),
}


def module_class(signature: Signature, *, fresh: bool, in_decorator: bool) -> Any:
    inputs, outputs = (
        "{" + ", ".join(f"{name!r}: {port.source()}" for name, port in ports.items()) + "}"
        for ports in (signature.inputs, signature.outputs)
    )
    source = SOURCE.format(
        inputs=inputs,
        outputs=outputs,
        arguments=f"input_types={inputs}, output_types={outputs}" * in_decorator,
        parameters=", ".join(name + "=None" * port.optional for name, port in signature.inputs.items()),
        returned=", ".join(name + ".detach()" * fresh for name in signature.outputs),
    )
    names = NAMES | {"NeuralModule": NeuralModule, "typecheck": typecheck, "__name__": __name__}
    names |= {name: port.tensor() for name, port in signature.outputs.items()}
    exec(source, names)  # noqa: S102
    return names["Module"]


def empty_decorator(function: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(function)
    def wrapper(*args: object, **kwargs: object) -> object:
        return function(*args, **kwargs)

    return wrapper


def call(
    signature: Signature, contender: Contender, *, fresh: bool = False, in_decorator: bool = False
) -> Overhead:
    typed = module_class(signature, fresh=fresh, in_decorator=in_decorator)
    forward = inspect.unwrap(typed.forward)
    bare = type("Bare", (typed,), {"forward": forward})
    if contender == WRAPS:
        typed = type("Wrapped", (typed,), {"forward": empty_decorator(forward)})
    arguments = {name: port.tagged() for name, port in signature.inputs.items() if port.passed}
    positional = signature.positional and contender != NEMO  # NeMo takes keywords only
    return Overhead(
        f"module.forward({', '.join(name if positional else f'{name}={name}' for name in arguments)})",
        {"module": typed(), **arguments},
        bare={"module": bare()},
        wrong=None if contender == WRAPS else {"x": signature.inputs["x"].tagged(LabelsType())},
    )


def call_reading_self(signature: Signature, contender: Contender) -> Overhead:
    return call(replace(signature, inputs=signature.inputs | {"x": AUDIO}), contender)


def call_switched_off(signature: Signature, contender: Contender) -> Overhead:
    return replace(call(signature, contender), inside=typecheck.disable_checks, switches_off=True)


def cases(name: str, signature: Signature) -> list[Case]:
    goal = [AtMost(NATIVE, 1, of=WRAPS)] if signature == REFERENCE else []
    return [
        Case(name, partial(call, signature), [Cheaper(NATIVE, NEMO, 100), Cheaper(PYTHON, NEMO, 8), *goal]),
        Case(
            f"{name}, fresh outputs",
            partial(call, signature, fresh=True),
            [Cheaper(NATIVE, NEMO, 60), Cheaper(PYTHON, NEMO), *goal],
        ),
        Case(
            f"{name}, property reads self", partial(call_reading_self, signature), [Cheaper(NATIVE, NEMO, 20)]
        ),
        Case(f"{name}, switched off", partial(call_switched_off, signature), [Cheaper(NATIVE, NEMO, 4)]),
    ]


def module_by_position(contender: Contender) -> Overhead:
    statement = "module(x=x, n=n)" if contender == NEMO else "module(x, n)"  # NeMo takes keywords only
    overhead = call(REFERENCE, contender, fresh=True)
    checked: Any = overhead.names["module"]
    # One class for both, or Python's inline caches in `nn.Module.__call__` would favour one of them.
    bare = type(checked)()
    bare.forward = MethodType(inspect.unwrap(type(checked).forward), bare)
    checked.forward = checked.forward
    return replace(overhead, statement=statement, bare={"module": bare})


CASES = [
    Case(
        "module(x, n), fresh outputs",
        module_by_position,
        [AtMost(NATIVE, 2, of=WRAPS), Cheaper(NATIVE, NEMO)],
    ),
    *(case for name, signature in SIGNATURES.items() for case in cases(name, signature)),
    Case("types in the decorator", partial(call, REFERENCE, in_decorator=True), [Cheaper(NATIVE, NEMO, 20)]),
]
