"""Three inputs and one output, with named sizes, an expression and dtypes. The body does no work."""

from functools import partial

import torch
from torch import Tensor

from benchmarks.annotating import checked, tensor
from benchmarks.cases import Case
from benchmarks.contenders import ASSERTS, DLTYPE, JAXTYPING, JAXTYPING_ANNOTATIONS, SPEC, Contender
from benchmarks.measures import Overhead
from benchmarks.targets import BeatsFastest, Cheaper

OURS = (SPEC, JAXTYPING_ANNOTATIONS)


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
        "x": tensor(contender, "B T D"),
        "mask": tensor(contender, "B T", "bool"),
        "lengths": tensor(contender, "B", "int"),
        "return": tensor(contender, "B T 2*D"),
    }
    return Overhead(
        statement,
        {
            "function": asserted if contender == ASSERTS else checked(contender, bare),
            "x": torch.zeros(4, 16, 32),
            "mask": torch.ones(4, 16, dtype=torch.bool),
            "lengths": torch.full((4,), 16),
        },
        bare={"function": bare},
        wrong={"x": torch.zeros(4, 16, 33)},  # only the output's expression can tell
    )


POSITIONAL = "function(x, mask, lengths)"
KEYWORDS = "function(x=x, mask=mask, lengths=lengths)"
TARGETS = [
    target
    for ours in OURS
    for target in (BeatsFastest(ours, (JAXTYPING, DLTYPE), 100), Cheaper(ours, ASSERTS, 3))
]

CASES = [
    Case("positional", partial(call, POSITIONAL), TARGETS),
    Case("keywords", partial(call, KEYWORDS), TARGETS),
    Case(
        "fresh output",
        partial(call, POSITIONAL, fresh=True),
        [*(BeatsFastest(ours, (JAXTYPING, DLTYPE)) for ours in OURS), Cheaper(SPEC, ASSERTS)],
    ),
]
