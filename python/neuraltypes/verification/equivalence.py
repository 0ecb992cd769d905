"""The experiment behind three checks: two ways to compute one result must agree, but for rounding."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from neuraltypes.verification.differences import InDouble, differences, first_place, rounding
from neuraltypes.verification.runner import Refused, Runner

_IN_DOUBLE = 1e-8
"""The tolerance in double precision. Passes on other shapes add up their numbers in another order."""
_AT_LEAST = 1e-3
"""The least tolerance, for a model that cannot run in double precision."""


class Pair(NamedTuple):
    """Two versions of an output, which must agree where the mask `where` is true."""

    name: str
    expected: Tensor
    actual: Tensor
    where: Tensor | None = None


@dataclass(frozen=True)
class Mismatch:
    """The first place where a pair differs, and the conditions under which that was seen."""

    name: str
    index: tuple[int, ...]
    expected: complex
    actual: complex
    tolerance: float
    in_double: bool

    def precision(self) -> AbstractContextManager[object]:
        return InDouble() if self.in_double else nullcontext()

    @property
    def values(self) -> tuple[str, str]:
        return distinct_texts(self.expected, self.actual)


def distinct_texts(first: complex, second: complex) -> tuple[str, str]:
    """Return two numbers as text, with enough digits to tell them apart."""
    texts = ((f"{first:.{digits}g}", f"{second:.{digits}g}") for digits in range(4, 18))
    return next((pair for pair in texts if pair[0] != pair[1]), (str(first), str(second)))


def first_mismatch(
    runner: Runner, compute: Callable[[], Iterable[Pair]], *, exact: bool = False
) -> Mismatch | None:
    """Return where a pair of `compute` differs, or raise `Refused` if that cannot be told.

    Without `exact`, a difference that single precision could explain is not looked into.
    """
    pairs = list(compute())
    if not pairs:
        raise Refused("no output could be compared")
    if _first(pairs, 0 if exact else rounding(torch.float32), in_double=False) is None:
        return None
    runner.seed += 1
    try:
        again = [a._replace(actual=b.expected) for a, b in zip(pairs, compute(), strict=False)]
    finally:
        runner.seed -= 1
    if _first(again, rounding(torch.float32), in_double=False):
        raise Refused("the model's outputs are random")
    try:
        with InDouble():
            wide = list(compute())
    except Refused:
        tensors = [*runner.model.parameters(), *(pair.expected for pair in pairs)]
        dtypes = {tensor.dtype for tensor in tensors if tensor.is_floating_point()}
        return _first(pairs, max([_AT_LEAST, *map(rounding, dtypes)]), in_double=False)
    return _first(wide, _IN_DOUBLE, in_double=True)


def _first(pairs: list[Pair], tolerance: float, *, in_double: bool) -> Mismatch | None:
    for name, expected, actual, where in pairs:
        differs = differences(expected, actual, tolerance)
        if where is not None:
            differs &= where.to(differs.device)
        if differs.any():
            index = first_place(differs)
            return Mismatch(name, index, expected[index].item(), actual[index].item(), tolerance, in_double)
    return None
