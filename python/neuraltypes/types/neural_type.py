"""`NeuralType`, and how two of them compare."""

from collections import Counter
from collections.abc import Iterable
from functools import cached_property, lru_cache
from typing import Any, ClassVar

from neuraltypes.types.axes import AxisKind, AxisType
from neuraltypes.types.comparison import ACCEPTED, same_value
from neuraltypes.types.comparison import NeuralTypeComparisonResult as Result
from neuraltypes.types.dtypes import DTypes
from neuraltypes.types.elements import ElementType, VoidType
from neuraltypes.types.exceptions import NeuralPortNmTensorMismatchError
from neuraltypes.types.interning import Interned, restore
from neuraltypes.types.shapes import Dim, Layout, layout_of


class NeuralType(Interned):
    """The type of a tensor: the kinds of its axes and the meaning of its elements.

    This is NeMo's spelling, which checks no sizes and no dtype; `spec` checks those too. Types are immutable,
    and equal ones are the same object.

    Args:
        axes: Labels such as `"B"`, or `AxisType` objects. `None` allows any rank.
        elements_type: What the values mean, such as `LogitsType()`.
        optional: Whether the argument or output may be left out.

    Examples:
        >>> from neuraltypes import LogitsType, NeuralType
        >>> print(NeuralType(("B", "T", "D"), LogitsType()))
        (B, T, D) LogitsType
    """

    strict: ClassVar[bool] = False
    """Whether the type comes from `spec`, so that a value must be an array at the declared depth."""
    dtypes: DTypes | None = None

    def __init__(
        self,
        axes: Iterable[str | AxisType] | None = None,
        elements_type: ElementType | None = None,
        optional: bool = False,
    ) -> None:
        if elements_type is not None and not isinstance(elements_type, ElementType):
            raise ValueError(
                f"elements_type must be an ElementType instance, such as LogitsType(), not {elements_type!r}"
            )
        self.axes = None if axes is None else _parse_axes(axes)
        self.elements_type = VoidType() if elements_type is None else elements_type
        self.optional = bool(optional)

    @cached_property
    def dims(self) -> tuple[Dim, ...] | None:
        """The declared shape, in the form that both spellings share. `None` allows any."""
        if self.axes is None:
            return None
        return tuple(
            Dim(axis.label, axis.kind, formula=1 if axis.kind is AxisKind.Singleton else axis.size)
            for axis in self.axes
        )

    @cached_property
    def layout(self) -> Layout:
        """The shape in the form that the checker reads."""
        return Layout() if self.dims is None else layout_of(self.dims)

    @property
    def is_void(self) -> bool:
        """Whether the type has neither axes nor a meaning, like `NeuralType()`."""
        return self.dims is None and isinstance(self.elements_type, VoidType)

    def compare(self, second: NeuralType) -> Result:
        """Return how this type relates to `second`."""
        if self.is_void:
            return Result.SAME
        if self.strict or second.strict:
            axes = compare_kinds(self.dims, second.dims)
        else:
            axes = _compare_axes(self.axes, second.axes)
        elements = self.elements_type.compare(second.elements_type)
        if axes is Result.SAME:
            return elements
        return axes if elements is Result.SAME else Result.INCOMPATIBLE

    def accepts(self, tag: NeuralType) -> bool:
        """Tell whether a tensor tagged `tag` may enter a port of this type.

        It may if `compare` gives `SAME` or `GREATER`. A tag with no axes, or with `VoidType`, passes on that
        part.
        """
        changes: dict[str, Any] = {}
        if isinstance(tag.elements_type, VoidType):
            changes["elements_type"] = self.elements_type
        if tag.dims is None and not self.strict:
            changes["axes"] = self.axes
        return self.compare(restore(type(tag), tag._state | changes)) in ACCEPTED

    def compare_and_raise_error(self, parent_type_name: str, port_name: str, second_object: Any) -> None:
        """Raise `NeuralPortNmTensorMismatchError` unless `compare` gives `SAME` or `GREATER`."""
        result = self.compare(second_object)
        if result not in ACCEPTED:
            raise NeuralPortNmTensorMismatchError(
                parent_type_name, port_name, str(self), str(second_object), result
            )

    @cached_property
    def meaning(self) -> str:
        """The axes and elements as messages show them, such as `(B, T, D) LogitsType`."""
        parts = [] if self.dims is None else [f"({', '.join(dim.text for dim in self.dims)})"]
        if not isinstance(self.elements_type, VoidType):
            parts.append(repr(self.elements_type))
        return " ".join(parts) or "anything"

    def __str__(self) -> str:
        return self.meaning if self.dtypes is None else f"{self.meaning}, {self.dtypes.text}"

    def __repr__(self) -> str:
        optional = ", optional=True" if self.optional else ""
        return f"{type(self).__name__}(axis={self.axes}, element_type={self.elements_type!r}{optional})"


