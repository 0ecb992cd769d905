"""One annotation and one decorator, as each annotation-based contender spells them."""

import importlib
from typing import Annotated, Any, Literal

import beartype
import dltype
import jaxtyping
from torch import Tensor

from benchmarks.contenders import DLTYPE, JAXTYPING, SPEC, Contender


def tensor(contender: Contender, dtype: Literal["float", "int", "bool"], shape: str) -> Any:
    """The annotation for a tensor of this dtype and shape."""
    if contender == SPEC:
        return Annotated[Tensor, _ours().spec(shape, dtype=dtype)]
    if contender == DLTYPE:
        return Annotated[Tensor, getattr(dltype, f"{dtype.title()}Tensor")[shape]]
    return getattr(jaxtyping, dtype.title())[Tensor, shape]


def decorator(contender: Contender) -> Any:
    """The decorator that enforces those annotations."""
    if contender == JAXTYPING:
        return jaxtyping.jaxtyped(typechecker=beartype.beartype)
    if contender == DLTYPE:
        return dltype.dltyped()
    return _ours().typecheck


def _ours() -> Any:
    # Late, because the peers' process must not import it.
    return importlib.import_module("neuraltypes")
