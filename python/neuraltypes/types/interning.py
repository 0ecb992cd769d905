"""The base of every type object: immutable, compared by value, and built once per value."""

import functools
import weakref
from collections.abc import Callable, Hashable
from enum import Enum
from typing import Any, Self

import torch
from torch.compiler import is_dynamo_compiling

from neuraltypes import extension
from neuraltypes.torch_internals.dynamo_frames import at_trace_time, constant_result, never_compiled

# Weak, so it holds only the values that something else is using.
_table: weakref.WeakValueDictionary[Hashable, Any] = weakref.WeakValueDictionary()


class Interned:
    """An object that is frozen when `__init__` returns. Equal attributes give the same object."""

    _state: dict[str, Any]
    _key: Hashable
    _hash: int

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Self:
        built: Self
        if is_dynamo_compiling():
            built = at_trace_time(_construct_traced, cls, args, kwargs)
            if built is None:
                built = constant_result(cls, *args, **kwargs)
        else:
            built = _construct(cls, args, kwargs)
        return built

    def __init__(self) -> None:
        pass

    def __setattr__(self, name: str, value: object) -> None:
        self._require_unfinished(name)
        super().__setattr__(name, value)

    def __delattr__(self, name: str) -> None:
        self._require_unfinished(name)
        super().__delattr__(name)

    def _require_unfinished(self, name: str) -> None:
        if "_key" in vars(self):
            raise AttributeError(f"{type(self).__name__} is immutable: build a new one to change {name!r}")

    def __eq__(self, other: object) -> bool:
        # Not identity alone: two threads can build the same new value at once.
        return self is other or (isinstance(other, Interned) and self._key == other._key)

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        return restore, (type(self), self._state)

    def __setstate__(self, state: object) -> None:
        """Ignore the state in a pickle from NeMo, which would change this type for all its users.

        Such a pickle builds each type with no arguments, so what comes out claims nothing.
        """

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self


if extension.LOADED:
    extension.native.set_immutable_classes((Interned, Enum, torch.dtype))


def restore(cls: type[Interned], state: dict[str, Any]) -> Any:
    """Return the `cls` that has these attributes. Pickles name this function, so it cannot move."""
    draft = object.__new__(cls)
    vars(draft).update(state)
    return _intern(draft)


def is_ours(function: Any) -> bool:
    """Tell whether this package defines the function. Our constructors depend on their arguments alone."""
    return bool(getattr(function, "__globals__", {}).get("__name__", "").startswith("neuraltypes."))


def own_init(function: Any) -> Any:
    """Return an `__init__` as its class wrote it, without the wrapper that `_once` has put around it."""
    return function.__wrapped__ if getattr(function, "__code__", None) is _ONCE else function


@never_compiled
def _construct(cls: type[Interned], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    _prepare(cls)
    draft = object.__new__(cls)
    cls.__init__(draft, *args, **kwargs)
    return _intern(draft)


def _construct_traced(tracer: Any, *variables: Any) -> Any:
    return _construct(*map(tracer.constant, variables))


def _prepare(cls: type[Interned]) -> None:
    """Set a class up when it is used, since decorators such as `dataclass`, and patches, change it later."""
    init = own_init(cls.__init__)
    if cls.__hash__ is None:  # Defining `__eq__` does that, as `dataclass` does.
        cls.__hash__ = Interned.__hash__
    if init is cls.__init__:
        owner = next(base for base in cls.__mro__ if "__init__" in vars(base))
        (owner if issubclass(owner, Interned) else cls).__init__ = _once(init)  # type: ignore[method-assign]
    if extension.LOADED:
        extension.native.memoize_constructor(cls, all(map(is_ours, (init, cls.__new__, cls.__setattr__))))


def _once(init: Callable[..., None]) -> Callable[..., None]:
    """Python calls `__init__` on whatever `__new__` returns, but ours returns a finished object."""

    @functools.wraps(init)
    def guarded(self: Interned, /, *args: Any, **kwargs: Any) -> None:
        if not is_dynamo_compiling() and "_key" not in vars(self):
            init(self, *args, **kwargs)

    return guarded


_ONCE = _once(Interned.__init__).__code__


def _intern(draft: Interned) -> Any:
    state = dict(vars(draft))
    slots = {
        name: getattr(draft, name, None)
        for base in type(draft).__mro__
        for name in vars(base).get("__slots__", ())
    }
    key: Any = (type(draft), _hashable(state | slots))
    vars(draft).update(_state=state, _key=key, _hash=hash(key))
    return _table.setdefault(key, draft)


def _hashable(value: Any) -> Any:
    if isinstance(value, Interned):
        return value._key
    if isinstance(value, dict):
        return dict, frozenset((name, _hashable(item)) for name, item in value.items())
    if isinstance(value, list | tuple):
        return type(value), tuple(map(_hashable, value))
    if isinstance(value, set):
        return frozenset(value)
    try:
        hash(value)
    except TypeError:
        return id, id(value)  # The object that owns this key keeps `value` alive.
    return type(value), value
