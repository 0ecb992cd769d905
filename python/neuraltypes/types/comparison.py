"""The outcomes of comparing two types, and when their parts count as the same."""

from enum import Enum
from typing import Any


class NeuralTypeComparisonResult(Enum):
    """How the type on the left of `compare` relates to the one on the right.

    Examples:
        >>> from neuraltypes import NeuralType
        >>> NeuralType(("B", "T")).compare(NeuralType(("T", "B")))
        <NeuralTypeComparisonResult.TRANSPOSE_SAME: 4>
    """

    SAME = 0
    LESS = 1  # The left one is the more specific.
    GREATER = 2  # The left one is the more general.
    DIM_INCOMPATIBLE = 3  # The same kinds of axes, with other sizes.
    TRANSPOSE_SAME = 4  # The same axes in another order.
    CONTAINER_SIZE_MISMATCH = 5
    INCOMPATIBLE = 6
    SAME_TYPE_INCOMPATIBLE_PARAMS = 7  # Related elements whose parameters differ.
    UNCHECKED = 8


ACCEPTED = (NeuralTypeComparisonResult.SAME, NeuralTypeComparisonResult.GREATER)


def same_class(first: type, second: type) -> bool:
    """Compare classes by name too, since rerunning a notebook's cell or reloading a module makes new ones."""
    return first is second or all(
        getattr(first, name) == getattr(second, name) for name in ("__name__", "__qualname__", "__module__")
    )


def same_value(first: Any, second: Any) -> bool:
    """Tell whether two values are equal, or are the same member of an enum that was defined again."""
    if isinstance(first, Enum) and isinstance(second, Enum) and same_class(type(first), type(second)):
        return first.name == second.name
    return bool(first == second)
