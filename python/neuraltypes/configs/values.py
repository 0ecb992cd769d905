"""Plain values: what YAML holds, with every interpolation resolved. Configs travel in this form."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from os import PathLike
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from omegaconf import DictConfig

type Config = dict[Any, Any]
type Place = tuple[Any, ...]
"""The keys and indices that lead to a value."""
type Override = str | PathLike[str] | Mapping[str, Any] | DictConfig | None
"""A config to use in place of an archive's, or its YAML file."""
type Trusted = Iterable[str | ModuleType | Callable[..., Any]]
"""Packages, modules, classes and functions, or their dotted names."""

MAX_CONFIG_BYTES = 64 * 2**20
MAX_CONFIG_VALUES = 2_000_000
MAX_CONFIG_DEPTH = 64

SCALARS: frozenset[type] = frozenset({str, int, float, bool, bytes, type(None)})
MISSING = "???"
"""What omegaconf takes for a value that has not been given yet."""
QUESTION_MARKS = re.compile(r"\\*\?\?\?")
"""The texts that omegaconf 2.4 escapes with one more backslash."""

_STEP = re.compile(r"(?:\\[.\[\]]|[^.\[\]])+")
_ESCAPED_IN_STEP = re.compile(r"\\([\\.\[\]=])")
_PUNCTUATION = re.compile(r"\$\{|[}:]")


class EscapedMissing(str):
    """The text ??? where it is known to be a value, and not the mark of a missing one."""


class Structured(dict[Any, Any]):
    """The values of a structured config, with the dataclass or attrs class that is its schema."""

    def __init__(self, schema: type, items: Any) -> None:
        super().__init__(items)
        self.schema = schema


def is_missing(value: object) -> bool:
    return type(value) is str and value == MISSING


def is_omegaconf(value: object) -> bool:
    """Whether this is one of omegaconf's containers, without importing omegaconf to find out."""
    return type(value).__module__.startswith("omegaconf.") and hasattr(type(value), "__getitem__")


def is_container(value: object) -> bool:
    """Whether a config's value holds others. A subclass, such as a named tuple, counts as an object."""
    return type(value) in (dict, list, tuple, Structured)


def entries(container: Any) -> Iterable[tuple[Any, Any]]:
    return container.items() if isinstance(container, dict) else enumerate(container)


def map_entries(change: Callable[[Any, Any], Any], container: Any) -> Any:
    """A container of the same kind, with `change(key, item)` in place of each item."""
    if not isinstance(container, dict):
        return type(container)([change(index, item) for index, item in enumerate(container)])
    items = {key: change(key, item) for key, item in container.items()}
    return Structured(container.schema, items) if isinstance(container, Structured) else items


def texts(value: Any, place: Place = ()) -> Iterator[tuple[Place, str]]:
    """Each string among the values, with its place."""
    if isinstance(value, str):
        yield place, value
    elif is_container(value):
        for key, item in entries(value):
            yield from texts(item, (*place, key))


def map_texts(change: Callable[[str], Any], value: Any) -> Any:
    """A copy in which `change` has replaced each string among the values."""
    if is_container(value):
        return map_entries(lambda _, item: map_texts(change, item), value)
    return change(value) if type(value) in (str, EscapedMissing) else value


def calls_resolver(text: str) -> bool:
    """Whether omegaconf could find a call such as `${oc.env:HOME}` here, were its escapes removed."""
    depth = 0
    for mark in _PUNCTUATION.findall(text) if "${" in text else ():
        if mark == ":" and depth:
            return True
        depth = max(0, depth + (mark == "${") - (mark == "}"))
    return False


def dotted(place: Place) -> str:
    return ".".join(map(str, place))


def steps(key: str) -> list[str]:
    """The parts of a key such as `layers[0].path` or `layers.0.path`. A backslash escapes a dot."""
    return [_ESCAPED_IN_STEP.sub(r"\1", step) for step in _STEP.findall(key)] or [key]


def located(node: Any, place: Place) -> Place:
    """The steps of a dotted name as the keys that are there, which may be numbers or have dots in them."""
    keys = {str(key): key for key, _ in entries(node)} if is_container(node) else {}
    for count in range(1, len(place) + 1):
        if (name := dotted(place[:count])) in keys and (
            count == len(place) or is_container(node[keys[name]])
        ):
            return keys[name], *located(node[keys[name]], place[count:])
    return place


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
