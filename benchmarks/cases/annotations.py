"""One argument, under each kind of shape, union and container that an annotation can declare.

beartype samples one item of a list or a dict, and dltype none, so NeMo is the only peer for those. It has
no mappings, and gets their values in a list.
"""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce
from typing import Any, Optional

import dltype
import torch
from torch import Tensor, zeros

from benchmarks.annotating import method_overhead, module_with, tensor
from benchmarks.cases import Case
from benchmarks.cases.interfaces import against
from benchmarks.contenders import DLTYPE, JAXTYPING, NEMO, PEERS, SPEC, Contender
from benchmarks.measures import Overhead
from benchmarks.targets import BeatsFastest


@dataclass(frozen=True)
class Argument:
    annotation: Callable[[Callable[[str], Any]], Any]
    """Builds the annotation from a function that gives the contender's own for a shape."""
    peers: tuple[Contender, ...]
    value: Callable[[Tensor], Any] = lambda last: last
    """Builds the value around its last tensor, so that a checker that samples or stops early is found out."""


def row(length: int, last: Tensor) -> list[Tensor]:
    return [*zeros(length - 1, 4, 16, 32), last]


def lists(depth: int, annotation: Any) -> Any:
    return reduce(lambda inner, _: list[inner], range(depth), annotation)


def tree(depth: int, fan: int, last: Tensor) -> Any:
    level: list[Any] = row(fan**depth, last)
    for _ in range(depth):
        level = [level[start : start + fan] for start in range(0, len(level), fan)]
    return level[0]


def ragged(last: Tensor) -> list[list[Tensor]]:
    return [*([zeros(4, 1 + index, 32) for index in range(length % 7)] for length in range(50)), [last]]


BOTH = (JAXTYPING, DLTYPE)
ARGUMENTS = {
    "*batch": Argument(lambda t: t("*batch D"), BOTH),
    "an ellipsis": Argument(lambda t: t("... T D"), BOTH),
    "fixed sizes": Argument(lambda t: t("4 16 32"), BOTH),
    "broadcast axes": Argument(
        lambda t: tuple[t("#B #T D"), t("#B #T D")], (JAXTYPING,), lambda x: (zeros(1, 1, 32), x)
    ),
    "broadcast *batch": Argument(
        lambda t: tuple[t("*#b D"), t("*#b D")], (JAXTYPING,), lambda x: (zeros(1, 32), x)
    ),
    "Optional": Argument(lambda t: Optional[t("B T D")], BOTH),
    "a union's third arm": Argument(lambda t: t("B") | t("B D") | t("B T D"), (JAXTYPING,)),
    "a number, a list or a tensor": Argument(lambda t: float | list[t("B T D")] | t("B T D"), (JAXTYPING,)),
    "a pair": Argument(lambda t: tuple[t("B T D"), t("B T D")], PEERS, lambda x: tuple(row(2, x))),
    "a list of 3": Argument(lambda t: list[t("B T D")], (NEMO,), partial(row, 3)),
    "a Sequence of 2,000": Argument(lambda t: Sequence[t("B T D")], (NEMO,), partial(row, 2_000)),
    "a cache of 32 pairs": Argument(
        lambda t: tuple[tuple[t("B T D"), t("B T D")], ...],
        (NEMO,),
        lambda x: tuple(zip(row(32, zeros(4, 16, 32)), row(32, x), strict=True)),
    ),
    "a tree of 256, 8 deep": Argument(lambda t: lists(8, t("B T D")), (NEMO,), partial(tree, 8, 2)),
    "one tensor, 32 deep": Argument(lambda t: lists(32, t("B T D")), (NEMO,), partial(tree, 32, 1)),
    "ragged lists of 148": Argument(lambda t: lists(2, t("B _ D")), (NEMO,), ragged),
}


def passing(argument: Argument, contender: Contender) -> Overhead:
    def forward(self, x: argument.annotation(partial(tensor, contender))):
        pass

    right, wrong = ({"x": argument.value(last)} for last in (zeros(4, 16, 32), zeros(())))
    return method_overhead(contender, forward, right, wrong)


def mapping(kind: Any, length: int, contender: Contender) -> Overhead:
    if contender == NEMO:
        return passing(replace(ARGUMENTS["a list of 3"], value=partial(row, length)), contender)

    def value(last: Tensor) -> Any:
        return kind((f"stream {index}", item) for index, item in enumerate(row(length, last)))

    return passing(Argument(lambda t: Mapping[str, t("B T D")], (NEMO,), value), contender)


def looking_up(shape: str, contender: Contender) -> Overhead:
    def forward(self, x: tensor(contender, "B T width" if contender == DLTYPE else shape), heads=4):
        pass

    overhead = method_overhead(contender, forward, {"x": zeros(4, 16, 32)}, {"x": zeros(4, 16, 33)})
    module: Any = overhead.names["module"]
    if contender == DLTYPE:
        module = module_with(contender, dltype.dltyped("self")(forward))
        type(module).get_dltype_scope = lambda self: {"width": self.width}
    module.width, module.linear = 32, torch.nn.Linear(32, 8)
    return replace(overhead, names={**overhead.names, "module": module})


LOOKUPS = {"B T {self.width}": BOTH, "B T {self.linear.in_features}": BOTH, "B T 8*{heads}": (JAXTYPING,)}

CASES = [
    *(Case(shape, partial(looking_up, shape), against(*peers)) for shape, peers in LOOKUPS.items()),
    *(Case(title, partial(passing, each), against(*each.peers)) for title, each in ARGUMENTS.items()),
    *(
        Case(f"{kind.__name__} of {length:,}", partial(mapping, kind, length), [BeatsFastest(SPEC, (NEMO,))])
        for kind, length in [(dict, 8), (dict, 1_000), (OrderedDict, 8)]
    ),
]
