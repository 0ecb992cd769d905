"""Turns a plain class annotation into classes for `isinstance`, so that no correct value is rejected."""

from collections.abc import Mapping
from typing import Any, is_protocol

import torch
from typing_extensions import is_typeddict

_ALSO: dict[type, tuple[type, ...]] = {
    bool: (bool, torch.SymBool),
    int: (int, torch.SymInt),
    float: (float, int, torch.SymFloat, torch.SymInt),
    complex: (complex, float, int, torch.SymFloat, torch.SymInt),
}


def classes_for(cls: Any) -> tuple[type, ...] | None:
    """Return the classes that pass for `cls`, or `None` if `isinstance` cannot judge it."""
    if type(cls) is type and cls.__module__ != "typing":
        return None if cls is object else _ALSO.get(cls, (cls,))
    if is_typeddict(cls):
        return (Mapping,)
    if type(cls) is type(torch.FloatTensor):  # People write this for any device, and often any dtype.
        return (torch.Tensor,)
    if is_protocol(cls):
        # `isinstance` looks for data members without `__getattr__`, so it misses an `nn.Module`'s parts.
        if getattr(cls, "__non_callable_proto_members__", None):
            return None
    elif cls.__module__ in ("typing", "typing_extensions"):  # No real file inherits from `TextIO`.
        return None
    try:
        isinstance(0.0, cls)
    except Exception:  # noqa: BLE001 - A metaclass may refuse in any way.
        return None
    return (cls,)
