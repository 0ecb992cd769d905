"""The config that builds an object again, as an archive stores it and as `to_config_dict` gives it."""

import os
import warnings
from dataclasses import dataclass
from typing import Any

from torch import nn

from neuraltypes.configs import array_values, kept_configs, origins
from neuraltypes.configs.constructors import Configurable, accepts, class_of, has_own, require_config, takes
from neuraltypes.configs.flattening import flatten
from neuraltypes.configs.notes import TYPES, Flat, Note, is_record, note_at, notes_in, unstored
from neuraltypes.configs.origins import Origin
from neuraltypes.configs.storable import Sanitizer
from neuraltypes.configs.trust import is_dotted_name, name_of, remember
from neuraltypes.configs.values import Config, is_missing, texts
from neuraltypes.models.errors import ConfigError
from neuraltypes.types.exceptions import NeuralTypeWarning

_PLAIN_IS_ENOUGH = {
    *("call", "config", "dict", "OrderedDict", "defaultdict", "mappingproxy", "dataclass", "structured"),
    *("list", "tuple", "Size", "path", "str", "int", "float"),
}
"""The types for which a constructor can be given the plain value instead, as Hydra would give it."""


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
    """The config for an archive. An argument that cannot be stored is listed in the result, not raised."""
    require_config(type(model))
    config, note = _for_class(flat_config(model), class_of(model))
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if parts := _defaults_of_parts(modules[1:]):
        note = note | {"parts": parts}
    has_modules = sum("owner" in inner for inner in notes_in(note)) > 1
    sanitizer = Sanitizer(_unregistered_classes(modules) if has_modules else set())
    is_cfg = "_target_" not in config and takes(class_of(model), "cfg")
    config, note = sanitizer.sanitized(config, note, ("cfg",) if is_cfg else ())
    return StoredConfig(config, note, sanitizer.unstored | sanitizer.local)


def config_for_user(model: Any, *, is_overridable: bool = False) -> Config:
    """What `to_config_dict` holds. If `is_overridable`, the class's own version of that method is asked."""
    require_config(type(model))
    sanitizer = Sanitizer(set(), is_archive=False)
    config, note = sanitizer.sanitized(*flat_config(model, is_overridable=is_overridable), ())
    for name, why in sanitizer.unstored.items():
        raise ConfigError(
            f"{class_of(model).__name__} has no config, because of its argument {name!r}: {why}. "
            "Build it with from_config_dict, or have its constructor set self._cfg"
        )
    return with_types(config, note)


def with_types(config: Config, note: Note | None) -> Config:
    """The config, with its note under `_types_` if its plain values would mislead a constructor."""

    def is_plain_enough(inner: Note) -> bool:
        is_scalar = array_values.is_scalar(inner) and "complex" not in inner.get("dtype", "complex")
        is_special = "pairs" in inner or "state" in inner or (inner is not note and "owner" in inner)
        is_named_tuple = inner["type"] == "tuple" and "class" in inner
        return (inner["type"] in _PLAIN_IS_ENOUGH or is_scalar) and not is_special and not is_named_tuple

    return config if all(map(is_plain_enough, notes_in(note))) else config | {TYPES: note}


def flat_config(model: Any, *, is_overridable: bool = True) -> Origin:
    """The config that the object keeps, or else what it was built with."""
    cls = class_of(model)
    origin = origins.origin_of(model, cls)
    if is_overridable and has_own(cls, "to_config_dict"):
        config, note = _own_config(model, origin)
    elif (kept := kept_configs.flat(model, cls)) is not None:
        config, note = _from_kept(kept, origin, cls)
    else:
        config, note = _from_origin(origin, cls)
    defaults = origin[1].get("defaults", {}) if origin else {}
    return origins.scrubbed((config, note | {"owner": remember(cls), "defaults": defaults}), cls)


def _own_config(model: Any, origin: Origin | None) -> Origin:
    try:
        config, note = flatten(model.to_config_dict())
    except Exception as error:  # noqa: BLE001  (it must not cost the weights)
        config, note = unstored(f"to_config_dict raised {error!r}")
    if not isinstance(config, dict):
        return {}, note if is_missing(config) and note else unstored("to_config_dict gave no mapping")[1]
    if TYPES in config:
        return config, config.pop(TYPES)
    return _as_called(config, note, origin)


def _as_called(config: Config, note: Note | None, origin: Origin | None) -> Origin:
    """Add a note to keywords that the object supplies. One that equals its argument gets that one's type."""
    given, known = origin or ({}, {})
    same = {str(key): note_at(known, key) for key in config if key in given and given[key] == config[key]}
    items = (note or {}).get("items", {}) | {key: inner for key, inner in same.items() if inner}
    has_targets = any(len(place) > 1 and place[-1] == "_target_" for place, _ in texts(config))
    is_call = known.get("type") == "call"
    return config, {
        "type": "call" if is_call else "config",
        "items": items,
        "verbatim": is_call and not has_targets,
    }


def _from_kept(kept: Flat, origin: Origin | None, cls: type) -> Origin:
    config, note = kept[0], kept[1] or {"type": "dict"}
    if not isinstance(config, dict):
        return _from_origin(origin, cls)
    takes_cfg = takes(cls, "cfg")
    name = "config" if takes(cls, "config") and not takes_cfg else "cfg"
    values, whole = origin or ({}, {"type": "call"})
    if "_target_" in config:  # the config describes this object, unless it is just the `cfg` argument
        is_whole = name in config or not (takes_cfg or name in values)
    else:
        is_whole = not takes_cfg and _is_keywords(config, cls)
    if is_whole:
        return _as_called(config, note, origin)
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
        return given  # the kept config was not made from the argument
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
        # These directives are for Hydra and NeMo, which build the config without its note.
        is_dotted = any("omegaconf" in inner or inner["type"] == "dataclass" for inner in notes_in(note))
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
    """The classes of the modules whose weights are not saved, since they are in a list or a record."""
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
