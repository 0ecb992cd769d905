"""`spec`: a `NeuralType` with named sizes and dtypes."""

from dataclasses import dataclass
from functools import cached_property

import torch

from neuraltypes.types.axes import AxisType
from neuraltypes.types.dtypes import FAMILIES, DTypeLike, DTypes, parse_dtypes
from neuraltypes.types.elements import ElementType, VoidType
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.shapes import Dim, parse_shape


class StrictType(NeuralType):
    """What `spec` returns. Without `kinds` every name binds a size and nothing more, as in jaxtyping."""

    strict = True

    def __init__(
        self,
        shape: str,
        elements: ElementType | type[ElementType] | None = None,
        dtype: DTypeLike | tuple[DTypeLike, ...] | DTypes | None = None,
        optional: bool = False,
        kinds: bool = True,
    ) -> None:
        if not isinstance(shape, str):
            raise TypeError(f"a shape is a string such as 'B T D', not {shape!r}")
        if isinstance(elements, torch.dtype) or (isinstance(elements, str) and elements in FAMILIES):
            raise ValueError(f"the second argument is the element type: write dtype={elements!r}")
        if isinstance(elements, type) and issubclass(elements, ElementType):
            elements = elements()
        dims = parse_shape(shape, kinds=kinds)
        axes = [AxisType(dim.kind, dim.formula if isinstance(dim.formula, int) else None) for dim in dims]
        super().__init__(None if any(dim.variadic for dim in dims) else axes, elements, optional)
        self.shape_text = " ".join(dim.text for dim in dims)
        self.dtypes = None if dtype is None else parse_dtypes(dtype)
        self.kinds = kinds

    @cached_property
    def dims(self) -> tuple[Dim, ...]:
        return parse_shape(self.shape_text, kinds=self.kinds)

    def __repr__(self) -> str:
        parts = [repr(self.shape_text)]
        if not isinstance(self.elements_type, VoidType):
            parts.append(repr(self.elements_type))
        if self.dtypes is not None:
            parts.append(f"dtype={self.dtypes.text}")
        if self.optional:
            parts.append("optional=True")
        return f"spec({', '.join(parts)})"


def spec(
    shape: str,
    elements: ElementType | type[ElementType] | None = None,
    *,
    dtype: DTypeLike | tuple[DTypeLike, ...] | None = None,
    optional: bool = False,
) -> NeuralType:
    """Return the type of an array with this shape, meaning and dtype.

    Use it in `Annotated[Tensor, spec("B T D")]`, or in `input_types` and `output_types`.

    Args:
        shape: One word for each axis. A name has one size throughout a call.
        elements: What the values mean, such as `LogitsType`.
        dtype: A `torch.dtype`, one of `"float"`, `"int"`, `"bool"` and `"complex"`, or a tuple of those.
        optional: Whether `None` passes too.

    Returns:
        The type. Equal arguments give the same object.

    Raises:
        ValueError: If the shape or the dtype makes no sense.

    Examples:
        >>> from neuraltypes import LogitsType, spec
        >>> print(spec("B T V", LogitsType, dtype="float"))
        (B, T, V) LogitsType, float
    """
    return StrictType(shape, elements, dtype, optional)


@dataclass(frozen=True)
class Shares:
    """What `shares` returns."""

    names: tuple[str, ...]

    def __repr__(self) -> str:
        return f"shares({', '.join(map(repr, self.names))})"


def shares(*names: str) -> Shares:
    """Tie sizes inside a record to the sizes of the same names around it.

    Each value of a record has names of its own. Write `Annotated[Batch, shares("B")]` where the `B` of a
    `Batch` must be the `B` of the whole call, or of the record that holds it.

    Args:
        *names: The names of the sizes. One string may hold several, with spaces between them.

    Returns:
        An item for `Annotated`. It applies to every record inside the annotated type.

    Examples:
        >>> from dataclasses import dataclass
        >>> from typing import Annotated
        >>> import torch
        >>> from neuraltypes import shares, spec, typecheck
        >>> @dataclass
        ... class Text:
        ...     tokens: Annotated[torch.Tensor, spec("B T")]
        >>> @typecheck
        ... def align(texts: list[Annotated[Text, shares("B")]]) -> int:
        ...     return len(texts)
        >>> align([Text(torch.zeros(8, 20)), Text(torch.zeros(8, 31))])
        2
    """
    if not all(isinstance(text, str) for text in names):
        raise TypeError('shares takes the names of sizes, as in shares("B")')
    words = tuple(word.removeprefix("*") for text in names for word in text.split())
    if not words or not all(word.isidentifier() for word in words):
        raise ValueError(f'shares takes the names of sizes, as in shares("B"), not {names!r}')
    return Shares(words)
