"""`InputDesc`: one named input of a model."""

import itertools
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import torch
from torch import Tensor

from neuraltypes.checking.tags import live_type, set_tag
from neuraltypes.inputs.filling import dtype_for
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.strict import spec


@dataclass(frozen=True, init=False)
class InputDesc:
    """Describes one input of a `ModelDesc`.

    Args:
        type: The dtype.
        shape: The sizes, with `None` for a free one. `None` in the place of the shape allows any.
        name: The input's name, without `:`, `/` or spaces.

    Examples:
        >>> import torch
        >>> from neuraltypes import InputDesc
        >>> InputDesc(torch.float32, (None, 64), "image").build_placeholder().shape
        torch.Size([2, 64])
    """

    type: torch.dtype
    shape: tuple[int | None, ...] | None
    name: str

    def __init__(self, type: torch.dtype, shape: Sequence[int | None] | None, name: str) -> None:
        if not isinstance(type, torch.dtype):
            raise TypeError(f"the type of an input is a torch.dtype, such as torch.float32, not {type!r}")
        if not isinstance(name, str):
            raise TypeError(f"the name of an input is a string, not {name!r}")
        if not name or any(letter in ":/" or letter.isspace() for letter in name):
            raise ValueError(f"the name of an input cannot be empty or hold ':', '/' or a space: {name!r}")
        vars(self).update(type=type, shape=None if shape is None else _read_shape(shape), name=name)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.__class__, (self.type, self.shape, self.name)

    @classmethod
    def from_tensor(cls, tensor: Tensor, name: str, free: Iterable[int] = ()) -> Self:
        """Describe `tensor`. The axes in `free` become `None`, as do those that are free in a placeholder."""
        tag = live_type(tensor) if tensor.is_meta else None
        shape = tuple(tensor.shape) if tag is None else _shape_of(tag)
        freed = {range(tensor.ndim)[axis] for axis in free}
        return cls(tensor.dtype, shape and [None if at in freed else n for at, n in enumerate(shape)], name)

    @classmethod
    def from_neural_type(cls, neural_type: NeuralType, name: str) -> Self:
        """Describe a port of this type. Without a dtype of its own, it gets the one its meaning suggests."""
        return cls(dtype_for(neural_type, name), _shape_of(neural_type), name)

    def to_neural_type(self) -> NeuralType:
        """Return the type that checks this dtype and shape. Each free size is independent of the others."""
        sizes = ["..."] if self.shape is None else ["_" if size is None else str(size) for size in self.shape]
        return spec(" ".join(sizes), dtype=self.type)

    def build_placeholder(self) -> Tensor:
        """Return a new meta tensor that fits. Its free sizes are 2 or more, and unlike its others."""
        shape = (None,) if self.shape is None else self.shape
        unused = (size for size in itertools.count(2) if size not in shape)
        sizes = [next(unused) if size is None else size for size in shape]
        placeholder = torch.empty(sizes, dtype=self.type, device="meta")
        set_tag(placeholder, self.to_neural_type())
        return placeholder

    def build_placeholder_reuse(self) -> Tensor:
        """Return the same placeholder at every call."""
        return self._placeholder

    @cached_property
    def _placeholder(self) -> Tensor:
        return self.build_placeholder()


def _read_shape(shape: Sequence[int | None]) -> tuple[int | None, ...]:
    if isinstance(shape, Sequence) and all(
        size is None or (hasattr(size, "__index__") and not isinstance(size, bool) and size >= 0)
        for size in shape
    ):
        return tuple(None if size is None else operator.index(size) for size in shape)
    raise ValueError(f"a shape is a sequence of sizes, with None for a free one, not {shape!r}")


def _shape_of(neural_type: NeuralType) -> tuple[int | None, ...] | None:
    dims = neural_type.dims
    if dims is None or any(dim.variadic for dim in dims):
        return None
    return tuple(dim.formula if isinstance(dim.formula, int) and not dim.broadcast else None for dim in dims)
