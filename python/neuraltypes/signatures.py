"""Reads the signature of a callable, also when its annotations use names that are not defined yet."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable
from dataclasses import dataclass
from inspect import CO_VARARGS, CO_VARKEYWORDS, Parameter
from types import FunctionType
from typing import Any


def signature_of(function: Callable[..., Any]) -> inspect.Signature:
    """Like `inspect.signature`, but a name that is not defined yet becomes a `ForwardRef`, not an error."""
    return inspect.signature(function, annotation_format=Format.FORWARDREF)


# Every checked function needs what follows on its first call. It agrees with `signature_of`, and for an
# ordinary function it takes a tenth of the time.


@dataclass(repr=False, eq=False)
class Parameters:
    """The parameters of a callable."""

    names: tuple[str, ...]
    """All but `*args` and `**kwargs`, in order."""
    positional: int
    """How many of `names` can be passed by position."""
    defaults: dict[str, Any]
    var_positional: str | None
    var_keyword: str | None

    def __contains__(self, name: str) -> bool:
        return name in (*self.names, self.var_positional, self.var_keyword)


def parameters_of(function: Callable[..., Any]) -> Parameters:
    """Return the parameters of `signature_of(function)`."""
    ordinary = _ordinary(function)
    if ordinary is None:
        return _parameters_in(_signature_or_any(function))
    code = ordinary.__code__
    names, flags, positional = code.co_varnames, code.co_flags, code.co_argcount
    named = positional + code.co_kwonlyargcount
    defaults = {**(ordinary.__kwdefaults__ or {})}
    if ordinary.__defaults__:
        defaults.update(zip(reversed(names[:positional]), reversed(ordinary.__defaults__), strict=False))
    var_positional = names[named] if flags & CO_VARARGS else None
    var_keyword = names[named + bool(var_positional)] if flags & CO_VARKEYWORDS else None
    return Parameters(names[:named], positional, defaults, var_positional, var_keyword)


def annotations_in(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the annotations of `signature_of(function)`, by the name of the parameter or as `return`."""
    if ordinary := _ordinary(function):
        return get_annotations(ordinary, format=Format.FORWARDREF)
    signature = _signature_or_any(function)
    written = {name: each.annotation for name, each in signature.parameters.items()}
    written["return"] = signature.return_annotation
    return {name: each for name, each in written.items() if each is not signature.empty}


def _ordinary(function: Any) -> FunctionType | None:
    """Return the function whose code has the signature, or `None` if only `inspect` can tell."""
    if type(function) is FunctionType and function.__dict__:  # An attribute may name another signature.
        function = inspect.unwrap(function, stop=_has_own_signature)
    return function if type(function) is FunctionType and not function.__dict__ else None


def _signature_or_any(function: Callable[..., Any]) -> inspect.Signature:
    try:
        return signature_of(function)
    except ValueError:  # Most of torch's builtins have no signature.
        return signature_of(lambda *args, **kwargs: None)


def _has_own_signature(function: Any) -> bool:
    return type(function) is not FunctionType or hasattr(function, "__signature__")


def _parameters_in(signature: inspect.Signature) -> Parameters:
    def names(*kinds: int) -> list[str]:
        return [name for name, each in signature.parameters.items() if each.kind in kinds]

    positional = names(Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
    return Parameters(
        (*positional, *names(Parameter.KEYWORD_ONLY)),
        len(positional),
        {name: each.default for name, each in signature.parameters.items() if each.default is not each.empty},
        next(iter(names(Parameter.VAR_POSITIONAL)), None),
        next(iter(names(Parameter.VAR_KEYWORD)), None),
    )
