"""Builds the objects that a config describes, as Hydra does."""

import copy
import enum
import json
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any

from neuraltypes.configs import containers, origins
from neuraltypes.configs.constructors import (
    Configurable,
    accepts,
    has_own,
    positional_parameters,
    settable_parameters,
    takes,
)
from neuraltypes.configs.notes import DIRECTIVES, TYPES, check_note
from neuraltypes.configs.rebuilding import Given, Rebuilder
from neuraltypes.configs.trust import IN_FORCE, is_dotted_name, locate, name_of
from neuraltypes.configs.values import (
    Config,
    EscapedMissing,
    Place,
    Structured,
    dotted,
    is_container,
    is_missing,
    located,
    map_entries,
    map_texts,
    put,
    steps,
)
from neuraltypes.models.errors import ConfigError

_CONVERSIONS = ("none", "partial", "object", "all")
_STORED_DEFAULTS: ContextVar[Mapping[str, Any] | None] = ContextVar("stored defaults", default=None)
"""By class, the defaults that the parts of the model that is being restored had when it was saved."""


def build(caller: type, config: Config, trainer: object) -> Any:
    """Do the work of `caller.from_config_dict`."""
    config = modernized(config)
    name = named_by(config)
    if name is None or name == name_of(caller):
        return construct(caller, config, trainer)
    named = locate(name, IN_FORCE.get())
    return construct(named if "_target_" in config else most_specific(caller, named), config, trainer)


def named_by(config: Config) -> Any:
    """The name of the class or function that a modernized config asks for, or None."""
    if "_target_" in config:
        return config["_target_"]
    return config["target"] if is_dotted_name(config.get("target")) else None


def unwrapped(config: Config) -> Config:
    """The model's part of a config for a whole training run, or else the config itself."""
    is_wrapped = isinstance(config.get("model"), dict) and named_by(config) is None
    return config["model"] if is_wrapped else config


def most_specific(caller: type, named: Callable[..., Any]) -> Callable[..., Any]:
    """The calling class if it is a subclass of the one that the config names, or else the named one."""
    return caller if isinstance(named, type) and issubclass(caller, named) else named


def modernized(node: Any) -> Any:
    """The values with each `cls`, and each `target` that has `params`, rewritten in Hydra's form."""
    if type(node) is list:
        return [modernized(item) for item in node]
    if (
        type(node) not in (dict, Structured)
        or TYPES in node
        or ("_target_" in node and not node.get("_recursive_", True))
    ):
        return node
    has_params = isinstance(node.get("params", 0), dict | None)
    for key in ("cls", "target") if has_params else ("cls",):
        if "_target_" not in node and is_dotted_name(node.get(key)):
            node = _renamed(node, key)
            node |= (node.pop("params") or {}) if has_params else {}
    return map_entries(lambda _, item: modernized(item), node)


def _renamed(config: Config, key: str) -> Config:
    return {"_target_" if name == key else name: value for name, value in config.items()}


def restore(
    target: Any, config: Config, trainer: object = None, given: Mapping[str, Any] | None = None
) -> Any:
    """Build a saved object, through its class's own `from_config_dict` if it has one.

    `config` has its note under `_types_`. `given` has arguments to pass in place of the stored ones.
    """
    note = check_note(config.get(TYPES))
    is_own = has_own(target, "from_config_dict")
    defaults = {**(_STORED_DEFAULTS.get() or {}), **note.get("parts", {})}
    if is_own:  # it may pass the config, without the note, on to our `from_config_dict`
        defaults[name_of(target)] = note.get("defaults", {})
    token = _STORED_DEFAULTS.set(defaults)
    try:
        if not is_own:
            return construct(target, config, trainer, given)
        call = _Call(target, config, given or {})
        return target.from_config_dict(containers.dict_config(call.values() | call.extra), trainer=trainer)
    finally:
        _STORED_DEFAULTS.reset(token)


def construct(target: Any, config: Config, trainer: object, given: Mapping[str, Any] | None = None) -> Any:
    """Call `target`, whatever the config names, with the config as its `cfg` or else as its keywords."""
    if isinstance(target, type) and target.__module__.startswith("neuraltypes.models."):
        raise ConfigError(
            f"the config does not say which {target.__name__} to build: name a class in a `_target_` key, "
            "or call this method on that class"
        )
    is_cfg = "_target_" not in config and takes(target, "cfg")
    call = _Call(target, config, given or {}, is_cfg=is_cfg)
    if takes(target, "trainer") and (trainer is not None or is_cfg or "trainer" not in config):
        call.extra.setdefault("trainer", trainer)
    if is_cfg:
        return call.run([], {} if "cfg" in call.extra else {"cfg": call.cfg()})
    node = call.values()
    if "_target_" not in node and named_by(node) and not takes(target, "target"):
        node = _renamed(node, "target")
    return _instantiate(call, node, "none")


