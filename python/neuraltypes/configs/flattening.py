"""Splits a value into its plain form and its note. The result is a copy, which keeps no object alive."""

import dataclasses
import enum
import functools
import inspect
import math
import os
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import Any

from torch import nn

from neuraltypes.configs import array_values, trust
from neuraltypes.configs.constructors import Configurable, keyword_parameters, unsaved_names
from neuraltypes.configs.notes import (
    BUILTINS,
    LEAVES,
    Flat,
    Note,
    is_plain_path,
    is_pydantic,
    is_record,
    is_transformers_config,
    notes_in,
    slots_of,
    unstored,
    without,
)
from neuraltypes.configs.values import (
    MAX_CONFIG_BYTES,
    MAX_CONFIG_DEPTH,
    MAX_CONFIG_VALUES,
    MISSING,
    SCALARS,
    Config,
    EscapedMissing,
    Structured,
    is_omegaconf,
    steps,
)
from neuraltypes.models.errors import ConfigError
from neuraltypes.types.interning import Interned

TOO_LARGE = f"a config may hold at most {MAX_CONFIG_VALUES:,} values and {MAX_CONFIG_BYTES // 2**20} MiB"
TOO_DEEP = f"a config may nest at most {MAX_CONFIG_DEPTH} levels deep"

_LEAF_NAMES = {leaf.cls: name for name, leaf in LEAVES.items()}
_BUILTIN_NAMES = {base: name for name, base in BUILTINS.items()}
_NUMBERS = SCALARS - {str, bytes}
_KEYS = SCALARS - {type(None)}


class _TooLargeError(Exception):
    """Unlike other faults, this gives up a whole argument, and not only the value where it was found."""


def flatten_arguments(arguments: Mapping[Any, Any]) -> tuple[Config, dict[str, Note]]:
    """The plain form of each argument, and the notes of those that need one. It never raises."""
    values, notes, flattener = dict(arguments), {}, None
    for name, value in arguments.items():
        if type(value) in _NUMBERS or (type(value) is str and len(value) < 1000):
            continue  # most constructors are given nothing else
        flattener = flattener or _Flattener(SCALARS)
        values[name], note = flattener.whole(value)
        if note:
            notes[str(name)] = note
    return values, notes


def flatten(value: object) -> Flat:
    """A value's plain form and its note. If it cannot be stored, the note says why, and nothing is raised."""
    return _Flattener(SCALARS).whole(value)


def flatten_for_json(value: object) -> Flat:
    """Like `flatten`, for a value inside a note. JSON has no bytes, and only strings as keys."""
    return _Flattener(SCALARS - {bytes}).whole(value)


