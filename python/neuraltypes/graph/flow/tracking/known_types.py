"""What is known about one tensor: what each axis is and where it comes from, and what the elements mean."""

import functools
import itertools
import math
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from neuraltypes.running.roles import dims_by_axis, roles_named
from neuraltypes.types.axes import AxisKind, AxisKindAbstract, AxisType
from neuraltypes.types.comparison import ACCEPTED
from neuraltypes.types.elements import ElementType, LogitsType, LogprobsType, VoidType
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.shapes import Dim

type Shape = tuple[int, ...]
type Sized = tuple[Axis, int]
"""An axis with its size."""


class Origin(StrEnum):
    """How an axis came to be. This is known without any declaration."""

    UNKNOWN = auto()
    LEADING = auto()
    """The first axis of a tensor that no operation was seen to make. It is usually the batch."""
    STEPS = auto()
    """An axis of the data that must be time, since tokens were shifted or positions added along it."""
    DATA = auto()
    """Any other axis of the data."""
    FEATURES = auto()
    """Made by a layer's weights."""
    PART = auto()
    """One of the axes into which another was split."""
    TANGLED = auto()
    """Made by a reshape that neither splits nor merges axes, but cuts across them."""
    RANGE = auto()
    """Made by `arange` or `linspace`."""
    COPIES = auto()
    """All entries along it are the same, as after `expand` or in `zeros`."""
    ADDED = auto()
    """An axis of size 1 that the user put there, as with `unsqueeze`."""
    KEPT = auto()
    """What `keepdim=True` leaves of an axis."""


class Axis(NamedTuple):
    """One axis of a tensor. `Axis()` is one about which nothing is known.

    Args:
        label: The name that a port gave it, such as `"B"`.
        kind: The kind that a port gave it.
        normalised: Whether a softmax ran over it.
        origin: How it came to be.
        identity: A number that an axis of the data keeps through all operations. Other axes have 0.
        parts: The axes that were merged into it, outermost first, each with its size.

    Examples:
        >>> from neuraltypes import AxisKind
        >>> from neuraltypes.graph.flow import Axis
        >>> Axis("B", AxisKind.Batch).label
        'B'
    """

    label: str = ""
    kind: AxisKindAbstract = AxisKind.Any
    normalised: bool = False
    origin: Origin = Origin.UNKNOWN
    identity: int = 0
    parts: tuple[Sized, ...] = ()

    def pieces(self, size: int) -> tuple[Sized, ...]:
        """Return the axes that this one consists of. A slice of a merged axis has lost its parts."""
        if self.parts and math.prod([each for _, each in self.parts]) == size:
            return self.parts
        return ((self, size),)

    @property
    def is_whole_data(self) -> bool:
        """Whether it is an axis of the data that was neither split nor merged."""
        return self.origin in _WHOLE and not self.parts


_WHOLE = Origin.LEADING, Origin.STEPS, Origin.DATA
FEATURES, ADDED, COPIES, RANGE = (
    Axis(origin=each) for each in (Origin.FEATURES, Origin.ADDED, Origin.COPIES, Origin.RANGE)
)
_identities = itertools.count(1)
_ANY = AxisKind.Any
_make = tuple.__new__
"""Builds a named tuple from all its fields in a third of the constructor's time."""


def new_axis(origin: Origin = Origin.DATA) -> Axis:
    """Return an axis of the data with a new identity."""
    return _make(Axis, ("", _ANY, False, origin, next(_identities), ()))


def as_steps(axis: Axis) -> Axis:
    return axis._replace(origin=Origin.STEPS) if axis.origin is Origin.DATA else axis


def merged(pieces: Sequence[Sized]) -> Axis:
    """Return the axis that results from flattening these."""
    identity = next((axis.identity for axis, _ in pieces if axis.identity), 0)
    if identity:
        origin = Origin.DATA
    else:
        origin = Origin.COPIES if all(axis.origin is Origin.COPIES for axis, _ in pieces) else Origin.FEATURES
    return Axis("", AxisKind.Any, any(axis.normalised for axis, _ in pieces), origin, identity, tuple(pieces))


class Known(NamedTuple):
    """The type of a tensor, as far as it is known.

    Args:
        axes: An entry for each axis of the tensor.
        elements: What the elements mean, or `None` if that is unknown.
        inferred: Whether an operation, not a declaration, gave this meaning. Such a meaning conflicts only
            with those that it is usually mistaken for, as logits are for probabilities.
        computed: Whether the axes were carried through a layer, a reshape or arithmetic. A port may then
            have other kinds for them, and only their order is judged.

    Examples:
        >>> from neuraltypes import ProbsType
        >>> from neuraltypes.graph.flow import Axis, Known
        >>> Known((Axis(), Axis()), ProbsType(), inferred=True).elements
        ProbsType
    """

    axes: tuple[Axis, ...]
    elements: ElementType | None = None
    inferred: bool = False
    computed: bool = False

    @property
    def is_named(self) -> bool:
        """Whether a port has named any of the axes."""
        for axis in self.axes:  # noqa: SIM110 - A generator takes four times as long.
            if axis.label:
                return True
        return False

    def axes_of(self, role: AxisKind) -> list[int]:
        """Return the axes of a kind or, as jaxtyping has no kinds, with a usual name for it."""
        return [*_axes_by_role(self.names).get(role, ())]

    @property
    def normalised_axes(self) -> list[int]:
        """The axes along which a softmax ran."""
        return [at for at, axis in enumerate(self.axes) if axis.normalised]

    @property
    def names(self) -> tuple[tuple[str, AxisKindAbstract], ...]:
        """What ports have said about the axes."""
        return tuple([axis[:2] for axis in self.axes])

    def with_axes(self, axes: Sequence[Axis]) -> Known:
        return _make(Known, (tuple(axes), self.elements, self.inferred, self.computed))

    def as_type(self) -> NeuralType:
        return NeuralType([AxisType(axis.kind) for axis in self.axes], self.elements)