class _Call:
    """One call of a class or a function, with the values of a config."""

    def __init__(
        self, target: Any, config: Config, given: Mapping[str, Any], place: Place = (), is_cfg: bool = False
    ) -> None:
        self.target, self.note = target, check_note(config.get(TYPES))
        self.place = tuple(self.note.get("place", place))
        self.extra: Config = {}
        """Keywords that come from the caller, not from the config."""
        self._rebuilder = Rebuilder(target, self.note, restore)
        self._config = map_texts(lambda text: text, config) if given else copy.copy(config)
        self._config.pop(TYPES, None)
        for key, value in given.items():
            self._supply(key, value, is_cfg)
        if self.note.get("type") == "unstored" and not self._config and not given:
            why = f"the config could not be stored, since {self.note['why']}"
            raise ConfigError(f"{why}. Pass the constructor's arguments to restore_from, in `arguments`")

    def _supply(self, key: str, value: object, is_cfg: bool) -> None:
        """A key is the name of a parameter, or a place in the config such as `encoder.activation`."""
        place: Place = tuple(steps(key))
        positional = self._positional(len(self._config.get("_args_", ())))
        if key in positional:
            place = "_args_", positional.index(key)
        elif is_cfg and len(place) > 1 and place[0] == "cfg":
            place = place[1:]
        elif len(place) == 1 and key != "_args_" and (takes(self.target, key) or not is_cfg):
            self.extra[key] = value
            if not is_cfg:
                self._config.pop(key, None)
            return
        try:
            put(self._config, located(self._config, place), Given(value))
        except LookupError, TypeError, ValueError, AttributeError:
            raise ConfigError(f"the config has no place for the argument {key!r}") from None

    def values(self) -> Config:
        """The config, with the types that its values were saved with."""
        return self._rebuilder.items(self._config, self.note, self.place)  # type: ignore[no-any-return]

    def cfg(self) -> object:
        """The config as the type that the constructor was given, or else as a `DictConfig`."""
        place = self.place or ("cfg",)
        config = {"target": self.note["target"]} | self._config if "target" in self.note else self._config
        if self.note.get("type", "config") in ("call", "config", "unstored"):
            return containers.dict_config(self._rebuilder.items(config, self.note, place))
        return self._rebuilder.typed(config, self.note, place)

    def run(self, args: list[Any], keywords: Config, config: Config | None = None) -> Any:
        """Make the call. The result records `config` as its origin or, without one, its arguments."""
        target, keywords = self.target, keywords | self.extra
        if not (isinstance(target, type) and issubclass(target, Configurable)):
            built = self._invoke(args, keywords, {})
            if isinstance(built, Configurable) and config is not None:
                origins.revise(built, origins.of_config(type(built), config), {})
            return built
        keywords |= self._rebuilt(self.note.get("keywords", {}))
        origin = None if config is None else origins.of_config(target, config)
        old = self._changed_defaults({*keywords, *self._positional(len(args))})
        defaults = self._rebuilt(old)
        built = self._invoke(args + self._by_position(len(args), defaults), keywords, defaults)
        origins.revise(built, origin, {name: old[name] for name in defaults})
        return built

    def _rebuilt(self, flats: Config) -> Config:
        return {name: self._rebuilder.embedded(flat, (*self.place, name)) for name, flat in flats.items()}

    def _positional(self, count: int) -> list[str]:
        return [parameter.name for parameter in positional_parameters(self.target)[:count]] if count else []

    def _by_position(self, count: int, defaults: Config) -> list[Any]:
        """Pop the positional-only `defaults`, and return the arguments that follow the first `count`."""
        if not defaults:
            return []
        rest = [p for p in positional_parameters(self.target)[count:] if p.kind is p.POSITIONAL_ONLY]
        is_needed = any(p.name in defaults for p in rest)
        return [defaults.pop(p.name, p.default) for p in rest if is_needed]

    def _changed_defaults(self, passed: set[str]) -> Config:
        """The stored defaults that differ from today's, for the parameters that the constructor still has."""
        stored = self.note.get("defaults") or (_STORED_DEFAULTS.get() or {}).get(name_of(self.target), {})
        now = origins.current_defaults(self.target)
        return {
            name: flat
            for name, flat in stored.items()
            if name not in passed
            and json.dumps(flat) != json.dumps(now.get(name))  # as text, since 1 == True and nan != nan
            and name in settable_parameters(self.target)
        }

    def _invoke(self, args: list[Any], keywords: Config, defaults: Config) -> Any:
        try:
            return self.target(*args, **keywords, **defaults)
        except TypeError as error:
            # Drop a base class's default if the subclass passes that argument by position.
            for name in defaults:
                if "multiple values" in str(error) and str(error).endswith(repr(name)):
                    del defaults[name]
                    return self._invoke(args, keywords, defaults)
            if accepts(self.target, args, keywords | defaults):
                raise
            where = f"the config's {dotted(self.place)}" if self.place else "the config"
            problem = f"{where} does not fit {getattr(self.target, '__name__', self.target)}: {error}"
            if IN_FORCE.get() and "missing" in str(error):
                problem += ". Pass what it lacks to restore_from, in `arguments`"
            raise ConfigError(problem) from None


