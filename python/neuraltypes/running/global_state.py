"""Finds the globals and class attributes that a model's code can reach, by reading its bytecode."""

import dis
import functools
import inspect
import site
import sys
from collections.abc import Iterator
from functools import cached_property
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

_LIBRARIES = sys.stdlib_module_names | {
    *("lightning", "neuraltypes", "numpy", "pytorch_lightning", "torch", "transformers")
}
"""Their globals are settings and registries, and hold no state of a model."""
_INSTALLED = tuple(site.getsitepackages())
_IMPLICIT = ("forward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__iter__", "__next__")
"""The methods that can run although no code mentions them."""


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Return the globals and the attributes that some code mentions, nested functions included."""
    inner = [names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    steps = list(dis.get_instructions(code))
    return Names(
        frozenset(s.argval for s in steps if s.opname.endswith("_GLOBAL")).union(*(n.globals for n in inner)),
        frozenset(s.argval for s in steps if s.opname.endswith("_ATTR")).union(
            *(n.attributes for n in inner)
        ),
    )


class Variable(NamedTuple):
    """A name in a namespace. It may have no value yet."""

    owner: Any
    """A class, or the dict of a Python module's globals or of a function's attributes."""
    name: str

    def get(self, default: Any = None) -> Any:
        return (vars(self.owner) if isinstance(self.owner, type) else self.owner).get(self.name, default)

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


class GlobalState:
    """Follows code from the classes and functions that it is given, to the variables that the code mentions.

    Bytecode does not say whose attribute is read, so each attribute name is looked up in every namespace.
    """

    def __init__(self) -> None:
        self._attributes: set[str] = set(_IMPLICIT)
        self._namespaces: dict[int, tuple[Any, set[str]]] = {}
        """Each namespace, with the attributes that have been looked up in it."""
        self._functions: set[FunctionType] = set()
        self._globals: list[Variable] = []
        self._seen: set[tuple[int, str]] = set()

    def add_class(self, cls: type) -> None:
        for base in _own_bases(cls):
            self._add_namespace(base)

    def add_function(self, function: FunctionType) -> None:
        if function not in self._functions and not _is_library(function.__globals__.get("__name__")):
            self._functions.add(function)
            names = names_in(function.__code__)
            self._attributes |= names.attributes
            self._globals += [Variable(function.__globals__, name) for name in names.globals]
            if vars(function):
                self._add_namespace(vars(function))

    def _add_namespace(self, owner: Any) -> None:
        self._namespaces.setdefault(id(owner), (owner, set()))

    def new_variables(self) -> list[Variable]:
        """Return the variables that no earlier call has returned."""
        found, self._globals = self._globals, []
        for owner, known in self._namespaces.values():
            found += [Variable(owner, name) for name in self._attributes - known]
            known |= self._attributes
        new = {(id(each.owner), each.name): each for each in found}
        new = {key: each for key, each in new.items() if key not in self._seen}
        self._seen.update(new)
        return list(new.values())

    def code_in(self, variable: Variable) -> list[FunctionType] | None:
        """Return the functions to follow from a variable that holds code, or `None` if it holds data."""
        value = variable.get()
        if isinstance(value, ModuleType):
            if _is_near(variable, value.__name__):
                self._add_namespace(vars(value))
        elif isinstance(value, type):
            if _is_near(variable, value.__module__):
                self.add_class(value)
        elif hasattr(type(value), "__get__"):
            return [each for each in _functions_of(value) if _is_near(variable, each.__module__)]
        else:
            return None
        return []


def _functions_of(value: Any) -> Iterator[FunctionType]:
    """Yield the functions behind a function, a method or a property, without their decorators."""
    parts = [value]
    if isinstance(value, property):
        parts = [value.fget, value.fset]
    elif isinstance(value, cached_property):
        parts = [value.func]
    return (function for part in parts if type(function := inspect.unwrap(part)) is FunctionType)


def _is_library(module: object) -> bool:
    return _package(module) in _LIBRARIES


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_near(variable: Variable, module: str) -> bool:
    """Tell whether to follow code into a module. Another installed package, such as einops, is left out."""
    owner = variable.owner
    home = owner.__module__ if isinstance(owner, type) else owner.get("__name__")
    if _is_library(module):
        return False
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
    return _package(module) == _package(home) or not file.startswith(_INSTALLED)


@functools.lru_cache(maxsize=4096)
def _own_bases(cls: type) -> list[type]:
    return [base for base in cls.__mro__ if not _is_library(base.__module__)]
