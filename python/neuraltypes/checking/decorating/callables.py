"""Wraps one function or other callable, unless it declares nothing."""

import functools
import inspect
import weakref
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any, Self

from torch.compiler import is_dynamo_compiling

from neuraltypes.checking import switches
from neuraltypes.checking.body.detection import Use, prepare_body
from neuraltypes.checking.declarations.functions import may_declare
from neuraltypes.checking.declarations.scopes import (
    annotations_so_far,
    defining_function,
    is_in_class,
    local_names,
)
from neuraltypes.checking.decorating.jaxtyping_checker import check_for_jaxtyping, is_made_by_jaxtyping
from neuraltypes.checking.decorating.under_dynamo import check_in_trace
from neuraltypes.checking.site import IDLE, UNSET, Site
from neuraltypes.checking.wrapper import make_wrapper
from neuraltypes.signatures import annotations_in
from neuraltypes.torch_internals.dynamo_frames import never_compiled, not_compiled_itself

CachedFunction = functools._lru_cache_wrapper
"""What `functools.cache` and `functools.lru_cache` return."""

_ARITHMETIC = "add sub mul matmul truediv floordiv mod divmod pow lshift rshift and xor or"
_OPERATORS = {
    *(f"__{name}__" for name in ("eq", "ne", "lt", "le", "gt", "ge")),
    *(f"__{side}{name}__" for name in _ARITHMETIC.split() for side in ("", "r", "i")),
}
"""Python calls these with any operand, whatever their annotations say, and they return `NotImplemented`."""


@never_compiled
def check_function(
    function: Any, *, implicit: bool = False, owner: type | None = None, **options: Any
) -> Any:
    """Return the checked function. `options` are fields of `Site`.

    The check is `implicit` if it comes from the import hook, or from the decorator of the class `owner`.
    """
    if is_dynamo_compiling():
        return check_in_trace(function, check_function, {"implicit": implicit, **options})
    if getattr(function, "__no_type_check__", False):
        return function
    if not callable(function):
        raise TypeError(
            f"@typecheck goes on a function, a method, a property or a class, not on {function!r}"
        )
    original, site = defining_function(function), Site(function, **options)
    wraps = switches.wrapping.on and not switches.DISABLED_FOR_GOOD
    if not (wraps or Use.SIZES in prepare_body(original, lambda: False)):
        return function
    has_inputs, has_outputs = site.input_types is not UNSET, site.output_types is not UNSET
    annotations = {} if has_inputs and has_outputs else annotations_so_far(original)
    if annotations:
        site.local_names = local_names(original, annotations, owner)
    if owner is not None:
        site.owner = weakref.ref(owner)
    declares_arrays = functools.partial(may_declare, original, annotations, site.local_names)
    if uses := prepare_body(original, declares_arrays):
        site.scoped, site.tells_sizes = True, Use.SIZES in uses
    if implicit and original.__name__ in _OPERATORS:
        site.plain = False

    by_jaxtyping = is_made_by_jaxtyping(function)
    nested = site.hooked and original.__qualname__.endswith(f"<locals>.{original.__name__}")
    # An inner function without types of its own uses the sizes of the call around it.
    needs_sizes = Use.VARIABLES in uses if nested else site.scoped
    if not (
        needs_sizes
        or has_inputs
        or has_outputs
        or (site.plain and annotations)
        or (site.asks_instance and not by_jaxtyping and _may_be_method(site, original))
        or declares_arrays()
        # Code that generates functions may have edited `__annotations__`, which `annotations` does not show.
        or (not implicit and may_declare(original, annotations_in(original), site.local_names))
    ):
        if not implicit and type(function) is FunctionType:
            setattr(function, IDLE, True)
        return function

    if by_jaxtyping:
        return check_for_jaxtyping(site)
    wrapper = make_wrapper(site)
    if nested:  # Each call of the outer function defines it anew, and Dynamo would compile each new wrapper.
        not_compiled_itself(wrapper)
    if type(function) is CachedFunction:
        vars(wrapper).update(cache_info=function.cache_info, cache_clear=function.cache_clear)
    if type(function) is FunctionType or (inspect.isroutine(function) and type(function) is not MethodType):
        return wrapper
    return _Copyable(wrapper, function, options)


def _may_be_method(site: Site, original: Any) -> bool:
    """Answer `site.is_method` without evaluating annotations. If in doubt, say yes."""
    if site.static or type(site.function) is MethodType:
        return False
    code = getattr(original, "__code__", None)
    return code is None or code.co_varnames[:1] in (("self",), ("cls",)) or is_in_class(site.function)


class _Copyable(functools.partial[Any]):
    """The wrapper of a callable that has state, as in `layer.forward = typecheck(...)(layer.forward)`.

    `deepcopy` and `pickle` do not copy a function, so with a plain wrapper a copy of the layer would run the
    original's weights. This object is copied by checking a copy of the callable again.
    """

    _recipe: tuple[Any, dict[str, Any]]

    def __new__(cls, wrapper: Callable[..., Any], target: Any, options: dict[str, Any]) -> Self:
        self = super().__new__(cls, wrapper)
        functools.update_wrapper(self, wrapper)
        vars(self).update(__wrapped__=target, __code__=wrapper.__code__, _recipe=(target, options))
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _check_again, self._recipe


def _check_again(target: Any, options: dict[str, Any]) -> Any:
    """Pickles name this function."""
    return check_function(target, **options)
