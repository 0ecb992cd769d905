"""`torch.compile` of the 50 modules of `training`, checked and unchecked.

The checks leave nothing in the graph, so they can add only to Dynamo's tracing and to its guards. The backend
here compiles and computes nothing, which leaves just those two. A real backend adds the same to both sides.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.cases import Case
from benchmarks.cases.training import BATCH, MODULES, TIME, UNCHECKED, WIDTH, block_class
from benchmarks.contenders import NATIVE, SPEC, Contender
from benchmarks.measures import Call, Duration, FirstTime
from benchmarks.targets import AtMost, Cheaper


def replaying(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Callable[..., Any]:
    outputs = graph(*inputs)
    return lambda *_: outputs


def uncompiled_step(contender: Contender) -> Call:
    torch.compiler.reset()
    block = block_class(contender)
    model = nn.Sequential(*(block(nn.Linear(WIDTH, WIDTH)) for _ in range(MODULES)))
    return partial(torch.compile(model, backend=replaying, fullgraph=True), torch.randn(BATCH, TIME, WIDTH))


def tracing(contender: Contender) -> FirstTime:
    return FirstTime(partial(uncompiled_step, contender), rounds=9)


def guarding(contender: Contender) -> Duration:
    step = uncompiled_step(contender)
    assert (getattr(step(), "neural_type", None) is None) == (contender == UNCHECKED), "checks give a tag"
    return Duration(step, rounds=2_000)


CASES = [
    Case("tracing 50 modules", tracing, [AtMost(ours, 1.1, of=UNCHECKED) for ours in (NATIVE, SPEC)]),
    Case("the guards of a step", guarding, [Cheaper(ours, UNCHECKED) for ours in (NATIVE, SPEC)]),
]
