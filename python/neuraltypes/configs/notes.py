"""Notes: what gives a plain value its type back.

An argument is stored in two parts. Its plain form, such as `[3, 3]` or `MAX`, goes in the config, where NeMo
can read it and a user can edit it. Its note, such as `{"type": "tuple"}`, goes in the manifest. A value that
is already plain has no note. A note is JSON, with these keys:

    type       a key of `CONTAINERS` or `LEAVES`, or a type in `rebuilding.py` or `array_values.py`
    class      the dotted name of an enum, a dataclass or a subclass of a builtin
    items      the notes of the values inside, by key or index
    each       the note of every value inside, where they all have the same
    pairs      true for a mapping that is stored as a list of [key, value], since YAML lacks such keys
    omegaconf  the flags of a container that was omegaconf's
    id         a number that is the same wherever one module, array or record was passed

The note of a whole config, which is a model's or that of a module among its arguments, has these as well:

    owner      the class that the config builds
    defaults   the plain value and the note of each default that its constructor had
    parts      by class, the defaults of the submodules that were built from a part of the config
    keywords   the arguments that a config would take for directives, such as one called `_target_`
    verbatim   true if the values are passed as they are, though the config has no directive that says so
    target     the `target` key of its `cfg`, which NeMo would refuse in the config
"""

import argparse
import dataclasses
import datetime
import pkgutil
import re
from collections import ChainMap, Counter, OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path, PurePath, PurePosixPath, PureWindowsPath
from types import EllipsisType, MappingProxyType, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple

import torch

from neuraltypes.configs.values import MAX_CONFIG_DEPTH, MISSING
from neuraltypes.models.errors import ConfigError

type Note = dict[str, Any]
type Flat = tuple[Any, Note | None]
"""A plain value and its note."""

TYPES = "_types_"
"""The key under which a config carries its own note, outside an archive."""
DIRECTIVES = frozenset({"_target_", "_args_", "_partial_", "_recursive_", "_convert_", TYPES})
"""The keys that say how to build a config."""

_FORMS: dict[str, type] = {"id": int, "place": list, "omegaconf": dict}
_FORMS |= dict.fromkeys(["type", "class", "owner", "why", "target", "dtype"], str)
_FORMS |= dict.fromkeys(["items", "defaults", "parts", "keywords"], dict)

CONTAINERS: dict[str, Any] = {
    base.__name__: base
    for base in (
        dict,
        OrderedDict,
        defaultdict,
        Counter,
        MappingProxyType,
        list,
        tuple,
        set,
        frozenset,
        deque,
    )
} | {"Size": torch.Size}


class Leaf(NamedTuple):
    """A type with no values of other types inside."""

    cls: type | str
    """The class or, if its module is slow to import, its dotted name."""
    form: type
    """The type of its plain form."""
    flatten: Callable[[Any], Any]
    rebuild: Callable[[Any], Any]


def _torch_constant(cls: type) -> Leaf:
    def rebuild(name: str) -> object:
        if isinstance(found := vars(torch).get(name.removeprefix("torch.")), cls):
            return found
        raise LookupError(f"torch has no {cls.__name__} of that name")

    return Leaf(cls, str, lambda value: str(value).removeprefix("torch."), rebuild)


def _parts(cls: Any, *names: str) -> Leaf:
    return Leaf(cls, list, lambda value: [getattr(value, name) for name in names], lambda parts: cls(*parts))


def _clock(cls: Any) -> Leaf:
    """ISO 8601 has only the offset, so the name of the zone follows it in brackets, as in RFC 9557."""

    def flatten(value: Any) -> str:
        return f"{value}[{value.tzinfo.key}]" if hasattr(value.tzinfo, "key") else str(value)

    def rebuild(text: str) -> object:
        moment, _, name = text.removesuffix("]").partition("[")
        value = cls.fromisoformat(moment)
        if not name:
            return value
        zone = pkgutil.resolve_name("zoneinfo.ZoneInfo")(name)
        return value.astimezone(zone) if value.tzinfo else value.replace(tzinfo=zone)

    return Leaf(cls, str, flatten, rebuild)


LEAVES: dict[str, Leaf] = {
    "path": Leaf(type(Path()), str, str, Path),
    "posix path": Leaf(PurePosixPath, str, str, PurePosixPath),
    "windows path": Leaf(PureWindowsPath, str, str, PureWindowsPath),
    "dtype": _torch_constant(torch.dtype),
    "layout": _torch_constant(torch.layout),
    "memory format": _torch_constant(torch.memory_format),
    "qscheme": _torch_constant(torch.qscheme),
    "device": Leaf(torch.device, str, str, torch.device),
    "range": _parts(range, "start", "stop", "step"),
    "complex": _parts(complex, "real", "imag"),
    "fraction": Leaf(
        "fractions.Fraction",
        list,
        lambda value: list(value.as_integer_ratio()),
        lambda parts: pkgutil.resolve_name("fractions.Fraction")(*parts),
    ),
    "timedelta": _parts(datetime.timedelta, "days", "seconds", "microseconds"),
    "date": Leaf(datetime.date, str, str, datetime.date.fromisoformat),
    "time": _clock(datetime.time),
    "datetime": _clock(datetime.datetime),
    "uuid": Leaf("uuid.UUID", str, str, lambda text: pkgutil.resolve_name("uuid.UUID")(text)),
    "decimal": Leaf("decimal.Decimal", str, str, lambda text: pkgutil.resolve_name("decimal.Decimal")(text)),
    "pattern": Leaf(re.Pattern, list, lambda value: [value.pattern, value.flags], lambda p: re.compile(*p)),
    "bytes": Leaf(bytes, str, bytes.hex, bytes.fromhex),
    "bytearray": Leaf(bytearray, str, bytearray.hex, bytearray.fromhex),
    "ellipsis": Leaf(EllipsisType, str, lambda _: "...", lambda _: ...),
}

