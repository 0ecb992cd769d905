"""What a class's constructor takes."""

import inspect
from collections.abc import Iterator
from types import FunctionType
from typing import Any, ClassVar

from neuraltypes.configs.values import Config
from neuraltypes.signatures import signature_of

_KIND = inspect.Parameter
_TORCH_PREFIXES = "Parametrized", "FSDP", "Replicate", "DDP"


class Configurable:
    """The base of `Serialization`, by which this folder knows one without importing `models/`."""

    unsaved_arguments: ClassVar[tuple[str, ...]] = ()
    """The names of the constructor's arguments, such as a token, that no archive or pickle may hold."""

    _origin: Any = None

    def _flat_config(self) -> tuple[Config, dict[str, Any]]:
        """The plain values that build this object again, and the note on their types."""
        raise NotImplementedError


def unsaved_names(cls: type) -> set[str]:
    """The `unsaved_arguments` of a class and of all its bases."""
    lists = [vars(base).get("unsaved_arguments", ()) for base in cls.__mro__]
    return {name for names in lists for name in ([names] if isinstance(names, str) else names)}


def initializers(cls: type) -> Iterator[FunctionType]:
    """Each `__init__` of the class and its bases that is written in Python, outermost first."""
    return filter(inspect.isfunction, (vars(base).get("__init__") for base in cls.__mro__))


def own_signature(target: Any) -> inspect.Signature | None:
    """The first signature in the MRO that does more than pass on `*args` and `**kwargs`, or None."""
    is_class = isinstance(target, type)
    added: dict[str, inspect.Parameter] = {}
    for function in initializers(target) if is_class else filter(inspect.isfunction, [target]):
        parameters = list(signature_of(function).parameters.values())[is_class:]
        kinds = {parameter.kind for parameter in parameters}
        if kinds - {_KIND.KEYWORD_ONLY} == {_KIND.VAR_POSITIONAL, _KIND.VAR_KEYWORD}:
            added |= {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
        elif kinds not in ({_KIND.VAR_POSITIONAL}, {_KIND.VAR_KEYWORD}):
            names = {parameter.name for parameter in parameters}
            parameters += [added[name] for name in added if name not in names]
            return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
    variadic = [_KIND("args", _KIND.VAR_POSITIONAL), _KIND("kwargs", _KIND.VAR_KEYWORD)]
    return inspect.Signature([variadic[0], *added.values(), variadic[1]]) if added else None


def positional_parameters(target: Any) -> list[inspect.Parameter]:
    parameters = (own_signature(target) or inspect.Signature()).parameters.values()
    return [parameter for parameter in parameters if parameter.kind < _KIND.VAR_POSITIONAL]


def keyword_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """What a caller can set by keyword, with the parameters of the bases that `**kwargs` reaches."""
    found: dict[str, inspect.Parameter] = {}
    taken: set[object] = set()
    for function in initializers(cls):
        parameters = list(signature_of(function).parameters.values())[1:]
        named = [p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
        found |= {parameter.name: parameter for parameter in named if parameter.name not in taken}
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters):
            break
        # A constructor that spells out a name, as in `kwargs.setdefault("rate", 0.5)`, sets that one itself.
        constants = getattr(inspect.unwrap(function), "__code__", function.__code__).co_consts
        taken.update(p.name for p in parameters)
        taken.update(name for each in constants for name in (each if type(each) is tuple else [each]))
    return found


def settable_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The `keyword_parameters`, and those that can only be passed by position."""
    return {
        p.name: p for p in positional_parameters(cls) if p.kind is p.POSITIONAL_ONLY
    } | keyword_parameters(cls)


def takes(target: Any, parameter: str) -> bool:
    signature = own_signature(target)
    return signature is not None and parameter in signature.parameters


def accepts(target: Any, args: list[Any], keywords: Config) -> bool:
    try:
        if signature := own_signature(target):
            signature.bind(*args, **keywords)
    except TypeError:
        return False
    return True


def has_own(target: Any, method: str) -> bool:
    """Whether a class overrides this method of ours."""
    owners = [base for base in getattr(target, "__mro__", ()) if method in vars(base)]
    return bool(owners) and not owners[0].__module__.startswith("neuraltypes.")


def require_config(cls: type) -> None:
    if not issubclass(cls, Configurable):
        raise TypeError(f"{cls.__name__} has no config, since it does not inherit from Serialization")


def class_of(model: object) -> type:
    return users_class(type(model))


def users_class(cls: type) -> type:
    """The user's class, and not the subclass that FSDP or a parametrization has put in its place."""

    def is_torchs(base: type) -> bool:
        # A class that `type()` derives from an abstract base class says that it is from `abc`.
        is_generated = base.__module__ == "abc" and base.__name__.startswith(_TORCH_PREFIXES)
        return is_generated or base.__module__.startswith("torch.")

    return next(base for base in cls.__mro__ if not is_torchs(base))
