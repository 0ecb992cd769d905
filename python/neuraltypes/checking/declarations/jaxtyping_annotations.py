"""Reads annotations such as `Float[Tensor, "b t d"]` without importing jaxtyping."""

from typing import Any

from neuraltypes.checking.plan import Leaf
from neuraltypes.types.dtypes import DTypes, named
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.strict import StrictType


def jaxtyping_leaf(cls: Any) -> Leaf | None:
    """Return the leaf for a jaxtyping array annotation, or `None` for any other class."""
    if not type(cls).__module__.startswith("jaxtyping."):
        return None
    if "PyTree" in type(cls).__name__:
        raise NeuralTypeError(
            "jaxtyping's PyTree is not supported: spell the structure out with list, tuple, dict or a record"
        )
    if not hasattr(cls, "dim_str"):
        raise NeuralTypeError(f'{cls.__name__} needs an array class and a shape, as in Float[Tensor, "b d"]')
    dtypes = None
    if isinstance(cls.dtypes, tuple):
        patterns = tuple(named(name) if isinstance(name, str) else name for name in cls.dtypes)
        dtypes = DTypes(cls.dtype.__name__, patterns)
    try:
        declared = StrictType(cls.dim_str, dtype=dtypes, kinds=False)
    except ValueError as error:
        raise NeuralTypeError(str(error)) from None
    return Leaf(declared, cls=None if cls.array_type is Any else cls.array_type, tags=False)
