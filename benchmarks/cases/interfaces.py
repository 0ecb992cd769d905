"""The ways to write and to call a checked method, on untagged tensors. Its outputs are fresh."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from benchmarks.annotating import method_overhead, tensor
from benchmarks.cases import Case
from benchmarks.cases.calls import empty_decorator
from benchmarks.contenders import DLTYPE, JAXTYPING, NATIVE, NEMO, PEERS, SPEC, Contender
from benchmarks.measures import Overhead
from benchmarks.targets import BeatsFastest, Target

Forward = Callable[..., Any]


def generated(annotation: Any, inputs: int, outputs: int, name: str = "x") -> Forward:
    """A new method with the parameters x0, x1 and so on."""
    parameters = ", ".join(f"{name}{index}: T" for index in range(inputs))
    returns = "T" if outputs == 1 else f"tuple[{'T, ' * outputs}]"
    names = {"T": annotation, "__name__": __name__}
    body = ", ".join([f"{name}0.detach()"] * outputs)
    exec(f"def forward(self, {parameters}) -> {returns}: return {body}", names)  # noqa: S102
    return names["forward"]


def calling(
    contender: Contender, forward: Forward, inputs: int = 2, statement: str | None = None
) -> Overhead:
    arguments = {f"x{index}": torch.zeros(4, 16, 32) for index in range(inputs)}
    return method_overhead(contender, forward, arguments, {"x0": torch.zeros(4, 16)}, statement)


def ports(inputs: int, outputs: int, contender: Contender, statement: str | None = None) -> Overhead:
    return calling(contender, generated(tensor(contender, "B T D"), inputs, outputs), inputs, statement)


def under_decorator(contender: Contender) -> Overhead:
    return calling(contender, empty_decorator(generated(tensor(contender, "B T D"), 2, 1)))


def with_options(contender: Contender) -> Overhead:
    features = tensor(contender, "B T D")

    def forward(self, x0: features, x1: features, scale=1.0, *, causal=False, **options) -> features:
        return x0.detach()

    return calling(contender, forward)


def star_args(contender: Contender) -> Overhead:
    def forward(self, *tensors: tensor(contender, "B T D")):
        pass

    return calling(contender, forward, 4, "module.forward(x3, x2, x1, x0)")


def star_kwargs(contender: Contender) -> Overhead:
    def forward(self, **tensors: tensor(contender, "B T D")):
        pass

    return calling(contender, forward, 4, "module.forward(x3=x3, x2=x2, x1=x1, x0=x0)")


def finish(coroutine: Coroutine[None, None, Tensor]) -> None:
    with suppress(StopIteration):
        coroutine.send(None)


def awaited(contender: Contender) -> Overhead:
    features = tensor(contender, "B T D")

    async def forward(self, x0: features, x1: features):  # No peer checks an awaited result.
        return x0.detach()

    overhead = calling(contender, forward, statement="finish(module.forward(x0=x0, x1=x1))")
    return replace(overhead, names={**overhead.names, "finish": finish})


def against(*peers: Contender) -> list[Target]:
    return [BeatsFastest(ours, peers) for ours in ((NATIVE, SPEC) if NEMO in peers else (SPEC,))]


CASES = [
    *(
        Case(f"{inputs} in, {outputs} out", partial(ports, inputs, outputs), against(*PEERS))
        for inputs, outputs in [(1, 1), (2, 1), (4, 2), (8, 1), (16, 1), (32, 1), (1, 16), (32, 32)]
    ),
    Case("positional", partial(ports, 2, 1, statement="module.forward(x0, x1)"), against(JAXTYPING, DLTYPE)),
    Case("module(...)", partial(ports, 2, 1, statement="module(x0=x0, x1=x1)"), against(*PEERS)),
    Case("defaults and **options", with_options, against(*PEERS)),
    Case("4 in *args", star_args, against(JAXTYPING)),
    Case("4 in **kwargs", star_kwargs, against(JAXTYPING)),
    Case("async", awaited, against(*PEERS)),
    Case("under another decorator", under_decorator, against(*PEERS)),
]
