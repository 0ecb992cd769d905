"""Finds what a dotted name stands for, within what an archive is allowed to import and to build."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from torch import nn

from neuraltypes.models.errors import ConfigError, UntrustedError
from neuraltypes.models.serialization import Serialization, Trusted

_ABSENT = object()


@dataclass(frozen=True)
class Trust:
    """What the config of one archive may do."""

    source: str
    caller: type
    packages: tuple[str, ...]
    objects: tuple[object, ...]
    vouched: frozenset[str]
    """The texts that the user wrote, in an override. A name among them may be anything."""

    @classmethod
    def of(cls, source: str, caller: type, trusted: Trusted, vouched: frozenset[str] = frozenset()) -> Trust:
        entries: list[Any] = (
            list(trusted) if isinstance(trusted, Iterable) and not isinstance(trusted, str) else [trusted]
        )
        if outer := IN_FORCE.get():  # a constructor is restoring one of its parts
            entries += [*outer.packages, *outer.objects]
        names = [entry.__name__ if isinstance(entry, ModuleType) else entry for entry in entries]
        packages = tuple(name for name in names if isinstance(name, str))
        return cls(source, caller, packages, (caller, *filter(callable, entries)), vouched)

    def may_import(self, module: str) -> bool:
        # Importing a package's __main__ runs a program.
        own = self.caller.__module__.partition(".")[0]
        leads_to_trusted = any(_within(package, module) for package in self.packages)
        return not module.endswith(".__main__") and (leads_to_trusted or _within(module, own, *self.packages))

    def may_build(self, found: object) -> bool:
        if isinstance(found, type) and issubclass(found, nn.Module | Serialization):
            return True
        return any(found is known for known in self.objects) or _within(name_of(found), *self.packages)

    def refusal(self, request: str, name: str) -> UntrustedError:
        error = UntrustedError(
            f"{self.source} asks to {request}. An archive can run whatever it names: "
            f"if you trust this one, pass trusted=[{name!r}]"
        )
        error.name = name
        return error


IN_FORCE: ContextVar[Trust | None] = ContextVar("trust", default=None)
"""Set while a model is being restored, so that it also binds the configs that constructors build."""


def name_of(target: Any) -> str:
    """The dotted name of where a class or function was defined."""
    return f"{getattr(target, '__module__', None)}.{getattr(target, '__qualname__', '')}"


def locate(name: object, trust: Trust | None) -> Callable[..., Any]:
    """The class or function with this dotted name. Without a `trust`, it may be anything."""
    for known in trust.objects if trust else ():
        if name_of(known) == name:  # this also finds a class that was defined inside a function
            return known  # type: ignore[return-value]
    if not isinstance(name, str) or not is_dotted_name(name):
        raise ConfigError(f"{name!r} is not the name of a class that can be imported, like torch.nn.Linear")
    if trust and name in trust.vouched:
        trust = None
    first, *rest = name.split(".")
    found: Any = _module(first, name, trust)
    for part in rest:
        found = _member(found, part, name, trust)
    if not callable(found):
        raise ConfigError(f"{name} is a {type(found).__name__}, not a class or a function")
    if trust and not trust.may_build(found):
        raise trust.refusal(f"call {name}, which is no nn.Module or Serialization class", name_of(found))
    return found  # type: ignore[no-any-return]


def is_dotted_name(value: object) -> bool:
    return isinstance(value, str) and "." in value and all(map(str.isidentifier, value.split(".")))


def _member(owner: object, part: str, name: str, trust: Trust | None) -> object:
    # A module's __getattr__ may import, and any other object's may do anything.
    is_open = trust is None or (
        isinstance(owner, ModuleType) and trust.may_import(f"{owner.__name__}.{part}")
    )
    found = getattr(owner, part, _ABSENT) if is_open else inspect.getattr_static(owner, part, _ABSENT)
    if isinstance(found, classmethod | staticmethod) and isinstance(owner, type):
        return getattr(owner, part)
    if found is not _ABSENT:
        return found
    if isinstance(owner, ModuleType):
        module = f"{owner.__name__}.{part}"
        is_lazy = "__getattr__" in vars(owner) or hasattr(type(owner), "__getattr__")
        if trust and is_lazy and not is_open:
            raise trust.refusal(f"import {module}", name.partition(".")[0])
        if "__path__" in vars(owner):
            return _module(module, name, trust)
    raise ConfigError(f"cannot find {name}: there is no {part!r} in {name.partition(f'.{part}')[0]}")


def _module(module: str, name: str, trust: Trust | None) -> ModuleType:
    if loaded := sys.modules.get(module):
        return loaded
    # The parent is imported by now, so this runs no code.
    exists = importlib.util.find_spec(module) is not None
    if trust and exists and not trust.may_import(module):
        raise trust.refusal(f"import {module}, for {name}", name.partition(".")[0])
    if not exists:
        parent, _, last = module.rpartition(".")
        problem = f"there is no {last!r} in {parent}" if parent else f"no module is named {module!r}"
        raise ConfigError(f"cannot find {name}: {problem}")
    return importlib.import_module(module)


def _within(name: str, *packages: str) -> bool:
    return any(f"{name}.".startswith(f"{package}.") for package in packages)
