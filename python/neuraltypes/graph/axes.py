"""Tells what a declared axis is for, also where only its name says so."""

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
    name = (dim.name or dim.text).lstrip("*#_").partition("=")[0].lower()
    return next((kind for kind, usual in _USUAL_NAMES.items() if usual.fullmatch(name)), AxisKind.Any)


def dims_by_axis(dims: Sequence[Dim], rank: int) -> list[Dim]:
    """Return the dim of each axis of a tensor. A variadic one comes once for each axis that it covers."""
    return [dim for dim in dims for _ in range(rank - len(dims) + 1 if dim.variadic else 1)]


def batch_dim(shapes: Sequence[Sequence[Dim]]) -> Dim | None:
    """Return an axis that is called the batch, or else the very first one if it is nothing else."""
    dims = [dim for shape in shapes for dim in shape]
    called = (dim for dim in dims if role_of(dim) is AxisKind.Batch and dim.formula is None)
    first = (dim for dim in dims[:1] if role_of(dim) is AxisKind.Any and dim.formula is None)
    return next(called, None) or next(first, None)


def is_batch(dim: Dim, batch: Dim | None, *, leading: bool) -> bool:
    """Tell whether `dim` has the size of `batch`. An unnamed one does if it leads a tensor outside a list."""
    if batch is None or dim.formula is not None:
        return False
    if dim.name is None and role_of(dim) is AxisKind.Any:
        return leading
    return (dim.name or dim.text) == (batch.name or batch.text)
