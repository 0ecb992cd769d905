"""What rewritten code calls. Cached bytecode depends on these signatures: see `rewriting._VERSION`."""

from collections.abc import Callable
from functools import partial
from typing import Any, no_type_check

from neuraltypes.checking.body.assertions import check_variable as variable
from neuraltypes.checking.decorating.callables import check_function
from neuraltypes.checking.decorating.classes import check_constructor
from neuraltypes.checking.decorator import Typecheck, decorate

__all__ = ["function", "record", "variable"]

_OWNERS = ("jaxtyping", "numba", "triton")
"""A function with a decorator from here is already checked, or is compiled from its own code."""


def function(plain: bool, *decorators: Any) -> Callable[[Any], Any]:
    """Return the decorator for a function that has these others."""
    if any(map(_takes_over, decorators)):
        return _as_it_is
    return partial(check_function, unasked=True, hooked=True, asks_instance=False, plain=plain)


def record(plain: bool, *decorators: Any) -> Callable[[Any], Any]:
    """Return the decorator for a class that has these others. Its methods have their own."""
    return (
        _as_it_is
        if any(map(_takes_over, decorators))
        else partial(check_constructor, plain=plain, hooked=True)
    )


def _as_it_is(target: Any) -> Any:
    return target


def _takes_over(decorator: Any) -> bool:
    if isinstance(decorator, partial):  # As from `checked = typecheck(plain=True)`.
        decorator = decorator.func
    if isinstance(decorator, Typecheck) or decorator is decorate or decorator is no_type_check:
        return True
    return str(getattr(decorator, "__module__", "")).partition(".")[0] in _OWNERS
