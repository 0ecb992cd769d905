"""One method in NeMo's spelling, whose calls differ in class, instance or tag, to defeat a small cache."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from benchmarks.cases import Case
from benchmarks.contenders import NATIVE, NEMO, Contender
from benchmarks.library import NeuralModule, NeuralType, neural_types, typecheck
from benchmarks.measures import Overhead
from benchmarks.targets import Cheaper

AudioSignal = neural_types.AudioSignal
Calls = list[tuple[Any, Any]]
"""The module and the elements in its input's tag, for each call."""


def base_class() -> Any:
    """A new one for each case, so that its method has seen no other calls."""

    class Base(NeuralModule):
        def __init__(self, rate: int = 16000) -> None:
            super().__init__()
            self.rate = rate

        @property
        def input_types(self) -> Any:
            return {"x": NeuralType(("B", "T"), AudioSignal())}

        @property
        def output_types(self) -> Any:
            return {"y": NeuralType(("B", "T"), AudioSignal())}

        @typecheck()
        def forward(self, x: Any) -> Any:
            return x.detach()

    return Base


def subclasses(count: int, base: Any) -> Calls:
    return [(type(f"Child{index}", (base,), {})(), AudioSignal()) for index in range(count)]


def instances(count: int, base: Any) -> Calls:
    class Resampled(base):
        @property
        def input_types(self) -> Any:
            return {"x": NeuralType(("B", "T"), AudioSignal(self.rate))}

    return [(Resampled(rate), AudioSignal(rate)) for rate in range(8000, 8000 + count)]


def tags(count: int, base: Any) -> Calls:
    module = base()
    return [(module, type(f"Voice{index}", (AudioSignal,), {})()) for index in range(count)]


def without(side: str, base: Any) -> Calls:
    """That side is left to `Typing`, whose property returns None."""
    return [(type("OneSided", (base,), {side: getattr(NeuralModule, side)})(), AudioSignal())]


def tagged(elements: Any, *shape: int) -> Any:
    tensor: Any = torch.zeros(shape)
    tensor.neural_type = NeuralType(("B", "T", "D")[: len(shape)], elements)
    return tensor


def in_turn(build: Callable[[Any], Calls], _: Contender) -> Overhead:
    base = base_class()
    calls = [(module, tagged(elements, 4, 16)) for module, elements in build(base)]
    # As many classes and instances on both sides, since Python itself is slower among many.
    twins = build(type("Bare", (base,), {"forward": inspect.unwrap(base.forward)}))
    *bare_others, (bare, _) = [(twin, x) for (twin, _), (_, x) in zip(twins, calls, strict=True)]
    # The statement makes the last call by itself, so that it can be given a wrong input.
    *others, (module, x) = calls
    return Overhead(
        "for other, y in others: other.forward(x=y)\nmodule.forward(x=x)",
        {"others": others, "module": module, "x": x},
        bare={"others": bare_others, "module": bare},
        wrong={"x": tagged(AudioSignal(), 4, 16, 32)},
        per=len(calls),
    )


BUILDS = {
    **{f"{count:,} subclasses": partial(subclasses, count) for count in (4, 200)},
    **{f"{count:,} instances, each with its own types": partial(instances, count) for count in (4, 1_000)},
    **{f"{count:,} tags in turn": partial(tags, count) for count in (2, 200)},
    "no input_types": partial(without, "input_types"),
    "no output_types": partial(without, "output_types"),
}
CASES = [
    Case(title, partial(in_turn, build), [Cheaper(NATIVE, NEMO, 40 if "instances" in title else 20)])
    for title, build in BUILDS.items()
]
