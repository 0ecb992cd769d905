"""The kinds of classes whose fields are checked, and how each lists its fields."""

import dataclasses
from annotationlib import ForwardRef
from collections.abc import Mapping
from typing import Any

from typing_extensions import is_typeddict


def is_record(cls: type) -> bool:
    """Tell whether `cls` is a dataclass, an attrs or pydantic class, a `NamedTuple` or a `TypedDict`."""
    return (
        dataclasses.is_dataclass(cls)
        or hasattr(cls, "__attrs_attrs__")
        or hasattr(cls, "__pydantic_fields__")
        or is_named_tuple(cls)
        or is_typeddict(cls)
    )


def is_named_tuple(cls: type) -> bool:
    return issubclass(cls, tuple) and hasattr(cls, "_fields")


def field_defaults(cls: Any) -> Mapping[str, Any]:
    """Return the name of each field that a value of the record holds, with its default, if any."""
    if is_named_tuple(cls):
        return {name: cls._field_defaults.get(name, ...) for name in cls._fields}
    if is_typeddict(cls):
        return dict.fromkeys(cls.__required_keys__ | cls.__optional_keys__, ...)
    if hasattr(cls, "__pydantic_fields__"):
        return {name: field.default for name, field in cls.__pydantic_fields__.items()}
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else cls.__attrs_attrs__
    return {field.name: field.default for field in fields}


def assigned_types(cls: type) -> dict[str, Any]:
    """Return the types that attrs was given as `attr.ib(type=...)`, and not as annotations."""
    fields = vars(cls).get("__attrs_attrs__", ())
    return {field.name: field.type for field in fields if field.type is not None and not field.inherited}


def is_required_key(cls: Any, name: str, annotation: Any) -> bool:
    """Tell whether a `TypedDict` must have this key. `__required_keys__` cannot see into a string."""
    text = annotation.__forward_arg__ if isinstance(annotation, ForwardRef) else ""
    if "Required[" in text:
        return "NotRequired[" not in text
    return name in cls.__required_keys__
