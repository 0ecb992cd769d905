"""Converts between a config's values and omegaconf's containers.

Where omegaconf's releases differ, on tuples and on escaping `???`, this asks the one that is installed.
"""

import dataclasses
import re
from collections import ChainMap, UserDict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from types import MappingProxyType
from typing import Any

from omegaconf import AnyNode, DictConfig, OmegaConf, flag_override
from omegaconf.errors import OmegaConfBaseException, ValidationError

from neuraltypes.configs.notes import is_schema
from neuraltypes.configs.trust import importable_name
from neuraltypes.configs.values import (
    MAX_CONFIG_DEPTH,
    MISSING,
    QUESTION_MARKS,
    Config,
    EscapedMissing,
    Structured,
    is_container,
    is_missing,
    is_omegaconf,
    map_entries,
    map_texts,
    texts,
)
from neuraltypes.models.errors import ConfigError

OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
"""The start of an interpolation, with the backslashes before it. An odd number escapes it."""

_ESCAPES_MISSING = OmegaConf.create(["\\???"])[0] == MISSING
_TUPLE: Any = type(OmegaConf.to_container(OmegaConf.create([()]))[0])  # type: ignore[index]
_MAPPINGS = dict, MappingProxyType, ChainMap, UserDict
"""The mappings that are converted. Any other may be a lazy data set or a file, which would be loaded."""


def from_user(config: object) -> Config:
    """The values of a config that the caller handed in, with its interpolations and resolvers run.

    As in Hydra, it may hold objects, and a dataclass in it is a structured config.
    """
    if is_omegaconf(config):
        values = resolved(config)
    else:
        values = _as_omegaconf_takes(dict(config) if isinstance(config, Mapping) else config)
        if is_container(values) and any(_is_special(text) for _, text in texts(values)):
            values = resolved(_create(values))
    if not isinstance(values, dict):
        raise ConfigError(f"a config is a dict or a DictConfig, not a {type(config).__name__}")
    return values


def _as_omegaconf_takes(value: Any, depth: int = 0, key: object = None) -> Any:
    if depth > MAX_CONFIG_DEPTH:
        raise ConfigError(f"a config may nest at most {MAX_CONFIG_DEPTH} levels deep")
    if key == "_target_":
        return importable_name(value) or value
    if is_omegaconf(value):
        return escaped(resolved(value))
    if isinstance(value, type) and is_schema(value) and depth == 0:
        with _as_config_errors():
            return escaped(resolved(OmegaConf.structured(value)))
    if is_schema(type(value)) and not callable(value):
        fields = getattr(value, "__attrs_attrs__", None) or dataclasses.fields(value)
        value = Structured(type(value), {field.name: getattr(value, field.name, MISSING) for field in fields})
    elif isinstance(value, _MAPPINGS) and type(value) is not Structured:
        value = dict(value)
    elif type(value) is tuple:
        value = _TUPLE(value)
    if not is_container(value):
        return value
    return map_entries(lambda key, item: _as_omegaconf_takes(item, depth + 1, key), value)


def _is_special(text: str) -> bool:
    return "${" in text or text.endswith("\\???")


def resolved(container: Any) -> Any:
    """The values in one of omegaconf's containers."""
    with _as_config_errors():
        return _marked(OmegaConf.to_container(container, resolve=True), container)


def salvaged(container: Any) -> Any:
    """Like `resolved`, but with a `ConfigError` in place of each value that cannot be resolved."""

    def value_at(key: Any, raw: Any) -> Any:
        try:
            with _as_config_errors():
                value = raw if is_missing(raw) else container[key]
            return (salvaged if is_container(raw) else resolved)(value) if is_omegaconf(value) else value
        except ConfigError as error:
            return ConfigError(f"its interpolation fails: {error}")

    try:
        return resolved(container)
    except ConfigError:
        return map_entries(value_at, _with_schema(OmegaConf.to_container(container), container))


def _with_schema(values: Any, node: Any) -> Any:
    schema = OmegaConf.get_type(node)
    return Structured(schema, values) if schema and is_schema(schema) else values


def _marked(values: Any, node: Any) -> Any:
    """Puts back what `to_container` leaves out: schemas, and which `???` is only text."""

    def marked(key: Any, value: Any) -> Any:
        if is_missing(value) and not OmegaConf.is_missing(node, key):
            return EscapedMissing(value)
        return _marked(value, node[key]) if is_container(value) else value

    if not is_omegaconf(node) or not is_container(values):  # a resolver may give a dict
        return values
    return map_entries(marked, _with_schema(values, node))


def flags_of(container: Any) -> dict[str, bool]:
    flags = {"struct": OmegaConf.is_struct(container), "readonly": OmegaConf.is_readonly(container)}
    return {name: value for name, value in flags.items() if value is not None}


def escaped(values: Any) -> Any:
    """The values as omegaconf must be given them, so that it reads each text as it stands."""
    return map_texts(_escaped, values)


def _escaped(text: str) -> str:
    return OPENING.sub(r"\1\1\\${", text) if "${" in text else escape_missing(text)


def escape_missing(text: str) -> str:
    needs_escape = _ESCAPES_MISSING and not is_missing(text) and QUESTION_MARKS.fullmatch(text)
    return "\\" + text if needs_escape else str(text)


def unescape_missing(text: str) -> str:
    if not _ESCAPES_MISSING or text == MISSING or not QUESTION_MARKS.fullmatch(text):
        return text
    return EscapedMissing(MISSING) if text[1:] == MISSING else text[1:]


def container(values: Any, flags: Mapping[str, bool] | None = None) -> Any:
    """One of omegaconf's containers that reads as `values`, which may include objects."""
    made = _create(escaped(values))
    for name, set_flag in ("struct", OmegaConf.set_struct), ("readonly", OmegaConf.set_readonly):
        if flags and name in flags:
            set_flag(made, bool(flags[name]))
    return made


def dict_config(values: Config) -> DictConfig:
    return container(values)  # type: ignore[no-any-return]


def instance(values: Structured) -> object:
    """An instance of the schema, made by its constructor."""
    with _as_config_errors():
        return OmegaConf.to_object(container(values))


def _create(values: Any) -> Any:
    with _as_config_errors():
        try:
            return _node(values, None)
        except ValidationError:
            return _node(values, {"allow_objects": True})


def _node(values: Any, flags: dict[str, bool] | None) -> Any:
    def content(value: Any) -> Any:
        if type(value) is Structured:
            return _node(value, flags)
        if flags and is_schema(value if isinstance(value, type) else type(value)):
            return AnyNode(value, flags=flags)  # or omegaconf would take it for a structured config
        return map_entries(lambda _, item: content(item), value) if is_container(value) else value

    items = map_entries(lambda _, item: content(item), values)
    if type(values) is not Structured:
        return OmegaConf.create(items, flags=flags)
    if not any(type(item) is AnyNode for item in items.values()):
        with suppress(OmegaConfBaseException, NameError, TypeError):
            typed = OmegaConf.structured(values.schema, flags=flags)
            with flag_override(typed, ["readonly", "struct"], [False, False]):
                for key, item in items.items():
                    OmegaConf.update(typed, str(key), item, merge=False)
            return typed
    # omegaconf cannot read the fields' annotations, or the values do not fit them, as when a nested
    # `_target_` has been built. Hydra makes its nodes in this way too.
    untyped = OmegaConf.create(dict(items), flags=flags)
    untyped._metadata.object_type = values.schema
    return untyped


@contextmanager
def _as_config_errors() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        problem = str(error).partition("\n")[0]
        raise ConfigError(f"{error.full_key}: {problem}" if error.full_key else problem) from error
