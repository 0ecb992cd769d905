"""Finds, names and replaces the tensors inside lists, tuples, mappings and records."""

import copy
from collections import UserDict
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from enum import Enum
from types import ModuleType
from typing import Any, Self

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from neuraltypes.checking.arrays import field_names
from neuraltypes.checking.plan import MAX_DEPTH

Path = tuple[Any, ...]
"""The keys, positions and attributes that lead to a tensor."""

_SCALARS = (int, float, str, type(None))
_REACH = 4
"""How many levels deep an arbitrary object is searched for tensors."""


class Attribute(str):
    """A step of a path that is an attribute, and not a key or an index."""

    position: int | None
    """Its place in a named tuple."""

    def __new__(cls, name: str, position: int | None = None) -> Self:
        step = super().__new__(cls, name)
        step.position = position
        return step


class Internal(Attribute):
    """A step into a `PackedSequence`, or deep into an object such as a cache, whose axes are unknown."""


def path_text(path: Path) -> str:
    """Return a text such as `batch['x'][0].mask`, for a path that starts with a name."""
    steps = (f".{step}" if isinstance(step, Attribute) else f"[{step!r}]" for step in path[1:])
    return f"{path[0]}{''.join(steps)}"


def tensors_in(value: Any, name: str = "") -> Iterable[tuple[str, Tensor]]:
    """Give each tensor in lists, tuples, dicts and dataclasses, with its `path_text`. Repeats are skipped."""
    if isinstance(value, Tensor):
        return [(name, value)]
    return () if isinstance(value, _SCALARS) else _tensors_below(value, (name,), {})


def _tensors_below(value: Any, path: Path, seen: dict[int, Any]) -> Iterator[tuple[str, Tensor]]:
    if id(value) in seen or len(path) > MAX_DEPTH:
        return
    seen[id(value)] = value
    for step, item in _parts_of(value) or ():
        if isinstance(item, Tensor):
            yield path_text((*path, step)), item
        elif not isinstance(item, _SCALARS):
            yield from _tensors_below(item, (*path, step), seen)


def map_tensors(change: Callable[[Path, Tensor], Any], value: Any) -> Any:
    """Put `change(path, tensor)` in the place of each tensor in lists, tuples, mappings and records.

    A record is a dataclass, or any object that is not callable and holds tensors, such as a distribution or
    a cache. The result has new containers of the same classes, and shares any other object with `value`.
    """

    def mapped(value: Any, path: Path, owners: tuple[int, ...]) -> Any:
        if isinstance(value, Tensor):
            return change(path, value)
        if len(path) > MAX_DEPTH + 2:
            raise ValueError(f"a container holds itself, or is nested more than {MAX_DEPTH} levels deep")
        parts = _parts_of(value)
        if parts is None and isinstance(value, Mapping):
            parts = value.items()
        elif parts is None:
            if isinstance(value, _SCALARS) or id(value) in owners:  # A child may point back at its parent.
                return value
            owners += (id(value),)
            parts = [(step, part) for step, part in _attributes_of(value) if _holds_tensor(part, _REACH)]
        return _rebuilt(value, {step: mapped(part, (*path, step), owners) for step, part in parts})

    return mapped(value, (), ())


def _parts_of(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the steps into a container or a dataclass with what they lead to, or else `None`."""
    if isinstance(value, PackedSequence):  # Its batch sizes must stay on the CPU.
        return [(Internal(name), part) for name, part in value._asdict().items() if name != "batch_sizes"]
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return [(Attribute(name, at), value[at]) for at, name in enumerate(value._fields)]
    if isinstance(value, (list, tuple)):
        return enumerate(value)
    if isinstance(value, (dict, UserDict)):
        return value.items()
    if names := field_names(value):
        return [(Attribute(name), getattr(value, name)) for name in names if hasattr(value, name)]
    return None


def _attributes_of(value: Any) -> list[tuple[Attribute, Any]]:
    if callable(value) or isinstance(value, ModuleType | Enum):
        return []
    attributes = getattr(value, "__dict__", {}).items()
    return [((Attribute if isinstance(part, Tensor) else Internal)(name), part) for name, part in attributes]


def _holds_tensor(value: Any, reach: int) -> bool:
    if isinstance(value, Tensor):
        return True
    if not reach or isinstance(value, _SCALARS):
        return False
    return any(_holds_tensor(part, reach - 1) for _, part in _parts_of(value) or _attributes_of(value))


def _rebuilt(value: Any, parts: dict[Any, Any]) -> Any:
    if isinstance(value, PackedSequence):
        return value._replace(**parts)
    if isinstance(value, list | tuple):
        return type(value)(*parts.values()) if hasattr(value, "_fields") else type(value)([*parts.values()])
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, part in parts.items():
            mapping[key] = part
        return mapping
    record = copy.copy(value) if parts else value
    for name, part in parts.items():
        object.__setattr__(record, str(name), part)
    return record
