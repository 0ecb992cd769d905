"""Finds the globals and class attributes that a model's code can reach, by reading its bytecode."""

import dis
import functools
import gc
import inspect
import site
import sys
import threading
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from torch import Tensor, nn

_LIBRARIES = sys.stdlib_module_names | {
    *("lightning", "neuraltypes", "numpy", "pytorch_lightning", "torch", "transformers")
}
"""Their globals are settings and registries, and hold no state of a model."""
_SITE_PACKAGES = (*site.getsitepackages(), site.getusersitepackages())
_IMPLICIT = ("forward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__iter__", "__next__")
"""The methods that can run although no code mentions them."""
_WRITES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL")
_COLLECTIONS = (dict, list, tuple, set, deque)
_NOT_DATA = (nn.Module, Tensor, type, ModuleType, FunctionType)
_MAX_ITEMS = 20_000
"""A collection with more is a data set. A tensor counts as 20 items, and a KiB of an array as one."""


class Names(NamedTuple):
    globals: frozenset[str]
    attributes: frozenset[str]
    assigned: frozenset[str]
    """The globals and attributes that it assigns or deletes."""


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> Names:
    """Return the globals and the attributes that some code mentions, nested functions included."""
    inner = [names_in(constant) for constant in code.co_consts if inspect.iscode(constant)]
    steps = list(dis.get_instructions(code))
    own = (
        frozenset(step.argval for step in steps if step.opname.endswith(kind))
        for kind in ("_GLOBAL", "_ATTR", _WRITES)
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
        self._add_code(function.__code__, function.__globals__)
        if attributes := vars(function):
            self._namespaces[id(attributes)] = attributes

    def add_frame(self, frame: FrameType) -> None:
        """Top-level code is left out, since it contains every function of its file."""
        if frame.f_code.co_name != "<module>" and self._is_own(frame.f_globals.get("__name__")):
            self._add_code(frame.f_code, frame.f_globals)
            self.add_class(type(frame.f_locals.get("self")))

    def _add_code(self, code: CodeType, scope: dict[str, Any]) -> None:
        names = names_in(code)
        self._attributes |= names.attributes
        self._assigned |= names.assigned
        self._globals += [Variable(scope, name) for name in names.globals]

    def may_assign(self, variable: Variable) -> bool:
        return variable.name in self._assigned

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
        cls = type(value)  # `isinstance` would run the code of a proxy, which may raise.
        if issubclass(cls, ModuleType):
            if self._is_own(value.__name__):
                self._namespaces[id(vars(value))] = vars(value)
        elif issubclass(cls, type):
            self.add_class(value)
        elif hasattr(cls, "__get__") and not issubclass(cls, MethodType | functools.partial):
            return [each for each in _functions_of(value) if self._is_own(each.__module__)]
        else:
            return None
        return []

    def not_state_in(self, value: Any, depth: int = 3) -> Iterator[Any]:
        """Yield the data sets, and the objects of other libraries, among a value and its attributes.

        A data set is slow to copy. A logger's run or a progress bar must remember what it has sent.
        """
        cls = type(value)
        if issubclass(cls, _NOT_DATA):
            return
        if issubclass(cls, _COLLECTIONS) or _is_array(cls):
            if _is_large(value):
                yield value
        elif _package(cls.__module__) not in _LIBRARIES and not self._is_own(cls.__module__):
            yield value
        elif depth and cls.__dictoffset__:
            for part in _attributes_of(value):
                yield from self.not_state_in(part, depth - 1)

    def _is_own(self, module: object) -> bool:
        package = _package(module)
        return package not in _LIBRARIES and (package in self._packages or not _is_installed(package))


class OtherThreads:
    """What the other threads are working on. A write of theirs to a copy would be lost."""

    def __init__(self) -> None:
        tops = [top for thread, top in sys._current_frames().items() if thread != threading.get_ident()]
        frames = [frame for top in tops for frame, _ in traceback.walk_stack(top)]
        selves = (frame.f_locals.get("self") for frame in frames)
        self.objects = [each for each in selves if not issubclass(type(each), _NOT_DATA)]
        """The objects whose methods they are running."""
        self._variables: set[tuple[int, str]] = set()
        reached = GlobalState()
        for frame in frames:
            reached.add_frame(frame)
        while variables := reached.new_variables():
            for variable in variables:
                value = variable.get()
                if (functions := reached.follow(value)) is None and not issubclass(type(value), nn.Module):
                    self._variables.add((id(variable.owner), variable.name))
                for function in functions or ():
                    reached.add_function(function)

    def mention(self, variable: Variable) -> bool:
        return (id(variable.owner), variable.name) in self._variables


def _is_array(cls: type) -> bool:
    return issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ()))


def _attributes_of(value: Any) -> list[Any]:
    try:
        return [*object.__getattribute__(value, "__dict__").values()]
    except AttributeError:
        return []


def _is_large(value: Any) -> bool:
    """Count the items of a collection at every depth, and stop as soon as there are too many."""
    count, waiting, seen = 0, [value], set[int]()
    while waiting and count <= _MAX_ITEMS:
        cls = type(item := waiting.pop())
        if cls in (int, float, str) or id(item) in seen:
            continue
        seen.add(id(item))
        if issubclass(cls, _NOT_DATA):
            count += 20 * issubclass(cls, Tensor)
        elif _is_array(cls):
            count += item.nbytes // 1024
        elif not issubclass(cls, _COLLECTIONS):
            count += len(attributes := _attributes_of(item))
            waiting += attributes
        elif (count := count + len(item)) <= _MAX_ITEMS:
            waiting += gc.get_referents(item)
    return count > _MAX_ITEMS


def _functions_of(value: Any) -> Iterator[FunctionType]:
    """Yield the functions behind a function, a method or a property, without their decorators."""
    with suppress(Exception):  # A descriptor's `__getattr__` may raise anything.
        parts = [value]
        if isinstance(value, property):
            parts = [value.fget, value.fset]
        elif isinstance(value, functools.cached_property):
            parts = [value.func]
        yield from (function for part in parts if type(function := inspect.unwrap(part)) is FunctionType)


def _package(module: object) -> str:
    return str(module).partition(".")[0]


def _is_installed(package: str) -> bool:
    """A script never counts, even one that is run from an installed package."""
    names = getattr(sys.modules.get(package), "__dict__", {})
    place = names.get("__file__") or next(iter(names.get("__path__", ())), "")
    return package != "__main__" and place.startswith(_SITE_PACKAGES)
