"""The one way in which the package reads a signature."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from inspect import CO_VARARGS, CO_VARKEYWORDS, Parameter
from types import FunctionType
from typing import Any

type Parameters = dict[str, tuple[int, Any]]
"""The kind and the default of each parameter, by name and in order, as `inspect.Parameter` has them."""


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, but a name that is not defined yet becomes a `ForwardRef`, not an error."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


# Each checked function needs these two on its first call, where a whole signature is the dearest step.


def parameters_of(function: Callable[..., Any]) -> Parameters:
    """Return the parameters of `signature_of(function)`."""
    if type(function) is not FunctionType or vars(function):  # An attribute may name another signature.
        return {name: (each.kind, each.default) for name, each in signature_of(function).parameters.items()}
    code, defaults, empty = function.__code__, function.__defaults__ or (), Parameter.empty
    count, named = code.co_argcount, code.co_argcount + code.co_kwonlyargcount
    names = code.co_varnames
    found: Parameters = {}
    for at, name in enumerate(names[:count]):
        kind = Parameter.POSITIONAL_ONLY if at < code.co_posonlyargcount else Parameter.POSITIONAL_OR_KEYWORD
        found[name] = kind, defaults[at - count] if count - at <= len(defaults) else empty
    more = iter(names[named:])
    if code.co_flags & CO_VARARGS:
        found[next(more)] = Parameter.VAR_POSITIONAL, empty
    for name in names[count:named]:
        found[name] = Parameter.KEYWORD_ONLY, (function.__kwdefaults__ or {}).get(name, empty)
    if code.co_flags & CO_VARKEYWORDS:
        found[next(more)] = Parameter.VAR_KEYWORD, empty
    return found


def annotations_in(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotations of `signature_of(function)`, by the name of the parameter or as `return`."""
    if type(function) is FunctionType and not vars(function):
        return get_annotations(function, format=Format.FORWARDREF)
    signature = signature_of(function)
    written = {name: each.annotation for name, each in signature.parameters.items()}
    written["return"] = signature.return_annotation
    return {name: each for name, each in written.items() if each is not signature.empty}
