"""Reads annotations such as `Float[Tensor, "b t d"]` without importing jaxtyping."""

import functools
from typing import Any

from neuraltypes.checking.plan import Leaf, Unresolved
from neuraltypes.types.dtypes import DTypes, named
from neuraltypes.types.elements import ElementType
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.strict import StrictType


def is_from_jaxtyping(cls: Any) -> bool:
    return type(cls) is not type and type(cls).__module__.startswith("jaxtyping.")


def read_jaxtyping(cls: Any, elements: ElementType | None = None) -> Leaf | Unresolved:
    """Return the node for one of jaxtyping's annotations. What only jaxtyping can check is `Unresolved`.

    It reads and sets tags only if it is given `elements`.
    """
    if not hasattr(cls, "dim_str"):
        if "PyTree" in type(cls).__name__:
            reason = "PyTree is not supported: spell the structure out with list, tuple, dict or a record"
            return Unresolved(cls.__name__, reason)
        raise NeuralTypeError(f'{cls.__name__} needs an array class and a shape, as in Float[Tensor, "b d"]')
    return _leaf_of(cls.__name__, cls.dim_str, cls.dtypes, cls.array_type, elements)


@functools.lru_cache(maxsize=4096)  # jaxtyping makes a new class each time that an annotation is evaluated.
def _leaf_of(
    name: str, shape: str, dtypes: Any, array: Any, elements: ElementType | None
) -> Leaf | Unresolved:
    family = name.partition("[")[0]  # jaxtyping 0.2 keeps the `Float` only in the name.
    try:
        allowed = _dtypes_of(family, dtypes) if isinstance(dtypes, tuple) else None
        declared = StrictType(shape, elements, allowed, kinds=False)
    except ValueError as error:
        return Unresolved(name, str(error))
    return Leaf(declared, cls=None if array is Any else array, tags=elements is not None)


@functools.lru_cache(maxsize=256)
def _dtypes_of(family: str, dtypes: tuple[Any, ...]) -> DTypes:
    return DTypes(family, tuple(named(name) if isinstance(name, str) else name for name in dtypes))
