"""Reads and writes YAML in omegaconf's dialect."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import yaml

from neuraltypes.configs.containers import escaped
from neuraltypes.configs.values import MAX_CONFIG_BYTES, MAX_CONFIG_DEPTH, MAX_CONFIG_VALUES, SCALARS, Config
from neuraltypes.models.errors import ConfigError

_TAG = "tag:yaml.org,2002:"
_NO_BREAK_SPACE = "\xa0"
_PASTED_INDENT = re.compile(rf"{_NO_BREAK_SPACE}[\s-]*\w")
_RARE_LINE_BREAK = re.compile("[\x85\u2028\u2029]")

# libyaml is several times faster, but PyYAML can be built without it.
_SafeLoader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_SafeDumper: Any = getattr(yaml, "CSafeDumper", yaml.SafeDumper)


class _Loader(_SafeLoader):  # type: ignore[misc]
    def __init__(self, stream: bytes) -> None:
        super().__init__(stream)
        self._seen: set[yaml.Node] = set()

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        # Check each mapping once, before `<<` merges add keys that may legally repeat.
        if node not in self._seen:
            self._seen.add(node)
            _check_keys(node)
        super().flatten_mapping(node)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (ValueError, LookupError, TypeError, AttributeError) as error:  # as from `!!int x`
            raise _fault(f"this is no {node.tag.removeprefix(_TAG)}", node.start_mark) from error

    def construct_text(self, node: Any) -> str:
        return str(self.construct_scalar(node))

    def construct_path(self, _class_name: str, node: Any) -> str:
        return "/".join(self.construct_sequence(node)).replace("//", "/", 1)


class _Dumper(_SafeDumper):  # type: ignore[misc]
    def represent_text(self, text: str) -> Any:
        # PyYAML's own emitter would leave these line breaks bare, and they would be read as spaces.
        style = '"' if _RARE_LINE_BREAK.search(text) else None
        return self.represent_scalar(f"{_TAG}str", text, style)


# YAML 1.1 takes 1e-3 for text, and 2024-01-31 and = for types that a config cannot hold.
for _dialect in _Loader, _Dumper:
    _dialect.add_implicit_resolver(
        f"{_TAG}float", re.compile(r"[-+]?[0-9]+(_[0-9]+)*(\.[0-9_]*)?[eE][-+]?[0-9]+$"), list("-+0123456789")
    )
_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_implicit_resolver("!quote-it", _PASTED_INDENT, [_NO_BREAK_SPACE])
for _name in "timestamp", "value":
    _Loader.add_constructor(_TAG + _name, _Loader.construct_text)
_Loader.add_multi_constructor(f"{_TAG}python/object/apply:pathlib.", _Loader.construct_path)


def parse(data: bytes, source: str) -> Config:
    """The mapping in a YAML file, its interpolations unresolved. Errors name `source` and the line."""
    check_limits(data, source)
    with _explaining(data, source):
        values = _plain(yaml.load(data, _Loader))
    if not isinstance(values, dict):
        found = "nothing" if values is None else f"a {type(values).__name__}"
        raise ConfigError(f"{source}, line 1: a config holds `key: value` lines, but this holds {found}")
    return values


def check_limits(data: bytes, source: str) -> None:
    with _explaining(data, source):
        if len(data) > MAX_CONFIG_BYTES:
            raise ConfigError(f"a config may be at most {MAX_CONFIG_BYTES // 2**20} MiB")
        _measure(data)


def render(config: Config) -> bytes:
    """YAML from which we and omegaconf both read exactly these values."""
    try:
        return yaml.dump(escaped(config), Dumper=_Dumper, allow_unicode=True, sort_keys=False).encode()
    except UnicodeEncodeError as error:
        raise ConfigError(f"a config cannot hold {error.object[:80]!a}, which is no Unicode text") from None


def _plain(value: Any, depth: int = 0) -> Any:
    """A copy in which aliases share nothing. They can also nest deeper than the text does."""
    if depth > MAX_CONFIG_DEPTH:
        raise ConfigError(f"a config may nest at most {MAX_CONFIG_DEPTH} levels deep")
    if isinstance(value, dict):
        return {key: _plain(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, depth + 1) for item in value]
    if type(value) not in SCALARS:
        raise ConfigError(f"a config cannot hold a value of type {type(value).__name__}")
    return value


def _measure(data: bytes) -> None:
    """Measure the document with its aliases expanded, before anything recurses into it or expands it."""
    sizes: dict[str | None, int] = {}
    unclosed: list[tuple[str | None, int]] = []
    count = 0
    for event in yaml.parse(data, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            count += 1
        elif isinstance(event, yaml.AliasEvent):
            count += sizes.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, count))
            sizes[event.anchor] = MAX_CONFIG_VALUES  # an alias inside its own anchor is infinite
            count += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = unclosed.pop()
            sizes[anchor] = count - before
        if count > MAX_CONFIG_VALUES:
            raise _fault(f"a config may hold at most {MAX_CONFIG_VALUES:,} values", event.start_mark)
        if len(unclosed) > MAX_CONFIG_DEPTH:
            raise _fault(f"a config may nest at most {MAX_CONFIG_DEPTH} levels deep", event.start_mark)


def _check_keys(node: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != f"{_TAG}merge":
            if (key.tag, key.value) in seen:
                raise _fault(f"the key {key.value!r} appears twice", key.start_mark)
            if not key.style and _PASTED_INDENT.match(key.value):
                raise _fault("this key is not indented", key.start_mark)
            seen.add((key.tag, key.value))


def _fault(problem: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=problem, problem_mark=mark)


@contextmanager
def _explaining(data: bytes, source: str) -> Iterator[None]:
    try:
        yield
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(error, data, source)) from None
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{source}, line {line}: {error.reason}; save the file as UTF-8 text") from None
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None


def _explain(error: yaml.MarkedYAMLError, data: bytes, source: str) -> str:
    mark, start = error.problem_mark, error.context_mark
    message = f"{source}, line {mark.line + 1}: {error.problem}" if mark else f"{source}: {error.problem}"
    if start:
        message += f" ({error.context}, from line {start.line + 1})"
    nearby = data.splitlines()[max(0, mark.line - 1) : mark.line + 1] if mark else []
    if any(_NO_BREAK_SPACE.encode() in line for line in nearby):
        message += "; retype the no-break space here or on the line before, which is no space to YAML"
    elif any(line.startswith(b"```") for line in nearby):
        message += "; delete the lines of the Markdown code fence, which start with ```"
    elif "cannot start any token" in str(error.problem):
        message += "; indent with spaces, not tabs, and quote a value that starts with @, % or `"
    elif error.context and "quoted scalar" in error.context and re.search("escape|hex", str(error.problem)):
        message += "; put a path with backslashes in single quotes"
    return message
