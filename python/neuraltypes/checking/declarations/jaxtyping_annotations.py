"""Reads annotations such as `Float[Tensor, "b t d"]` without importing jaxtyping."""

import functools
from typing import Any

from neuraltypes.checking.plan import Leaf, Unresolved
from neuraltypes.types.dtypes import DTypes, named
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.strict import StrictType


def is_from_jaxtyping(cls: Any) -> bool:
    return type(cls) is not type and type(cls).__module__.startswith("jaxtyping.")


def read_jaxtyping(cls: Any) -> Leaf | Unresolved:
    """Return the node for one of jaxtyping's annotations. What only jaxtyping can check is `Unresolved`."""
    if not hasattr(cls, "dim_str"):
        if "PyTree" in type(cls).__name__:
            reason = "PyTree is not supported: spell the structure out with list, tuple, dict or a record"
            return Unresolved(cls.__name__, reason)
        raise NeuralTypeError(f'{cls.__name__} needs an array class and a shape, as in Float[Tensor, "b d"]')
    # The name is the only place where jaxtyping 0.2 keeps the `Float`.
    dtypes = cls.dtypes if isinstance(cls.dtypes, tuple) else None
    try:
        declared = _type_of(cls.dim_str, cls.__name__.partition("[")[0], dtypes)
    except ValueError as error:
        return Unresolved(cls.__name__, str(error))
    return Leaf(declared, cls=None if cls.array_type is Any else cls.array_type, tags=False)


@functools.lru_cache(maxsize=4096)
def _type_of(shape: str, family: str, dtypes: tuple[Any, ...] | None) -> StrictType:
    return StrictType(shape, dtype=dtypes and _dtypes_of(family, dtypes), kinds=False)


@functools.lru_cache(maxsize=256)
def _dtypes_of(family: str, dtypes: tuple[Any, ...]) -> DTypes:
    return DTypes(family, tuple(named(name) if isinstance(name, str) else name for name in dtypes))