@functools.lru_cache(maxsize=1024)
def _axes_by_role(names: tuple[tuple[str, AxisKindAbstract], ...]) -> dict[AxisKindAbstract, list[int]]:
    labels = sorted(label for label, _ in names)  # So that a transpose does not change their roles.
    usual = dict(zip(labels, roles_named(labels), strict=True))
    roles = [usual[label] if kind is AxisKind.Any else kind for label, kind in names]
    return {role: [at for at, each in enumerate(roles) if each is role] for role in roles}


class LogWeights(LogprobsType, LogitsType):
    """Log-probabilities that were scaled, shifted or computed with `log`. They also pass for logits."""

    def __repr__(self) -> str:
        return LogprobsType.__name__


def computed(axes: Sequence[Axis], elements: ElementType | None = None) -> Known:
    """Return what is known about the result of a computation."""
    return _make(Known, (tuple(axes), elements, True, True))


def unknown(rank: int, first: Origin = Origin.DATA) -> Known:
    """Return the type of a tensor about which only the rank is known. Each axis gets a new identity."""
    return Known(tuple([new_axis(Origin.DATA if at else first) for at in range(rank)]))


@functools.lru_cache(maxsize=1024)
def stated_by(declared: NeuralType, rank: int) -> Known:
    """Return what `declared` says about a tensor of this rank."""
    axes = [_axis(dim) for dim in dims_by_axis(declared.dims or (), rank)]
    elements = None if isinstance(declared.elements_type, VoidType) else declared.elements_type
    return Known(tuple(axes) if len(axes) == rank else (Axis(),) * rank, elements)


def _axis(dim: Dim) -> Axis:
    if dim.variadic or dim.kind is AxisKind.Singleton:  # A singleton may be expanded to any axis later.
        return Axis()
    return Axis(dim.name or ("" if dim.kind is AxisKind.Any else AxisType(dim.kind).label), dim.kind)


def renamed(stated: Known, found: Known) -> Known:
    """Return `stated`, with the origins of the axes of `found`."""
    axes = (
        Axis(ours.label, ours.kind, False, *theirs[3:])
        for ours, theirs in zip(stated.axes, found.axes, strict=True)
    )
    return stated.with_axes([*axes])


def refined(stated: Known, found: Known) -> Known:
    """Return `stated`, completed by `found` where that says more and does not contradict it."""
    axes, is_computed = [], False
    for ours, theirs in zip(stated.axes, found.axes, strict=True):
        if ours.label == theirs.label and ours.kind is theirs.kind:
            axes.append(theirs)
        elif ours.kind is AxisKind.Any and (theirs.kind is not AxisKind.Any or not ours.label):
            axes.append(theirs)
            is_computed = found.computed
        else:
            axes.append(Axis(ours.label, ours.kind, *theirs[2:]))
    keeps = stated.elements is None or (not found.inferred and covers(stated.elements, found.elements))
    meaning = found if keeps else stated
    return Known(tuple(axes), meaning.elements, meaning.inferred, is_computed)


def agreed(first: Known, second: Known) -> Known:
    """Return the part of two types on which they agree."""
    if first is second:
        return first
    axes = tuple(
        ours if ours.kind is theirs.kind else Axis("", AxisKind.Any, *ours[2:])
        for ours, theirs in zip(first.axes, second.axes, strict=True)
    )
    return first.with_axes(axes) if first.elements == second.elements else Known(axes)


def covers(wanted: ElementType, actual: ElementType | None) -> bool:
    """Tell whether a port for `wanted` takes elements that are known to be `actual`."""
    return actual is not None and (wanted is actual or wanted.compare(actual) in ACCEPTED)


def has_a_rate(elements: ElementType | None) -> bool:
    """Tell whether a meaning has a parameter, such as a sample rate, that subsampling would make wrong."""
    return elements is not None and any(elements.type_parameters.values())


def describe(known: Known, shape: Sequence[int | None]) -> str:
    """Return a text such as `(B=2, T=5, 64) LogitsType`."""
    parts = [
        f"{axis.label and axis.label + '='}{'?' if size is None else size}"
        for axis, size in zip(known.axes, shape, strict=True)
    ]
    return f"({', '.join(parts)})" + ("" if known.elements is None else f" {known.elements!r}")
