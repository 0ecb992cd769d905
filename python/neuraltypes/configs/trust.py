"""Resolves dotted names, and limits what an archive may import, build and pass to a constructor."""

import importlib
import importlib.util
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

from torch import nn

from neuraltypes.configs.constructors import Configurable
from neuraltypes.configs.harmless import only_computes, uses
from neuraltypes.configs.values import Trusted
from neuraltypes.models.errors import ConfigError, UntrustedError

_ABSENT = object()
_LOCAL_CLASSES: weakref.WeakValueDictionary[str, type] = weakref.WeakValueDictionary()
"""The classes of recorded arguments that cannot be imported, such as those defined in a function."""
_TRANSFORMERS_CONFIG = re.compile(r"transformers\.models(\.\w+(\.configuration_\w+)?)?")
"""transformers imports these only on demand, as it does itself for the `model_type` in any config.json."""


@dataclass(frozen=True)
class Trust:
    """What the config of one archive may do."""

    source: str
    caller: type
    packages: tuple[str, ...]
    objects: tuple[object, ...]
    vouched: frozenset[str]
    """The strings that the user wrote in an override or in `arguments`. They are not restricted."""
    enclosing: tuple[type, ...] = ()
    """The calling classes of the outer restores, if a constructor has started this one."""
    is_packed: Callable[[str], object] = lambda path: False
    """Whether a file came out of the archive, and so is as untrusted as its config."""

    @classmethod
    def of(cls, source: str, caller: type, trusted: Trusted, vouched: frozenset[str] = frozenset()) -> Trust:
        entries: list[Any] = (
            list(trusted)
            if isinstance(trusted, Iterable) and not isinstance(trusted, str | type)
            else [trusted]
        )
        if outer := IN_FORCE.get():  # a constructor is restoring one of its parts
            entries += [*outer.packages, *outer.objects]
        names = [entry.__name__ if isinstance(entry, ModuleType) else entry for entry in entries]
        packages = tuple(name for name in names if isinstance(name, str))
        enclosing = (outer.caller, *outer.enclosing) if outer else ()
        return cls(source, caller, packages, tuple(filter(callable, entries)), vouched, enclosing)

    def lists(self, found: object) -> bool:
        """Whether `trusted` has this class or function, or its package."""
        return any(found is known for known in self.objects) or _within(name_of(found), *self.packages)

    def owns(self, name: str) -> bool:
        """Whether a name is in the calling class's package."""
        return _within(name, self.caller.__module__.partition(".")[0])

    def may_import(self, module: str) -> bool:
        is_listed = _within(module, *self.packages) or any(_within(name, module) for name in self.packages)
        is_allowed = is_listed or self.owns(module) or bool(_TRANSFORMERS_CONFIG.fullmatch(module))
        return is_allowed and not module.endswith(".__main__")  # importing that runs a program

    def may_build(self, found: object) -> bool:
        return (isinstance(found, type) and issubclass(found, nn.Module | Configurable)) or self.lists(found)

    def may_pass(self, found: object) -> bool:
        """Whether a constructor may be given this, whatever its code is. It may call it with anything."""
        return self.may_build(found) or only_computes(found)

    def forbidden_use(self, function: FunctionType) -> str | None:
        """The first thing that a function or its callees use, and that may not be passed itself."""
        queue = [function]
        for caller in queue:
            for name, used in uses(caller):
                if callable(used) and self.may_pass(used):
                    continue
                if type(used) is not FunctionType:
                    return f"{caller.__qualname__} uses {name}"
                if used not in queue:
                    queue.append(used)
        return None

    def refusal(self, request: str, name: str) -> UntrustedError:
        error = UntrustedError(
            f"{self.source} asks to {request}. An archive can run whatever it names: "
            f"if you trust this one, pass trusted=[{name!r}]"
        )
        error.name = name
        return error


IN_FORCE: ContextVar[Trust | None] = ContextVar("trust", default=None)
"""Set during a restore, so that the limits also apply to the configs that constructors build."""


def name_of(target: Any) -> str:
    """The dotted name of where a class or function was defined."""
    name = "__name__" if inspect.isbuiltin(target) else "__qualname__"  # torch's name a private class
    return f"{getattr(target, '__module__', None)}.{getattr(target, name, '')}"


def already_imported(name: object) -> object:
    """What a dotted name stands for among the modules that are imported, or None. This runs no code."""
    if not isinstance(name, str):
        return None
    parts = name.split(".")
    for count in range(len(parts) - 1, 0, -1):
        found: object = sys.modules.get(".".join(parts[:count]))
        for part in parts[count:] if found is not None else ():
            found = _static_member(found, part, None)
        if found is not None:
            return found
    return None


def importable_name(value: object) -> str | None:
    """The name under which this class or function can be imported, if it has one."""
    if not callable(value):
        return None
    # A function that another one has made, such as `F.max_pool2d`, is not where its `__qualname__` says.
    for name in name_of(value), f"{getattr(value, '__module__', None)}.{getattr(value, '__name__', '')}":
        found = already_imported(name)
        if found is value or (inspect.ismethod(value) and found == value):
            return name
    return None


def remember(cls: type) -> str:
    """The class's name. This process will find the class by it, even if it cannot be imported."""
    if name := importable_name(cls):
        return name
    _LOCAL_CLASSES[name_of(cls)] = cls
    return name_of(cls)


def is_local(name: str) -> bool:
    return name in _LOCAL_CLASSES and already_imported(name) is None


def find(name: object, trust: Trust | None) -> Callable[..., Any]:
    """The class or function with this dotted name. A `trust` limits only what is imported on the way."""
    for known in (*trust.objects, trust.caller, *trust.enclosing) if trust else ():
        if name_of(known) == name:  # this also finds a class that was defined inside a function
            return known  # type: ignore[return-value]
    for known in already_imported(name), _LOCAL_CLASSES.get(str(name)):
        if isinstance(known, type):  # its name need not be an identifier, as with pydantic's `Box[int]`
            return known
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
    return found  # type: ignore[no-any-return]


def locate(target: object, trust: Trust | None) -> Callable[..., Any]:
    """What a `_target_` asks to call. Without a `trust`, it may be anything."""
    found, name = (target, name_of(target)) if callable(target) else (find(target, trust), target)
    if trust and name not in trust.vouched and not trust.may_build(found):
        raise trust.refusal(f"call {name}, which is no nn.Module or Serialization class", name_of(found))
    return found


def _static_member(owner: object, part: str, default: object) -> object:
    if type(owner) is ModuleType:
        return vars(owner).get(part, default)
    found = inspect.getattr_static(owner, part, default)
    is_method = isinstance(found, classmethod | staticmethod) and isinstance(owner, type)
    return getattr(owner, part) if is_method else found


def is_dotted_name(value: object) -> bool:
    return isinstance(value, str) and "." in value and all(map(str.isidentifier, value.split(".")))


def _member(owner: object, part: str, name: str, trust: Trust | None) -> object:
    # A module's __getattr__ may import, and any other object's may do anything.
    may_run_code = trust is None or (
        isinstance(owner, ModuleType) and trust.may_import(f"{owner.__name__}.{part}")
    )
    found = getattr(owner, part, _ABSENT) if may_run_code else _static_member(owner, part, _ABSENT)
    if found is not _ABSENT:
        return found
    if isinstance(owner, ModuleType):
        module = f"{owner.__name__}.{part}"
        is_lazy = "__getattr__" in vars(owner) or hasattr(type(owner), "__getattr__")
        if trust and is_lazy and not may_run_code:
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
