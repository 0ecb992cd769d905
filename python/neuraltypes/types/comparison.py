"""The outcomes of comparing two types."""

from enum import Enum


class NeuralTypeComparisonResult(Enum):
    """How the type on the left of `compare` relates to the one on the right."""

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