class _Flattener:
    def __init__(self, scalars: frozenset[type]) -> None:
        self._scalars = scalars
        self._keys = _KEYS if bytes in scalars else frozenset({str})
        self._values = self._characters = 0
        self._enclosing: set[int] = set()
        self._shared: dict[int, tuple[object, Note]] = {}

    def whole(self, value: object) -> Flat:
        try:
            self._count([value])
            return self._flat(value)
        except _TooLargeError:
            return unstored(TOO_LARGE)
        finally:
            self._values = self._characters = 0

    def _flat(self, value: Any) -> Flat:
        if type(value) in self._scalars:
            return value, None
        if id(value) in self._enclosing:
            return unstored("it holds itself")
        if len(self._enclosing) > MAX_CONFIG_DEPTH:
            return unstored(TOO_DEEP)
        self._enclosing.add(id(value))
        try:
            return self._by_type(value)
        except _TooLargeError:
            raise
        except Exception as error:  # noqa: BLE001  (a constructor must not fail; a save reports it)
            return unstored(str(error) or type(error).__name__)
        finally:
            self._enclosing.remove(id(value))

    def _by_type(self, value: Any) -> Flat:
        cls = type(value)
        if cls in _BUILTIN_NAMES:
            return self._builtin(value, cls)
        if name := _LEAF_NAMES.get(cls) or _LEAF_NAMES.get(trust.name_of(cls)):
            return self._flat(LEAVES[name].flatten(value))[0], {"type": name}
        if cls is ConfigError:  # from an interpolation
            raise value
        if cls is EscapedMissing:
            return MISSING, {"type": "text", "value": MISSING}
        if cls is Structured:
            return self._mapping(value, {"type": "structured", "class": trust.remember(value.schema)})
        if cls is slice:
            return self._sequence([value.start, value.stop, value.step], {"type": "slice"})
        if cls is functools.partial:
            parts = {"function": value.func, "args": list(value.args), "keywords": value.keywords}
            return self._mapping(parts, {"type": "partial"})
        if isinstance(value, enum.Enum):
            return _member_name(value), {"type": "enum", "class": trust.remember(cls)}
        if isinstance(value, Configurable | nn.Module) or array_values.is_array(value):
            return self._shareable(value)
        if is_omegaconf(value):
            return self._omegaconf(value)
        if isinstance(value, Interned) and not slots_of(cls):
            return self._mapping(value._state, {"type": "neural type", "class": trust.remember(cls)})
        if base := next(filter(_BUILTIN_NAMES.__contains__, cls.__mro__), None):
            return self._subclass(value, base)
        if is_record(cls):
            return self._shareable(value)
        if is_plain_path(cls):
            return str(value), {"type": "path subclass", "class": trust.remember(cls)}
        if isinstance(value, os.PathLike) and "://" not in str(value):
            return os.fsdecode(value), {"type": "path"}
        if name := trust.remember(value) if isinstance(value, type) else trust.importable_name(value):
            return name, {"type": "callable"}
        if inspect.isroutine(value):
            raise ConfigError(f"the function {value.__qualname__} cannot be imported by its name")
        raise ConfigError(f"a config cannot hold a value of type {cls.__name__}")

    def _count(self, items: Collection[Any]) -> bool:
        """Count the items towards the limits. Returns whether they are all scalars."""
        self._values += len(items)
        if self._values > MAX_CONFIG_VALUES:
            raise _TooLargeError
        types = set(map(type, items))
        if str in types or bytes in types:
            sized = items if len(types) == 1 else (item for item in items if type(item) in (str, bytes))
            self._characters += sum(map(len, sized))
        if self._characters > MAX_CONFIG_BYTES:
            raise _TooLargeError
        return types <= self._scalars

    def _sequence(self, items: Collection[object], note: Note) -> tuple[list[Any], Note]:
        if self._count(items):
            return list(items), note
        flats = list(map(self._flat, items))
        notes = {str(index): inner for index, (_, inner) in enumerate(flats) if inner}
        return [value for value, _ in flats], note | {"items": notes} if notes else note

    def _mapping(self, items: Mapping[Any, Any], note: Note) -> tuple[Any, Note]:
        is_flat, kinds = self._count(items.values()), set(map(type, items))
        if not kinds <= self._keys or (len(kinds) > 1 and len(set(map(str, items))) < len(items)):
            return self._sequence([list(pair) for pair in items.items()], note | {"pairs": True})
        values, notes = dict(items), {}
        for key, item in () if is_flat else items.items():
            values[key], inner = self._flat(item)
            if inner:
                notes[str(key)] = inner
        flat: Any = values, note | {"items": notes} if notes else note
        if isinstance(target := trust.already_imported(values.get("_target_")), type):
            for name in unsaved_names(target):
                flat = without(flat, steps(name))
        return flat  # type: ignore[no-any-return]

    def _builtin(self, value: Any, base: type) -> Flat:
        note: Note = {"type": _BUILTIN_NAMES[base]}
        if isinstance(value, defaultdict):
            note["factory"] = _embedded(value.default_factory)
        elif isinstance(value, deque):
            note["maxlen"] = value.maxlen
        elif isinstance(value, set | frozenset) and len(value) <= MAX_CONFIG_VALUES:
            value = sorted(value, key=repr)  # so that every process stores the same
        is_mapping = isinstance(value, dict | MappingProxyType)
        values, note = self._mapping(value, note) if is_mapping else self._sequence(value, note)
        return values, None if note in ({"type": "dict"}, {"type": "list"}) else note

    def _subclass(self, value: Any, base: Any) -> Flat:
        """A named tuple, an attribute dict or any other subclass of a builtin."""
        cls = type(value)
        if hasattr(cls, "n_sequence_fields"):  # a tuple that is written in C, such as `torch.max` gives
            raise ConfigError(f"a config cannot hold a value of type {cls.__name__}")
        if base in (str, int, float):
            values, inner = (str.__str__ if base is str else base)(value), None
        else:
            values, inner = self._builtin(value, base)
        note = {"type": _BUILTIN_NAMES[base], **(inner or {}), "class": trust.remember(cls)}
        if isinstance(value, dict) and getattr(value, "__dict__", None) is value:
            note["attributes"] = "itself"
        elif isinstance(value, dict) and value and _attributes(value).keys() == value.keys():
            note["attributes"] = "items"
        elif state := _attributes(value):
            note["state"] = _embedded(state)
        return values, note

    def _record(self, value: Any) -> tuple[Any, Note]:
        is_dataclass = dataclasses.is_dataclass(value) and not is_transformers_config(type(value))
        note: Note = {"type": "dataclass" if is_dataclass else "record", "class": trust.remember(type(value))}
        attributes = _attributes(value)
        if is_pydantic(type(value)):
            note["fields_set"] = sorted(attributes.pop("__pydantic_fields_set__"))
            note["private"] = _embedded(attributes.pop("__pydantic_private__", None))
            attributes |= attributes.pop("__pydantic_extra__", None) or {}
        return self._mapping(attributes, note)

    def _omegaconf(self, value: Any) -> Flat:
        from neuraltypes.configs import containers

        values, note = self._flat(containers.salvaged(value))
        note = note or {"type": type(values).__name__}
        return values, note | {"omegaconf": containers.flags_of(value)}

    def _shareable(self, value: Any) -> Flat:
        """A module, an array or a record. If it is passed twice, it must come back as one object."""
        if isinstance(value, Configurable):
            values, note = value._flat_config()
        elif isinstance(value, nn.Module):
            values, note = self._layer(value)
        elif array_values.is_array(value):
            values, note = array_values.flatten(value)
            self._values += math.prod(note.get("shape", ()))
        else:
            values, note = self._record(value)
        _, first = self._shared.setdefault(id(value), (value, note))
        if first is not note and not array_values.is_scalar(note):
            first["id"] = note["id"] = id(value)
        return values, note

    def _layer(self, layer: nn.Module) -> tuple[Any, Note]:
        config = {"_target_": trust.remember(type(layer)), "_recursive_": False, **_layer_arguments(layer)}
        return self._mapping(config, {"type": "call", "owner": config["_target_"]})