BUILTINS: dict[str, Any] = CONTAINERS | {"str": str, "int": int, "float": float}
"""The classes whose subclasses are stored too."""


def is_pydantic(cls: type) -> bool:
    return any(base.__module__ == "pydantic.main" for base in cls.__mro__)


def is_transformers_config(cls: type) -> bool:
    modules = "transformers.configuration_utils", "transformers.generation.configuration_utils"
    return any(base.__module__ in modules for base in cls.__mro__)


def is_plain_path(cls: type) -> bool:
    """Whether this is a subclass of pathlib's paths that leaves the making of an instance to pathlib."""
    own = [vars(base) for base in cls.__mro__[:-1] if base.__module__.partition(".")[0] != "pathlib"]
    return issubclass(cls, PurePath) and not any({"__new__", "__init__"} & names.keys() for names in own)


def is_schema(cls: type) -> bool:
    """Whether omegaconf takes this class for the schema of a structured config."""
    return dataclasses.is_dataclass(cls) or hasattr(cls, "__attrs_attrs__")


def is_record(cls: type) -> bool:
    """Whether an instance is nothing but its attributes, so that it can be made without its constructor."""
    if issubclass(cls, torch.nn.Module):
        return False
    is_namespace = issubclass(cls, argparse.Namespace | SimpleNamespace | UserDict | UserList | ChainMap)
    return is_namespace or is_schema(cls) or is_pydantic(cls) or is_transformers_config(cls)


def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    members = (
        item for base in reversed(cls.__mro__) if "__slots__" in vars(base) for item in vars(base).items()
    )
    return {name: member for name, member in members if isinstance(member, MemberDescriptorType)}


def unstored(why: str) -> tuple[str, Note]:
    """What stands in for a value that cannot be stored."""
    # The reason may quote the value, so remove whatever a reader would refuse.
    return MISSING, {"type": "unstored", "why": why.replace("${", "$ {").encode(errors="replace").decode()}


def check_note(note: Any, depth: int = 0) -> Note:
    """Validate a note that came from a file. None gives an empty note."""
    if note is None:
        return {}
    is_valid = isinstance(note, dict) and "type" in note and depth <= 2 * MAX_CONFIG_DEPTH
    if not is_valid or not all(isinstance(note[key], _FORMS[key]) for key in _FORMS.keys() & note.keys()):
        raise ConfigError("the record of the arguments' types is damaged")
    tables = [note.get("defaults", {}), note.get("keywords", {}), *note.get("parts", {}).values()]
    embedded = [note[key] for key in ("state", "private", "factory") if key in note]
    embedded += [flat for table in tables for flat in (table.values() if isinstance(table, dict) else [0])]
    inner = [flat[1] if isinstance(flat, list) and len(flat) == 2 else 0 for flat in embedded]
    for each in (*note.get("items", {}).values(), note.get("each"), *inner):
        check_note(each, depth + 1)
    return note  # type: ignore[no-any-return]


def note_at(note: Note | None, key: object) -> Note | None:
    """The note of one item of a container."""
    return note.get("items", {}).get(str(key), note.get("each")) if note else None


def notes_in(note: Note | None) -> Iterator[Note]:
    """The note and those of all the values inside."""
    if note:
        yield note
        for inner in (*note.get("items", {}).values(), note.get("each")):
            yield from notes_in(inner)


def fitted(note: Note, stored: Any, edited: Any) -> Note:
    """The note for an edited config. A value that now has another `_target_` is no longer of its type."""
    items = dict(note.get("items", {}))
    both = stored.keys() & edited.keys() if isinstance(stored, dict) and isinstance(edited, dict) else ()
    for key in both:
        old, new, inner = stored[key], edited[key], items.pop(str(key), None)
        is_replaced = (
            isinstance(old, dict) and isinstance(new, dict) and old.get("_target_") != new.get("_target_")
        )
        if inner and not is_replaced:
            items[str(key)] = fitted(inner, old, new)
    kept = {key: value for key, value in note.items() if key not in ("target", "verbatim")}
    return kept | {"items": items} if "items" in note else kept


def without(flat: Flat, place: list[str]) -> Flat:
    """A copy of a flat mapping that lacks the value at a place, if it has one."""
    (values, note), (key, *rest) = flat, place
    if not isinstance(values, dict) or key not in values:
        return flat
    values, items = dict(values), dict((note or {}).get("items", {}))
    if rest:
        values[key], items[key] = without((values[key], items.get(key)), rest)
    else:
        del values[key]
        items.pop(key, None)
    return values, note and note | {"items": {name: item for name, item in items.items() if item}}
