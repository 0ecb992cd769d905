"""Tells what a declared axis is for, also where only its name says so."""

import functools
import re
from collections.abc import Sequence

from neuraltypes.types.axes import AxisKind, AxisKindAbstract
from neuraltypes.types.shapes import Dim

SPATIAL = (AxisKind.Height, AxisKind.Width)

_USUAL_NAMES = {
    AxisKind.Batch: re.compile(r"b|bs|bsz|batch\w*"),
    AxisKind.Time: re.compile(r"[tlsu]\d?|[tl]_\w+|time\w*|seq\w*|(\w+_)?(len|length|frames|steps|samples)"),
    AxisKind.Height: re.compile(r"h|height"),
    AxisKind.Width: re.compile(r"w|width"),
}


def role_of(dim: Dim) -> AxisKindAbstract:
    """Return the kind of an axis or, if it has none, the kind that its name usually stands for."""
    if dim.kind is not AxisKind.Any:
        return AxisKind.Time if dim.kind is AxisKind.Sequence else dim.kind
    return role_named(dim.name or dim.text)


@functools.lru_cache(maxsize=1024)
def role_named(name: str) -> AxisKindAbstract:
    """Return the kind that the name of an axis usually stands for."""
    word = name.lstrip("*#_").partition("=")[0].lower()
    return next((kind for kind, usual in _USUAL_NAMES.items() if usual.fullmatch(word)), AxisKind.Any)


def dims_by_axis(dims: Sequence[Dim], rank: int) -> list[Dim]:
    """Return the dim of each axis of a tensor. A variadic one comes once for each axis that it covers."""
    return [dim for dim in dims for _ in range(rank - len(dims) + 1 if dim.variadic else 1)]
