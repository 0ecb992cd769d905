"""Finds the globals and class attributes that a model's code can reach, by reading its bytecode."""

import dis
import functools
import inspect
import site
import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import nn

_LIBRARIES = sys.stdlib_module_names | {
    *("lightning", "neuraltypes", "numpy", "pytorch_lightning", "torch", "transformers")
}
"""Their globals are settings and registries, and hold no state of a model."""
_SITE_PACKAGES = (*site.getsitepackages(), site.getusersitepackages())
_IMPLICIT = ("forward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__iter__", "__next__")
"""The methods that can run although no code mentions them."""


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    assigned: frozenset[str]
    """The attributes that it assigns, and so may create."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Return the globals and the attributes that some code mentions, nested functions included."""
    inner = [names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    steps = list(dis.get_instructions(code))
    own = (
        frozenset(step.argval for step in steps if step.opname.endswith(kind))
        for kind in ("_GLOBAL", "_ATTR", "STORE_ATTR")
    )
    return Names(*(frozenset[str]().union(*parts) for parts in zip(own, *inner, strict=True)))


class Variable(NamedTuple):
    """A name in a namespace. It may have no value yet."""

    owner: Any
    """A class, or the dict of a Python module's globals or of a function's attributes."""
    name: str

    def get(self, default: Any = None) -> Any:
        return _table(self.owner).get(self.name, default)

    def set(self, value: Any) -> None:
        if isinstance(self.owner, type):
            type.__setattr__(self.owner, self.name, value)
        else:
            self.owner[self.name] = value

    def delete(self) -> None:
        if isinstance(self.owner, type):
            type.__delattr__(self.owner, self.name)
        else:
            del self.owner[self.name]


def _table(owner: Any) -> Mapping[str, Any]:
    return vars(owner) if isinstance(owner, type) else owner


class GlobalState:
    """Follows code from the classes and functions that it is given, to the variables that the code mentions.

    It stays within the model's own code: the packages that define its modules, and whatever is not installed.
    So it leaves alone the caches and registries of a library that the model only uses, such as OmegaConf.

    Bytecode does not say whose attribute is read, so each attribute name is looked up in every namespace.
    """

    def __init__(self) -> None:
        self._packages: set[str] = set()
        self._classes: set[type] = set()
        self._functions: set[FunctionType] = set()
        self._namespaces: dict[int, Any] = {}
        self._attributes: set[str] = set(_IMPLICIT)
        self._assigned: set[str] = set()
        self._globals: list[Variable] = []
        self._seen: set[tuple[int, str]] = set()

    def add_class(self, cls: type) -> None:
        if cls in self._classes:
            return
        self._classes.add(cls)
        if issubclass(cls, nn.Module):
            self._packages |= {_package(base.__module__) for base in cls.__mro__}
        self._namespaces |= {id(base): base for base in cls.__mro__ if self._is_own(base.__module__)}

    def add_function(self, function: FunctionType) -> None:
        if function in self._functions or not self._is_own(function.__globals__.get("__name__")):
            return
        self._functions.add(function)
        names = names_in(function.__code__)
        self._attributes |= names.attributes
        self._assigned |= names.assigned
        self._globals += [Variable(function.__globals__, name) for name in names.globals]
        if attributes := vars(function):
            self._namespaces[id(attributes)] = attributes

    def new_variables(self) -> list[Variable]:
        """Return the variables that no earlier call has returned."""
        found, self._globals = self._globals, []
        for owner in self._namespaces.values():
            names = self._assigned.union(self._attributes.intersection(_table(owner)))
            found += [Variable(owner, name) for name in names if (id(owner), name) not in self._seen]
        new = {key: each for each in found if (key := (id(each.owner), each.name)) not in self._seen}
        self._seen.update(new)
        return list(new.values())

    def follow(self, value: Any) -> list[FunctionType] | None:
        """Take in a variable's value. Return the functions behind it if it is code, and `None` for data."""
        if isinstance(value, ModuleType):
            if self._is_own(value.__name__):
                self._namespaces[id(vars(value))] = vars(value)
        elif isinstance(value, type):
            self.add_class(value)
        elif hasattr(type(value), "__get__") and not isinstance(value, MethodType | functools.partial):
            return [each for each in _functions_of(value) if self._is_own(each.__module__)]
        else:
            return None
        return []

    def _is_own(self, module: object) -> bool:
        package = _package(module)
        return package not in _LIBRARIES and (package in self._packages or not _is_installed(package))


def _functions_of(value: Any) -> Iterator[FunctionType]:
    """Yield the functions behind a function, a method or a property, without their decorators."""
    parts = [value]
    if isinstance(value, property):
        parts = [value.fget, value.fset]
    elif isinstance(value, functools.cached_property):
        parts = [value.func]
    return (function for part in parts if type(function := inspect.unwrap(part)) is FunctionType)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_installed(package: str) -> bool:
    """A script never counts, even one that is run from an installed package."""
    names = getattr(sys.modules.get(package), "__dict__", {})
    place = names.get("__file__") or next(iter(names.get("__path__", ())), "")
    return package != "__main__" and place.startswith(_SITE_PACKAGES)