def _layer_arguments(layer: nn.Module) -> Config:
    """The constructor arguments of one of torch's containers, or of a layer with no weights."""
    cls, children = type(layer), layer._modules
    parameters = keyword_parameters(cls)
    buffers = [tensor for name, tensor in layer._buffers.items() if name not in parameters]
    has_state = any(tensor is not None for tensor in (*layer._parameters.values(), *buffers))
    has_hooks = layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer)
    is_bare = cls.__init__ is nn.Module.__init__ and vars(layer).keys() == vars(nn.Identity()).keys()
    if (is_bare or cls.__module__.startswith("torch.nn.modules.")) and not has_state and not has_hooks:
        if cls is nn.Sequential:
            return {"_args_": [OrderedDict(children)]}
        if cls in (nn.ModuleList, nn.ModuleDict):
            return {"modules": list(children.values()) if cls is nn.ModuleList else dict(children)}
        if not children and all(hasattr(layer, name) or p.default is None for name, p in parameters.items()):
            return {name: getattr(layer, name) for name in parameters if hasattr(layer, name)}
    raise ConfigError(f"{cls.__name__} is no NeuralModule, so what built it is unknown")


def _embedded(value: object) -> list[Any]:
    from_json = flatten_for_json(value)
    for note in notes_in(from_json[1]):
        if note["type"] == "unstored":
            raise ConfigError(note["why"])
    return list(from_json)


def _member_name(member: enum.Enum) -> str | int:
    """A combination of flags has no name of its own, and is stored as its number."""
    if member.name in type(member).__members__:
        return member.name
    if not isinstance(member, enum.Flag):
        raise ConfigError(f"{member!r} is not among the members of its class")
    return member.value


def _attributes(value: object) -> dict[str, Any]:
    """What the object holds in its slots and its `__dict__`, without what it has only cached."""
    attributes = {}
    for name, slot in slots_of(type(value)).items():
        with suppress(AttributeError):  # it has not been set
            attributes[name] = slot.__get__(value)
    attributes |= getattr(value, "__dict__", {})
    attributes.pop("__orig_class__", None)
    attributes.pop("_attrs_cached_hash", None)
    return {
        name: attribute
        for name, attribute in attributes.items()
        if not isinstance(getattr(type(value), name, None), functools.cached_property)
    }
