"""Builds the objects that a config describes."""

from collections.abc import Callable
from functools import partial
from typing import Any

from neuraltypes.configs import containers
from neuraltypes.configs.constructors import accepts, takes
from neuraltypes.configs.trust import IN_FORCE, is_dotted_name, locate, name_of
from neuraltypes.configs.values import Config, Place, dotted
from neuraltypes.models.errors import ConfigError
from neuraltypes.models.serialization import Serialization

_DIRECTIVES = ("_target_", "_args_", "_partial_", "_recursive_", "_convert_")
_CONVERSIONS = ("none", "partial", "object", "all")


def build(caller: type, config: Config, trainer: object) -> Any:
    """What `caller.from_config_dict` gives."""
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
    """A calling subclass wins over its base."""
    return caller if isinstance(named, type) and issubclass(caller, named) else named


def modernized(node: Any) -> Any:
    """The values with each `cls`, and each `target` that has `params`, rewritten in Hydra's form."""
    if isinstance(node, list):
        return [modernized(item) for item in node]
    if not isinstance(node, dict) or ("_target_" in node and not node.get("_recursive_", True)):
        return node
    has_params = isinstance(node.get("params", 0), dict | None)
    for key in ("cls", "target") if has_params else ("cls",):
        if "_target_" not in node and is_dotted_name(node.get(key)):
            node = _renamed(node, key)
            node |= (node.pop("params") or {}) if has_params else {}
    return {key: modernized(item) for key, item in node.items()}


def _renamed(config: Config, key: str) -> Config:
    return {"_target_" if name == key else name: value for name, value in config.items()}


def construct(target: Callable[..., Any], config: Config, trainer: object) -> Any:
    """Call `target`, whatever the config names, with the config as its `cfg` or else as its keywords."""
    if isinstance(target, type) and target.__module__.startswith("neuraltypes.models."):
        raise ConfigError(
            f"the config does not say which {target.__name__} to build: name a class in a `_target_` key, "
            "or call this method on that class"
        )
    extra = {"trainer": trainer} if takes(target, "trainer") else {}
    if "_target_" not in config and takes(target, "cfg"):
        return _remembering(_call(target, [], {"cfg": containers.dict_config(config), **extra}, ()), config)
    if trainer is None and "trainer" in config:
        extra = {}
    if "_target_" not in config and named_by(config) and not takes(target, "target"):
        config = _renamed(config, "target")
    return _instantiate(target, config, (), "none", extra)


def _instantiate(target: Callable[..., Any], node: Config, place: Place, convert: str, extra: Config) -> Any:
    convert = node.get("_convert_", convert)
    if convert not in _CONVERSIONS:
        raise ConfigError(f"{dotted((*place, '_convert_'))} is {convert!r}, not one of {_CONVERSIONS}")
    if not isinstance(node.get("_args_", []), list):
        raise ConfigError(f"{dotted((*place, '_args_'))} must be a list")

    def passed(value: Any, *keys: object) -> Any:
        # In an archive it is a value that the constructor was given, such as an unknown word's label.
        if value == "???" and ((trust := IN_FORCE.get()) is None or value in trust.vouched):
            raise ConfigError(f"{dotted((*place, *keys))} is ???: it needs a value")
        is_recursive = node.get("_recursive_", True)
        built = _nested(value, (*place, *keys), convert) if is_recursive else value
        is_object = is_recursive and isinstance(value, dict) and "_target_" in value
        is_container = isinstance(value, dict | list) and not is_object
        return containers.container(built) if is_container and convert == "none" else built

    args = [passed(value, "_args_", index) for index, value in enumerate(node.get("_args_", []))]
    keywords = {key: passed(node[key], key) for key in node if key not in _DIRECTIVES and key not in extra}
    if node.get("_partial_", False):
        return partial(target, *args, **keywords, **extra)
    return _remembering(_call(target, args, keywords | extra, place), node)


def _nested(node: Any, place: Place, convert: str) -> Any:
    if isinstance(node, list):
        return [_nested(item, (*place, index), convert) for index, item in enumerate(node)]
    if not isinstance(node, dict):
        return node
    if "_target_" in node:
        return _instantiate(locate(node["_target_"], IN_FORCE.get()), node, place, convert, {})
    return {key: _nested(item, (*place, key), convert) for key, item in node.items()}


def _call(target: Callable[..., Any], args: list[Any], keywords: Config, place: Place) -> Any:
    try:
        return target(*args, **keywords)
    except TypeError as error:
        if accepts(target, args, keywords):
            raise
        where = f"the config's {dotted(place)}" if place else "the config"
        raise ConfigError(f"{where} does not fit {getattr(target, '__name__', target)}: {error}") from None


def _remembering(built: Any, config: Config) -> Any:
    if isinstance(built, Serialization):
        vars(built)["_origin"] = config
    return built