@lru_cache(maxsize=256)
def _labelled(label: str) -> AxisType:
    return AxisType(AxisKind.from_str(label))


def _parse_axes(axes: Iterable[str | AxisType]) -> tuple[AxisType, ...]:
    parsed = tuple(_labelled(axis) if isinstance(axis, str) else axis for axis in axes)
    for axis in parsed:
        if not isinstance(axis, AxisType):
            raise ValueError(f"an axis must be a label such as 'B' or an AxisType, not {axis!r}")  # noqa: TRY004 - as NeMo does.
    lists = [axis.is_list for axis in parsed]
    if lists != sorted(lists, reverse=True):
        raise ValueError("list axes must come before tensor axes")
    return parsed


def _compare_axes(ours: tuple[AxisType, ...] | None, theirs: tuple[AxisType, ...] | None) -> Result:
    if ours is None or theirs is None or len(ours) != len(theirs):
        return Result.SAME if ours == theirs else Result.INCOMPATIBLE
    if all(map(_covers, ours, theirs)):
        return Result.SAME
    our_sizes, their_sizes = ({axis.kind: axis.size for axis in axes} for axes in (ours, theirs))
    if our_sizes.keys() != their_sizes.keys():
        return Result.INCOMPATIBLE
    return Result.TRANSPOSE_SAME if our_sizes == their_sizes else Result.DIM_INCOMPATIBLE


def _covers(ours: AxisType, theirs: AxisType) -> bool:
    return ours.kind is AxisKind.Any or (
        same_value(ours.kind, theirs.kind)
        and ours.is_list == theirs.is_list
        and ours.size in (None, theirs.size)
    )


def compare_kinds(ours: tuple[Dim, ...] | None, theirs: tuple[Dim, ...] | None) -> Result:
    """Compare two shapes by the kinds of their axes alone. An axis with no kind matches any other."""
    if ours is None or theirs is None:
        return Result.SAME
    if len(ours) != len(theirs) and not any(dim.variadic for dim in ours + theirs):
        return Result.INCOMPATIBLE
    if _kinds_agree(ours, theirs) and _kinds_agree(ours[::-1], theirs[::-1]):
        return Result.SAME
    our_kinds, their_kinds = (
        Counter(dim.kind for dim in dims if dim.kind is not AxisKind.Any) for dims in (ours, theirs)
    )
    reordered = len(ours) == len(theirs) and (our_kinds <= their_kinds or their_kinds <= our_kinds)
    return Result.TRANSPOSE_SAME if reordered else Result.INCOMPATIBLE


def _kinds_agree(ours: tuple[Dim, ...], theirs: tuple[Dim, ...]) -> bool:
    """Compare from the left, up to the first run of axes, after which the positions are unknown."""
    for our, their in zip(ours, theirs, strict=False):
        if our.variadic or their.variadic:
            break
        if not same_value(our.kind, their.kind) and AxisKind.Any not in (our.kind, their.kind):
            return False
    return True
