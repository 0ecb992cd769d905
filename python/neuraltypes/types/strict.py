"""`spec`: a `NeuralType` with named sizes and dtypes."""

from functools import cached_property

import torch

from neuraltypes.types.axes import AxisType
from neuraltypes.types.dtypes import DTypeLike, DTypes, parse_dtypes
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
        if isinstance(elements, torch.dtype):
            raise ValueError(f"the second argument is the element type: write dtype={elements}")  # noqa: TRY004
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

    Use it in `Annotated[Tensor, spec("B T D")]`, or in `input_types` and `output_types`. A name in `shape`
    has one size throughout a call. An `optional` port also takes `None`. A bad shape or dtype raises
    `ValueError`.
    """
    return StrictType(shape, elements, dtype, optional)
