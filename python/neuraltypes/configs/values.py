"""Plain values: what YAML holds, with every interpolation resolved. Configs travel in this form."""

import dataclasses
import enum
import numbers
import os
from collections import ChainMap, UserDict
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

from neuraltypes.configs.limits import MAX_CONFIG_DEPTH
from neuraltypes.models.errors import ConfigError

type Config = dict[Any, Any]
type Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""

_SCALARS = frozenset({str, int, float, bool, bytes, type(None)})
_MAPPINGS = dict, MappingProxyType, ChainMap, UserDict
"""Any other `Mapping` may be a data set or a file, which reading would load."""
_NUMPY_SCALARS: dict[type, type] = {numbers.Integral: int, numbers.Real: float, str: str}


def is_omegaconf(value: object) -> bool:
    """Whether this is a `DictConfig` or a `ListConfig`, without importing omegaconf to find out."""
    return type(value).__module__.startswith("omegaconf.")


def plain(value: Any, depth: int = 0) -> Any:
    """A deep copy made of dicts, lists and scalars. Raises `ConfigError` for what has no such form."""
    if type(value) in _SCALARS:
        return value
    if depth > MAX_CONFIG_DEPTH:
        raise ConfigError(f"a config cannot nest more than {MAX_CONFIG_DEPTH} levels deep")
    if is_omegaconf(value):
        from neuraltypes.configs.containers import resolved

        return plain(resolved(value), depth)
    if isinstance(value, _MAPPINGS) and _is_flat(value):
        items = value.items()
        return dict(items) if _is_flat(value.values()) else {k: plain(item, depth + 1) for k, item in items}
    if isinstance(value, list | tuple) and not hasattr(value, "_fields"):  # a list would lose the names
        return list(value) if _is_flat(value) else [plain(item, depth + 1) for item in value]
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and not callable(value):
        return plain({field.name: getattr(value, field.name) for field in dataclasses.fields(value)}, depth)
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if not isinstance(value, enum.Enum):
        for kind, convert in _NUMPY_SCALARS.items():
            if isinstance(value, kind):
                return convert(value)
    raise ConfigError(f"a config cannot hold a value of type {type(value).__name__}")


def _is_flat(values: Iterable[object]) -> bool:
    return _SCALARS.issuperset(map(type, values))


def texts(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """Each string among the values, with its place."""
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, dict | list):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from texts(item, (*place, key))


def map_texts(change: Callable[[str], str], value: Any) -> Any:
    """A copy in which `change` has replaced each string among the values."""
    if isinstance(value, dict):
        return {key: map_texts(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_texts(change, item) for item in value]
    return change(value) if isinstance(value, str) else value


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def steps(key: str) -> list[str]:
    """The parts of a key such as `layers[0].path` or `layers.0.path`."""
    return key.replace("[", ".").replace("]", "").split(".")


def put(config: Any, place: Place, value: object) -> None:
    """Set the value at a place, making the mappings on the way to it."""
    key, *rest = place
    if isinstance(config, list):
        key = int(key)
    elif rest and config.get(key) is None:
        config[key] = {}
    if rest:
        put(config[key], tuple(rest), value)
    else:
        config[key] = value
