"""Three inputs and one output, with named sizes, an expression and dtypes. The body does no work."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.annotating import decorator, tensor
from benchmarks.cases import Case
from benchmarks.contenders import ASSERTS, DLTYPE, JAXTYPING, JAXTYPING_ANNOTATIONS, SPEC, Contender
from benchmarks.measures import Overhead
from benchmarks.targets import Cheaper

OURS = (SPEC, JAXTYPING_ANNOTATIONS)
TIMES_LESS = {JAXTYPING: 100, DLTYPE: 100, ASSERTS: 3}


def call(statement: str, contender: Contender, *, fresh: bool = False) -> Overhead:
    result = torch.zeros(4, 16, 64)

    def bare(x: Tensor, mask: Tensor, lengths: Tensor) -> Tensor:
        return result.detach() if fresh else result

    def asserted(x: Tensor, mask: Tensor, lengths: Tensor) -> Tensor:
        b, t, d = x.shape
        assert x.is_floating_point()
        assert mask.shape == (b, t) and mask.dtype == torch.bool
        assert lengths.shape == (b,) and lengths.dtype == torch.int64
        y = result.detach() if fresh else result
        assert y.shape == (b, t, 2 * d) and y.is_floating_point()
        return y

    bare.__annotations__ = {
        "x": tensor(contender, "float", "B T D"),
        "mask": tensor(contender, "bool", "B T"),
        "lengths": tensor(contender, "int", "B"),
        "return": tensor(contender, "float", "B T 2*D"),
    }
    return Overhead(
        statement,
        {
            "function": asserted if contender == ASSERTS else decorator(contender)(bare),
            "x": torch.zeros(4, 16, 32),
            "mask": torch.ones(4, 16, dtype=torch.bool),
            "lengths": torch.full((4,), 16),
        },
        bare={"function": bare},
        wrong={"x": torch.zeros(4, 16, 33)},  # only the output's expression can tell
    )


POSITIONAL = "function(x, mask, lengths)"
KEYWORDS = "function(x=x, mask=mask, lengths=lengths)"
TARGETS = [Cheaper(ours, peer, times) for ours in OURS for peer, times in TIMES_LESS.items()]

CASES = [
    Case("positional", partial(call, POSITIONAL), TARGETS),
    Case("keywords", partial(call, KEYWORDS), TARGETS),
    Case(
        "fresh output",
        partial(call, POSITIONAL, fresh=True),
        [Cheaper(ours, peer) for ours in OURS for peer in (JAXTYPING, ASSERTS)],
    ),
]
