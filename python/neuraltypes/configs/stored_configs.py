"""The config that builds an object again, as an archive stores it and as `to_config_dict` gives it."""

import os
import re
import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from neuraltypes.configs import origins
from neuraltypes.configs.constructors import Configurable, accepts, class_of, has_own, require_config, takes
from neuraltypes.configs.flattening import TOO_DEEP, TOO_LARGE, flatten
from neuraltypes.configs.notes import TYPES, Flat, Note, is_record, note_at, notes_in, unstored
from neuraltypes.configs.origins import Origin
from neuraltypes.configs.trust import is_dotted_name, is_local, name_of, remember
from neuraltypes.configs.values import (
    MAX_CONFIG_BYTES,
    MAX_CONFIG_DEPTH,
    MAX_CONFIG_VALUES,
    QUESTION_MARKS,
    Config,
    Place,
    calls_resolver,
    dotted,
    entries,
    is_missing,
    map_entries,
    texts,
)
from neuraltypes.models.errors import ConfigError
from neuraltypes.types.exceptions import NeuralTypeWarning

_SPELLED_IN_YAML = {"call", "config", "dict", "list", "tuple", "Size", "path", "object", "structured", "text"}
_SPELLED_IN_YAML |= {"OrderedDict", "defaultdict", "mappingproxy", "str", "int", "float"}
"""The types whose plain form serves a constructor in their place, as it does under Hydra."""
_SURROGATE = re.compile("[\ud800-\udfff]")


@dataclass(frozen=True)
class StoredConfig:
    config: Config
    """Plain values, for the YAML file."""
    arguments: Note
    """The note on their types and on the defaults, for the manifest."""
    unstored: dict[str, str]
    """Why each argument that a restore must be given could not be stored."""

    def warn(self, path: object) -> None:
        if self.unstored:
            reasons = "; ".join(f"{name!r}, since {why}" for name, why in list(self.unstored.items())[:8])
            example = next(iter(self.unstored))
            warnings.warn(
                f"{path} has the weights, but not {reasons}. To restore it, pass "
                f"arguments={{{example!r}: ...}} to restore_from, or build the model and call load_weights",
                NeuralTypeWarning,
                skip_file_prefixes=(os.path.dirname(os.path.dirname(__file__)),),
            )


def config_to_store(model: Any) -> StoredConfig:
    """What cannot be stored is marked and listed. It does not make this raise."""
    require_config(type(model))
    config, note = _for_class(flat_config(model), class_of(model))
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if parts := _defaults_of_parts(modules[1:]):
        note = note | {"parts": parts}
    has_modules = sum("owner" in inner for inner in notes_in(note)) > 1
    checker = _Checker(_unregistered_classes(modules) if has_modules else set())
    is_cfg = "_target_" not in config and takes(class_of(model), "cfg")
    config, note = checker.top(config, note, ("cfg",) if is_cfg else ())
    return StoredConfig(config, note, checker.unstored | checker.local)


def config_for_user(model: Any, *, is_overridable: bool = False) -> Config:
    """What `to_config_dict` holds. If `is_overridable`, the class's own version of that method is asked."""
    require_config(type(model))
    checker = _Checker(set(), is_archive=False)
    config, note = checker.top(*flat_config(model, is_overridable=is_overridable), ())
    for name, why in checker.unstored.items():
        raise ConfigError(
            f"{class_of(model).__name__} has no config, because of its argument {name!r}: {why}. "
            "Build it with from_config_dict, or have its constructor set self._cfg"
        )
    return with_types(config, note)


def with_types(config: Config, note: Note | None) -> Config:
    """The config, with its note under `_types_` if its plain values would mislead a constructor."""

    def is_spelled(inner: Note) -> bool:
        is_scalar = (
            inner["type"] == "numpy" and "shape" not in inner and "complex" not in inner.get("dtype", "")
        )
        is_special = "pairs" in inner or (inner is not note and "owner" in inner)
        is_named_tuple = inner["type"] == "tuple" and "class" in inner
        return (inner["type"] in _SPELLED_IN_YAML or is_scalar) and not is_special and not is_named_tuple

    return config if all(map(is_spelled, notes_in(note))) else config | {TYPES: note}


