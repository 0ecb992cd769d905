"""Decorating 1,000 methods of 3 inputs and 1 output, and the first call of each."""

from functools import partial
from itertools import count
from typing import Any

import torch

from benchmarks.annotating import checked, decorator_for, module_with, tensor
from benchmarks.cases import Case
from benchmarks.cases.interfaces import generated
from benchmarks.contenders import NATIVE, NEMO, PEERS, SPEC, Contender
from benchmarks.measures import Call, FirstTime
from benchmarks.targets import AtMost, BeatsFastest

METHODS = 1_000
_serials = count()


def methods(contender: Contender, signatures: int) -> list[tuple[str, Any]]:
    """New methods, each beside the stem of its parameters' names, which no earlier round has used."""
    stems = [f"x{next(_serials)}_" for _ in range(signatures)] * (METHODS // signatures)
    return [(stem, generated(tensor(contender, "B T D"), 3, 1, stem)) for stem in stems]


def decorating(signatures: int, contender: Contender) -> Call:
    forwards = methods(contender, signatures)
    return lambda: [checked(contender, forward) for _, forward in forwards]


def first_calls(contender: Contender) -> Call:
    x = torch.zeros(4, 16, 32)
    calls = [
        (module_with(contender, checked(contender, forward)), {f"{stem}{index}": x for index in range(3)})
        for stem, forward in methods(contender, METHODS)
    ]
    return lambda: [module.forward(**arguments) for module, arguments in calls]


def decorating_and_calling(contender: Contender) -> Call:
    """NeMo's dicts are built beforehand, as the annotations of the others are."""
    x, module = torch.zeros(4, 16, 32), module_with(contender, lambda self: None)
    calls = [
        (decorator_for(contender, forward), forward, {f"{stem}{index}": x for index in range(3)})
        for stem, forward in methods(contender, METHODS)
    ]

    def import_and_run() -> object:
        bound = [(decorate(forward).__get__(module), arguments) for decorate, forward, arguments in calls]
        return [method(**arguments) for method, arguments in bound]

    return import_and_run


STEPS = {
    "decorating 1,000, all different": partial(decorating, METHODS),
    "decorating 1,000 of 10 signatures": partial(decorating, 10),
    "the first call of 1,000": first_calls,
}
TARGETS = [BeatsFastest(ours, PEERS, None) for ours in (NATIVE, SPEC)]

CASES = [
    Case(title, lambda contender, step=step: FirstTime(partial(step, contender), 2), TARGETS)
    for title, step in STEPS.items()
] + [
    Case(
        "decorating 1,000 and their first calls",
        lambda contender: FirstTime(partial(decorating_and_calling, contender)),
        [AtMost(ours, 2, of=NEMO) for ours in (NATIVE, SPEC)],
    )
]
