"""Reads arrays and records for the Python walk, whatever state torch is in."""

from collections import OrderedDict, abc, defaultdict, deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from neuraltypes.checking.plan import ABSENT
from neuraltypes.torch_internals.execution_state import is_jit_tracing, untraced_shape

COLLECTIONS = (Sequence, abc.Set, abc.ValuesView)
"""The iterables whose items can be looked at without using them up."""
BUILTIN_COLLECTIONS = frozenset({list, tuple, set, frozenset, deque, dict, OrderedDict, defaultdict})
"""Only these, and tuples, are looked into for plain items. Any other, such as a data set, may be costly."""


def shape_of(value: Any) -> Sequence[Any] | None:
    """Return the sizes of an array, with `None` for a ragged one, or `None` if it has no shape."""
    if not isinstance(value, torch.Tensor):
        shape = None if isinstance(value, torch.fx.Proxy) else getattr(value, "shape", None)
        return tuple(shape) if isinstance(shape, Sequence) else None
    if value.is_nested and value.layout is torch.strided:
        return (None,) * value.dim()
    return untraced_shape(value) if is_jit_tracing() else value.shape


def field_names(value: Any) -> Mapping[str, Any]:
    """Return the fields of a dataclass, attrs or pydantic instance by name, or nothing for another value."""
    cls = value.__class__
    if fields := getattr(cls, "__dataclass_fields__", None) or getattr(cls, "__pydantic_fields__", None):
        return fields  # type: ignore[no-any-return]
    return {field.name: field for field in getattr(cls, "__attrs_attrs__", ())}


def named_part(value: Any, name: str) -> Any:
    """Return the entry of a mapping or the field of a record, or `ABSENT`."""
    if name in field_names(value):  # First, since indexing a `ModelOutput` copies it.
        return getattr(value, name, ABSENT)
    return value[name] if isinstance(value, Mapping) and name in value else ABSENT


def record_part(record: Any, name: str) -> Any:
    """Return the field of any kind of record, or `ABSENT`."""
    return named_part(record, name) if isinstance(record, Mapping) else getattr(record, name, ABSENT)