def flat_config(model: Any, *, is_overridable: bool = True) -> Origin:
    """The config that the object keeps, or else what it was built with."""
    cls = class_of(model)
    origin = origins.origin_of(model, cls)
    if is_overridable and has_own(cls, "to_config_dict"):
        config, note = _own_config(model, origin)
    elif (kept := _kept_config(model, cls)) is not None:
        config, note = _from_kept(flatten(kept), origin, cls)
    else:
        config, note = _from_origin(origin, cls)
    defaults = origin[1].get("defaults", {}) if origin else {}
    return origins.scrubbed((config, note | {"owner": remember(cls), "defaults": defaults}), cls)


def _kept_config(model: Any, cls: type) -> object:
    kept = getattr(model, "_cfg", None)
    return getattr(model, "cfg", None) if kept is None and takes(cls, "cfg") else kept


def _own_config(model: Any, origin: Origin | None) -> Origin:
    try:
        config, note = flatten(model.to_config_dict())
    except ConfigError as error:
        config, note = unstored(str(error))
    if not isinstance(config, dict):
        return {}, note if is_missing(config) and note else unstored("to_config_dict gave no mapping")[1]
    if TYPES in config:
        return config, config.pop(TYPES)
    # The method may have started from ours, which gives a tuple as a list.
    given, known = origin or ({}, {})
    same = {str(key): note_at(known, key) for key in config if key in given and given[key] == config[key]}
    items = (note or {}).get("items", {}) | {key: inner for key, inner in same.items() if inner}
    return config, {"type": "call" if known.get("type") == "call" else "config", "items": items}


def _from_kept(kept: Flat, origin: Origin | None, cls: type) -> Origin:
    config, note = kept[0], kept[1] or {"type": "dict"}
    if not isinstance(config, dict):
        return _from_origin(origin, cls)
    takes_cfg = takes(cls, "cfg")
    name = "config" if takes(cls, "config") and not takes_cfg else "cfg"
    values, whole = origin or ({}, {"type": "call"})
    if "_target_" in config:  # it builds this object, unless it is only the argument of that name
        is_whole = name in config or not (takes_cfg or name in values)
    else:
        is_whole = not takes_cfg and _is_keywords(config, cls)
    if is_whole:
        return config, {"type": "config", "items": note.get("items", {})}
    if takes_cfg and "_target_" not in values and whole["type"] == "config":
        values, whole = {}, {"type": "call"}
    # The constructor has other arguments beside its config, or calls it something else, or makes it itself.
    given, given_note = values.get(name), note_at(whole, name) or {"type": "dict"}
    if isinstance(given, dict) and "owner" not in given_note:
        config, note = _as_given((config, note), (given, given_note))
    elif given_note["type"] != "unstored" and (given is not None or not (name in values or takes_cfg)):
        return _from_origin(origin, cls)
    items = whole.get("items", {}) | {name: note}
    return _from_origin((values | {name: config}, whole | {"items": items}), cls)


def _as_given(kept: Origin, given: Origin) -> Origin:
    """A kept config, in the type that the constructor took before it converted it."""
    (values, note), (given_values, given_note) = kept, given
    kinds = {(each["type"], each.get("class"), "omegaconf" in each) for each in (note, given_note)}
    if len(kinds) == 1 or any(inner["type"] == "unstored" for inner in notes_in(given_note)):
        return kept
    if not given_values.keys() <= values.keys():
        return given  # what is kept is no version of it
    same = [key for key in given_values if values[key] == given_values[key]]
    items = note.get("items", {}) | {str(key): note_at(given_note, key) for key in same}
    return values, given_note | {"items": {key: inner for key, inner in items.items() if inner}}


