"""What a trace knows about one tensor."""

import functools
from typing import NamedTuple

from neuraltypes.running.roles import dims_by_axis, role_named
from neuraltypes.types.axes import AxisKind, AxisKindAbstract, AxisType
from neuraltypes.types.comparison import ACCEPTED
from neuraltypes.types.elements import ElementType, LogitsType, LogprobsType, VoidType
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.shapes import Dim


class Axis(NamedTuple):
    """One axis. `Axis()` is one about which nothing is known."""

    label: str = ""
    kind: AxisKindAbstract = AxisKind.Any
    normalised: bool = False
    """Whether a softmax ran over it before anything had named it."""


class Known(NamedTuple):
    """The type of a tensor, as far as it is known. `axes` has an entry for each axis of the tensor."""

    axes: tuple[Axis, ...]
    elements: ElementType | None = None
    inferred: bool = False
    """Whether `elements` comes from an operation. A port may then have a name of its own for them."""

    def batch_axes(self) -> list[int]:
        """Return the axes of the batch kind or, as jaxtyping has no kinds, with a usual name for it."""
        are_letters = any(axis.label == "a" for axis in self.axes)  # In `a b`, `b` is no batch.
        roles = (
            role_named(axis.label) if axis.kind is AxisKind.Any and not are_letters else axis.kind
            for axis in self.axes
        )
        return [at for at, role in enumerate(roles) if role is AxisKind.Batch]

    def as_type(self) -> NeuralType:
        return NeuralType([AxisType(axis.kind) for axis in self.axes], self.elements)


class LogWeights(LogprobsType, LogitsType):
    """Log-probabilities that were scaled or taken by `log`, which is also how logits are made."""

    def __repr__(self) -> str:
        return LogprobsType.__name__


@functools.cache
def unknown(rank: int) -> Known:
    """Return what is known about any tensor of this rank."""
    return Known((Axis(),) * rank)


@functools.lru_cache(maxsize=1024)
def stated_by(declared: NeuralType, rank: int) -> Known:
    """Return what `declared` says about a tensor of this rank."""
    axes = [_axis(dim) for dim in dims_by_axis(declared.dims or (), rank)]
    elements = None if isinstance(declared.elements_type, VoidType) else declared.elements_type
    return Known(tuple(axes) if len(axes) == rank else unknown(rank).axes, elements)


def _axis(dim: Dim) -> Axis:
    if dim.variadic or dim.kind is AxisKind.Singleton:  # Its size says all, and it may yet be expanded.
        return Axis()
    return Axis(dim.name or ("" if dim.kind is AxisKind.Any else AxisType(dim.kind).label), dim.kind)


def refined(stated: Known, found: Known | None) -> Known:
    """Return `stated`, completed by `found` where that says more and does not contradict it."""
    if found is None or found is stated:
        return stated
    axes = tuple(
        theirs if ours.kind is AxisKind.Any and (theirs.kind is not AxisKind.Any or not ours.label) else ours
        for ours, theirs in zip(stated.axes, found.axes, strict=True)
    )
    if stated.elements is None or (not found.inferred and covers(stated.elements, found.elements)):
        return found._replace(axes=axes)
    return stated._replace(axes=axes)


def agreed(first: Known | None, second: Known | None) -> Known | None:
    """Return what holds for a tensor that may be taken for either."""
    if first is None or second is None or first is second:
        return second and first
    axes = tuple(
        ours if ours.kind is theirs.kind else Axis()
        for ours, theirs in zip(first.axes, second.axes, strict=True)
    )
    return first._replace(axes=axes) if first.elements == second.elements else Known(axes)


def covers(wanted: ElementType, actual: ElementType | None) -> bool:
    """Tell whether a port for `wanted` takes elements that are known to be `actual`."""
    return actual is not None and (wanted is actual or wanted.compare(actual) in ACCEPTED)


@functools.lru_cache(maxsize=1024)
def describe(known: Known | None, shape: tuple[int | None, ...]) -> str:
    """Return a text such as `(B=2, T=5, 64) LogitsType`."""
    axes, elements, _ = known or unknown(len(shape))
    sizes = ("?" if size is None else str(size) for size in shape)
    parts = (f"{axis.label}={size}" if axis.label else size for axis, size in zip(axes, sizes, strict=True))
    return f"({', '.join(parts)})" + ("" if elements is None else f" {elements!r}")
