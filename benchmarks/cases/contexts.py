"""The reference call and the call with named sizes, with fresh outputs, inside one of torch's contexts."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from benchmarks.cases import Case, calls, sizes
from benchmarks.contenders import DLTYPE, JAXTYPING, NATIVE, NEMO, SPEC, Contender
from benchmarks.measures import Overhead
from benchmarks.targets import BeatsFastest


def inside(context: Callable[[], Any], contender: Contender) -> Overhead:
    call = (
        partial(calls.call, calls.REFERENCE)
        if contender in (NATIVE, NEMO)
        else partial(sizes.call, sizes.POSITIONAL)
    )
    with context():  # The tensors are made here too, as a model's are.
        return replace(call(contender, fresh=True), inside=context)


CONTEXTS = {
    "inference_mode": torch.inference_mode,
    "torch.device": partial(torch.device, "cpu"),
    "autocast": partial(torch.autocast, "cpu"),
}
TARGETS = [BeatsFastest(NATIVE, (NEMO,)), BeatsFastest(SPEC, (JAXTYPING, DLTYPE))]

CASES = [Case(title, partial(inside, context), TARGETS) for title, context in CONTEXTS.items()]
