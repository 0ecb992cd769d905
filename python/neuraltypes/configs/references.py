"""Resolves the `${a.b}` references in an archive's config.

omegaconf is not given untrusted interpolations: it would run resolvers, and expand them without limit.
"""

import re
from typing import Any

from neuraltypes.configs import yaml_text
from neuraltypes.configs.containers import OPENING, unescape_missing
from neuraltypes.configs.values import (
    MAX_CONFIG_BYTES,
    MAX_CONFIG_DEPTH,
    MAX_CONFIG_VALUES,
    Config,
    Place,
    calls_resolver,
    dotted,
    steps,
    texts,
)
from neuraltypes.models.errors import ConfigError, UntrustedError

MAX_REFERENCES = 100_000
# Aliases and references let a few lines stand for millions of items, which omegaconf takes minutes to hold.
SPARE_ITEMS, ITEMS_PER_BYTE = 50_000, 4

_KEY = re.compile(r"\s*(\.*)([^\s{}:$]+)\s*")
_BRACE = re.compile(r"\$\{|\}")


def read(data: bytes, source: str) -> Config:
    """The config in untrusted YAML, with each reference replaced by its value. Errors name `source`."""
    config = yaml_text.parse(data, source)
    refuse_resolvers(config, source)
    values: Config = _Resolver(config, source, SPARE_ITEMS + ITEMS_PER_BYTE * len(data)).value(config, (), 0)
    refuse_resolvers(values, source)  # references can spell one out
    return values


def refuse_resolvers(config: Config, source: str) -> None:
    """Raise for a resolver call. Even an escaped one would run if a constructor copied its config."""
    for place, text in texts(config):
        if calls_resolver(text):
            raise UntrustedError(
                f"{source}: {dotted(place)} is {text[:80]!r}, but an archive's config may not call a "
                "resolver. Put the value itself there"
            )


class _Resolver:
    def __init__(self, root: Config, source: str, max_items: int) -> None:
        self._root, self._source, self._items_left = root, source, max_items
        self._values = self._characters = self._references = 0

    def value(self, node: Any, place: Place, depth: int) -> Any:
        self._values += 1
        self._characters += len(node) if isinstance(node, str) else 0
        self._items_left -= len(node) if isinstance(node, dict | list) else 0
        if self._values > MAX_CONFIG_VALUES or self._characters > MAX_CONFIG_BYTES or self._items_left < 0:
            raise self._error(place, "the config expands past the limit on its size")
        if depth > MAX_CONFIG_DEPTH:
            raise self._error(place, "its references go round in a circle, or nest too deep")
        if isinstance(node, dict):
            return {key: self.value(item, (*place, key), depth + 1) for key, item in node.items()}
        if isinstance(node, list):
            return [self.value(item, (*place, index), depth + 1) for index, item in enumerate(node)]
        if not isinstance(node, str):
            return node
        return self._text(node, place, depth) if "${" in node else unescape_missing(node)

    def _text(self, text: str, place: Place, depth: int) -> Any:
        parts, position = [], 0
        while opening := OPENING.search(text, position):
            backslashes, is_escaped = divmod(len(opening[1]), 2)
            parts.append(text[position : opening.start()] + "\\" * backslashes + "${" * is_escaped)
            position = opening.end()
            if is_escaped:
                continue
            value, position = self._reference(text, position, place, depth)
            if opening.span() == (0, 2) and position == len(text):
                return value
            parts.append(str(value))
        return "".join(parts) + text[position:]

    def _reference(self, text: str, position: int, place: Place, depth: int) -> tuple[Any, int]:
        """The value and the end of the reference whose key starts at `position`. It may hold others."""
        key = ""
        while (brace := _BRACE.search(text, position)) and depth <= MAX_CONFIG_DEPTH:
            key += text[position : brace.start()]
            if brace[0] == "}":
                if reference := _KEY.fullmatch(key):
                    return self._follow(reference, place, depth), brace.end()
                break
            inner, position = self._reference(text, brace.end(), place, depth + 1)
            key += str(inner)
        raise self._error(place, f"{text[:80]!r} is no reference such as ${{encoder.width}}")

    def _follow(self, reference: re.Match[str], place: Place, depth: int) -> Any:
        self._references += 1
        if self._references > MAX_REFERENCES:
            raise self._error(place, f"the config follows more than {MAX_REFERENCES:,} references")
        dots, key = reference.groups()
        if len(dots) > len(place):
            raise self._error(place, f"it refers to {dots}{key}, which is above the top of the config")
        target = (*(place[: -len(dots)] if dots else ()), *steps(key))
        node: Any = self._root
        is_resolved = False
        for index, step in enumerate(target):
            if isinstance(node, str) and not is_resolved:  # the way leads through another reference
                node, is_resolved = self.value(node, target[:index], depth + 1), True
            try:
                node = node[_key(node, step)]
            except LookupError, TypeError, ValueError:
                raise self._error(place, f"it refers to {dotted(target)}, which is not there") from None
        return node if is_resolved else self.value(node, target, depth + 1)

    def _error(self, place: Place, problem: str) -> ConfigError:
        return ConfigError(f"{self._source}: {dotted(place)}: {problem}")


def _key(container: object, step: str) -> str | int:
    """A step is an index in a list. In a mapping it is text, or else an integer."""
    if not isinstance(container, dict | list):
        raise TypeError
    return step if isinstance(container, dict) and step in container else int(step)