def _instantiate(call: _Call, node: Config, convert: str) -> Any:
    convert, is_recursive, is_partial = _directives(node, call.place, convert)
    # The note of a recorded call has given each argument its type, so there is nothing to convert.
    is_recorded = call.note.get("type") == "call"
    if is_recursive and not call.note.get("verbatim"):
        is_recorded &= not any(type(value) in (dict, list) for value in node.values())

    def passed(value: Any, *keys: object) -> Any:
        if is_recorded and not isinstance(value, str):
            return value
        built = _nested(value, (*call.place, *keys), convert, is_recursive, is_needed=True)
        is_object = is_recursive and isinstance(value, dict) and "_target_" in value
        is_converted = convert == "none" and type(value) in (dict, list, Structured) and not is_object
        return containers.container(built) if is_converted else built

    args = [passed(value, "_args_", index) for index, value in enumerate(node.get("_args_", []))]
    keywords = {
        key: passed(value, key)
        for key, value in node.items()
        if key not in DIRECTIVES and key not in call.extra and not (is_partial and is_missing(value))
    }
    if is_partial:
        return partial(call.target, *args, **keywords, **call.extra)
    given = {key: value for key, value in call.extra.items() if key != "trainer"}
    return call.run(args, keywords, None if is_recorded else node | given)


def _directives(node: Config, place: Place, convert: str) -> tuple[str, bool, bool]:
    given: Any = node.get("_convert_", convert)
    convert = given.value if isinstance(given, enum.Enum) else given  # Hydra has an enum for it
    if convert not in _CONVERSIONS:
        raise ConfigError(f"{dotted((*place, '_convert_'))} is {convert!r}, not one of {_CONVERSIONS}")
    if not isinstance(node.get("_args_", []), list | tuple):
        raise ConfigError(f"{dotted((*place, '_args_'))} must be a list")
    for key in "_recursive_", "_partial_":
        if not isinstance(node.get(key, False), bool):
            raise ConfigError(f"{dotted((*place, key))} must be true or false")
    return convert, node.get("_recursive_", True), node.get("_partial_", False)


def _nested(node: Any, place: Place, convert: str, is_recursive: bool, *, is_needed: bool) -> Any:
    """The value with its targets built. If it `is_needed`, a `???` raises here, and not when it is read."""
    trust = IN_FORCE.get()
    # In an archive, `???` is text that the constructor was given, such as the label of an unknown word.
    if is_needed and is_missing(node) and (trust is None or node in trust.vouched):
        raise ConfigError(f"{dotted(place)} is ???: it needs a value")
    if not is_container(node):
        return str(node) if type(node) is EscapedMissing and (is_needed or convert == "all") else node
    if is_recursive and isinstance(node, dict) and "_target_" in node:
        call = _Call(locate(node["_target_"], trust), node, {}, place)
        return _instantiate(call, call.values() if call.note else node, convert)
    is_needed = is_recursive and convert != "none"
    built = map_entries(
        lambda key, item: _nested(item, (*place, key), convert, is_recursive, is_needed=is_needed), node
    )
    if type(built) is not Structured or convert == "none":
        return built
    if convert != "object":
        return dict(built) if convert == "all" else containers.container(built)
    if trust and not trust.may_pass(built.schema):
        raise trust.refusal(f"call {name_of(built.schema)}, for {dotted(place)}", name_of(built.schema))
    return containers.instance(built)
