"""Decorating 1,000 methods, and the first call of each.

Most cases have 3 inputs and 1 output, all of one type. The varied methods have 1 to 5 inputs, whose shapes
come from 200 that are new in each round. NeMo's spelling has no size names, so it has fewer distinct types.
"""

import random
from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch

from benchmarks.annotating import checked, decorator_for, module_with, tensor
from benchmarks.cases import Case
from benchmarks.cases.interfaces import generated
from benchmarks.contenders import JAXTYPING, JAXTYPING_ANNOTATIONS, NATIVE, NEMO, PEERS, SPEC, Contender
from benchmarks.measures import Call, FirstTime
from benchmarks.targets import AtMost, BeatsFastest, Cost

METHODS, SHAPES = 1_000, 200
_serials = count()

type Use = tuple[Any, dict[str, torch.Tensor]]
"""A method and the arguments of its first call."""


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


def alike(contender: Contender) -> list[Use]:
    x = torch.zeros(4, 16, 32)
    return [
        (forward, {f"{stem}{index}": x for index in range(3)})
        for stem, forward in methods(contender, METHODS)
    ]


def varied(contender: Contender) -> list[Use]:
    generator, serial = random.Random(0), next(_serials)
    axes = ["B", "T", "D", *(f"n{serial}_{index}" for index in range(5))]
    shapes = [generator.sample(axes, generator.randint(1, 4)) for _ in range(SHAPES)]
    uses: list[Use] = []
    for _ in range(METHODS):
        stem, chosen = f"x{next(_serials)}_", generator.choices(shapes, k=generator.randint(1, 5))
        forward = generated(None, len(chosen), 1, stem)
        # Its annotations stay deferred, as those of a function in a module do.
        names = [*(f"{stem}{index}" for index in range(len(chosen))), "return"]
        types = [tensor(contender, " ".join(shape)) for shape in (*chosen, chosen[0])]
        forward.__annotate__ = partial(_annotate, dict(zip(names, types, strict=True)))
        uses.append(
            (
                forward,
                {name: torch.zeros([2] * len(shape)) for name, shape in zip(names, chosen, strict=False)},
            )
        )
    return uses


def _annotate(annotations: dict[str, Any], _format: int) -> dict[str, Any]:
    return dict(annotations)


def decorating_and_calling(uses: Callable[[Contender], list[Use]], contender: Contender) -> Call:
    """NeMo's dicts are built beforehand, as the annotations of the others are."""
    module = module_with(contender, lambda self: None)
    calls = [
        (decorator_for(contender, forward), forward, arguments) for forward, arguments in uses(contender)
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
        lambda contender: FirstTime(partial(decorating_and_calling, alike, contender)),
        [AtMost(ours, 2, of=NEMO) for ours in (NATIVE, SPEC)],
    ),
    Case(
        "decorating 1,000 varied ones and their first calls",
        lambda contender: FirstTime(partial(decorating_and_calling, varied, contender)),
        [Cost(who) for who in (NATIVE, SPEC, JAXTYPING_ANNOTATIONS, NEMO, JAXTYPING)],
    ),
]
