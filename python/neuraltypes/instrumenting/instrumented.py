"""What rewritten code calls. Cached bytecode depends on these signatures: see `rewriting._VERSION`."""

from collections.abc import Callable
from functools import partial
from typing import Any, no_type_check

from neuraltypes.checking.body.assertions import check_variable as variable
from neuraltypes.checking.decorating.callables import check_function
from neuraltypes.checking.decorating.classes import check_constructor
from neuraltypes.checking.decorator import Typecheck, decorate

__all__ = ["function", "record", "variable"]

_PACKAGES = ("jaxtyping", "numba", "triton")
"""A function with a decorator from these packages is already checked, or is compiled from its own code."""


def function(plain: bool, *decorators: Any) -> Callable[[Any], Any]:
    """Return the checking decorator for a function whose own decorators are `decorators`."""
    if any(map(_rules_out_check, decorators)):
        return _unchanged
    return partial(check_function, implicit=True, hooked=True, asks_instance=False, plain=plain)


def record(plain: bool, *decorators: Any) -> Callable[[Any], Any]:
    """Return the decorator that checks the constructor of a class. Each method has a decorator of its own."""
    return (
        _unchanged
        if any(map(_rules_out_check, decorators))
        else partial(check_constructor, plain=plain, hooked=True)
    )


def _unchanged(target: Any) -> Any:
    return target


def _rules_out_check(decorator: Any) -> bool:
    if isinstance(decorator, partial):  # As from `checked = typecheck(plain=True)`.
        decorator = decorator.func
    if isinstance(decorator, Typecheck) or decorator is decorate or decorator is no_type_check:
        return True
    return str(getattr(decorator, "__module__", "")).partition(".")[0] in _PACKAGES