def _is_keywords(config: Config, cls: type) -> bool:
    """Whether the config that an object keeps is meant for a constructor that takes no `cfg`."""
    if has_own(cls, "from_config_dict"):
        return True
    keywords = {key: value for key, value in config.items() if key != "target" or takes(cls, key)}
    if any(takes(base, "cfg") for base in cls.__mro__) and not all(takes(cls, key) for key in keywords):
        return False  # it is what the constructor has made for its base class
    return accepts(cls, [], ({"trainer": None} if takes(cls, "trainer") else {}) | keywords)


def _from_origin(origin: Origin | None, cls: type) -> Origin:
    if origin is None:
        return {}, unstored("compiled code made the model")[1]
    values, note = origin
    if note["type"] != "call":
        return origin
    cfg, cfg_note = values.get("cfg"), note_at(note, "cfg") or {"type": "dict"}
    is_whole = isinstance(cfg, dict) and "_target_" not in cfg and "owner" not in cfg_note
    if values.keys() == {"cfg"} and is_whole and takes(cls, "cfg"):  # NeMo's form
        return cfg, cfg_note  # type: ignore[return-value]
    config: Config = {"_target_": name_of(cls)}
    if any(isinstance(value, dict | list) for value in values.values()):
        # These matter to one who builds the config without its note.
        is_dotted = any("omegaconf" in inner or inner["type"] == "object" for inner in notes_in(note))
        config |= {"_recursive_": False, "_convert_": "none" if is_dotted else "all"}
    return config | values, note


def _for_class(flat: Origin, cls: type) -> Origin:
    """The config as it is stored for a model of this class, even if it names one of the class's bases."""
    config, note = flat
    key = "_target_" if "_target_" in config else "target"
    name = config[key].rpartition(".")[2] if is_dotted_name(config.get(key)) else None
    if name not in {base.__name__ for base in cls.__mro__}:
        return flat
    if key == "_target_":
        return flat if name == cls.__name__ else (config | {key: name_of(cls)}, note)
    if not takes(cls, "cfg"):
        return flat
    # NeMo refuses a `target` from outside NeMo, even the calling class. The note keeps it instead.
    return {other: config[other] for other in config if other != key}, note | {"target": config[key]}


def _defaults_of_parts(modules: list[nn.Module]) -> dict[str, Any]:
    """By class, the defaults of the submodules that were built from a part of the config."""
    notes = [
        (class_of(module), module._origin[1])
        for module in modules
        if isinstance(module, Configurable) and isinstance(module._origin, tuple) and len(module._origin) == 2
    ]
    return {
        name_of(cls): note["defaults"] for cls, note in notes if note.get("is_built") and note["defaults"]
    }


def _unregistered_classes(modules: list[nn.Module]) -> set[str]:
    """Those of the modules that a model holds, in a list or a record, whose weights it does not save."""
    registered, found = set(map(id, modules)), set()
    queue = [value for module in modules for key, value in vars(module).items() if key != "_origin"]
    for value in queue:
        if id(value) in registered:
            continue
        registered.add(id(value))
        if isinstance(value, nn.Module):
            if isinstance(value, Configurable) and value.state_dict():
                found.add(name_of(class_of(value)))
        elif isinstance(value, dict | list | tuple):
            queue.extend(value.values() if isinstance(value, dict) else value)
        elif is_record(type(value)):
            queue.extend(getattr(value, "__dict__", {}).values())
    return found


