"""Reads arrays and records for the Python walk, whatever state torch is in."""

from collections import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from neuraltypes.checking.plan import ABSENT, MAX_DEPTH
from neuraltypes.torch_internals.dynamo_frames import never_compiled

COLLECTIONS = (Sequence, abc.Set, abc.ValuesView)
"""The iterables whose items can be looked at without using them up."""

_is_jit_tracing = torch._C._is_tracing


def shape_of(value: Any) -> Sequence[Any] | None:
    """Return the sizes of an array, with `None` for a ragged one, or `None` if it has no shape."""
    if not isinstance(value, torch.Tensor):
        shape = None if isinstance(value, torch.fx.Proxy) else getattr(value, "shape", None)
        return tuple(shape) if isinstance(shape, Sequence) else None
    if value.is_nested and value.layout is torch.strided:
        return (None,) * value.dim()
    if not _is_jit_tracing():
        return value.shape
    # `torch.jit.trace` would hand out the sizes as tensors, and warn when they are compared.
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return value.shape
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]


def field_names(value: Any) -> Mapping[str, Any]:
    """Return the fields of a dataclass instance by name, or nothing for any other value."""
    return getattr(value.__class__, "__dataclass_fields__", {})


def named_part(value: Any, name: str) -> Any:
    """Return the entry of a mapping or the field of a dataclass, or `ABSENT`."""
    if name in field_names(value):  # First, since indexing a `ModelOutput` copies it.
        return getattr(value, name, ABSENT)
    return value[name] if isinstance(value, Mapping) and name in value else ABSENT


@never_compiled
def holds_array(value: Any) -> bool:
    """Tell whether `value` is an array, or a nest or record with one inside."""
    level, seen = [value], {}
    for _ in range(MAX_DEPTH):
        below: list[Any] = []
        for item in level:
            if item is None or isinstance(item, int | float | str) or id(item) in seen:
                continue
            seen[id(item)] = item
            if isinstance(item, list | tuple):
                below.extend(item)
            elif isinstance(item, dict):
                below.extend(item[key] for key in item)
            elif field_names(item):
                below.extend(getattr(item, name, None) for name in field_names(item))
            elif isinstance(item, torch.Tensor) or hasattr(item.__class__, "__array_interface__"):
                return True
        if not below:
            break
        level = below
    return False