class _Checker:
    """Copies a flat config. What no reader would accept is marked as unstored in the copy."""

    def __init__(self, unregistered: set[str], *, is_archive: bool = True) -> None:
        self.unstored: dict[str, str] = {}
        self.local: dict[str, str] = {}
        """What only this process can restore."""
        self._unregistered, self._is_archive = unregistered, is_archive
        self._values = self._bytes = 0

    def top(self, config: Config, note: Note, place: Place) -> Origin:
        if note["type"] == "unstored":
            self.unstored["cfg" if place else "NAME"] = note["why"]
        self._note_local(note.get("class"), place)
        if not all(map(_is_unicode, config)):
            return self.top({}, note | unstored("one of its keys is no Unicode text")[1], place)
        values, items = {}, {}
        for key, value in config.items():
            before = self._values, self._bytes
            flat = self._copy(value, note_at(note, key), (*place, key))
            if self._values > MAX_CONFIG_VALUES or self._bytes > MAX_CONFIG_BYTES:
                self._values, self._bytes = before
                flat = self._copy(*unstored(TOO_LARGE), (*place, key))
            values[key], items[str(key)] = flat
        return values, _with_items(note, items, is_sequence=False)

    def _copy(self, value: Any, note: Note | None, place: Place) -> Flat:
        if why := self._fault(value, note, place):
            value, note = unstored(why)
        # An upper bound on the size of the YAML, with its key, its indentation and its escapes.
        self._values += 1
        self._bytes += 2 * len(place) + _yaml_size(place[-1]) + _yaml_size(value)
        if note:
            if note["type"] == "unstored" and is_missing(value):
                self.unstored[dotted(place)] = note["why"]
            name = value if note["type"] == "callable" else note.get("class", note.get("owner"))
            self._note_local(name, place)
        if not isinstance(value, dict | list):
            is_escaped = type(value) is str and value.endswith("\\???") and QUESTION_MARKS.fullmatch(value)
            return value, {"type": "text", "value": value} if is_escaped and not note else note
        is_mapping = isinstance(value, dict)
        self._values += len(value) * is_mapping
        flats = {key: self._copy(item, note_at(note, key), (*place, key)) for key, item in entries(value)}
        items = {str(key): inner for key, (_, inner) in flats.items()}
        if note or any(items.values()):
            note = _with_items(note or {"type": type(value).__name__}, items, is_sequence=not is_mapping)
        return map_entries(lambda key, _: flats[key][0], value), note

    def _fault(self, value: Any, note: Note | None, place: Place) -> str | None:
        if len(place) >= MAX_CONFIG_DEPTH and isinstance(value, dict | list):
            return TOO_DEEP
        if note and note.get("owner") in self._unregistered:
            return "it is not a submodule, so its weights are not saved"
        if type(value) is int and value.bit_length() > 14_000:
            return "Python does not write a number of so many digits"
        if not self._is_archive:
            return None
        kept = [note.get(key) for key in ("state", "private")] if note else []
        if (type(value) is str and calls_resolver(value)) or any(calls_resolver(t) for _, t in texts(kept)):
            return "it reads as a call of a resolver, which an archive may not hold"
        if not all(map(_is_unicode, value if isinstance(value, dict) else [value])):
            return "it is no Unicode text"
        return None

    def _note_local(self, name: object, place: Place) -> None:
        if isinstance(name, str) and is_local(name):
            self.local[dotted(place)] = f"another process cannot import the class {name}"


def _with_items(note: Note, items: dict[str, Note | None], *, is_sequence: bool) -> Note:
    note = {key: value for key, value in note.items() if key not in ("items", "each")}
    inner = list(items.values())
    if is_sequence and inner and inner[0] and inner.count(inner[0]) == len(inner):
        return note | {"each": inner[0]}
    return note | {"items": {key: item for key, item in items.items() if item}} if any(inner) else note


def _is_unicode(value: object) -> bool:
    return not isinstance(value, str) or value.isascii() or not _SURROGATE.search(value)


def _yaml_size(value: object) -> int:
    if isinstance(value, str):
        return 4 + len(value) * (2 if value.isascii() and value.isprintable() else 10)
    return 16 + 2 * len(value) if isinstance(value, bytes) else 12 + 12 * isinstance(value, float)
