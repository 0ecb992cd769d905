"""What a class's constructor takes, and the config that would call it as an object's was called."""

import inspect
from typing import Any

from neuraltypes.configs.constructor_calls import Call
from neuraltypes.configs.trust import name_of
from neuraltypes.configs.values import Config, plain, texts
from neuraltypes.models.errors import ConfigError
from neuraltypes.models.serialization import Serialization
from neuraltypes.signatures import signature_of

_KIND = inspect.Parameter


def own_signature(target: Any) -> inspect.Signature | None:
    """Looks past constructors that pass on `*args` and `**kwargs`. None where nothing says more."""
    is_class = isinstance(target, type)
    added: dict[str, inspect.Parameter] = {}
    for function in [vars(base).get("__init__") for base in target.__mro__] if is_class else [target]:
        if inspect.isfunction(function):
            parameters = list(signature_of(function).parameters.values())[is_class:]
            kinds = {parameter.kind for parameter in parameters}
            if kinds - {_KIND.KEYWORD_ONLY} == {_KIND.VAR_POSITIONAL, _KIND.VAR_KEYWORD}:
                added |= {p.name: p for p in parameters if p.kind is p.KEYWORD_ONLY}
            elif kinds not in ({_KIND.VAR_POSITIONAL}, {_KIND.VAR_KEYWORD}):
                names = {parameter.name for parameter in parameters}
                parameters += [added[name] for name in added if name not in names]
                return inspect.Signature(sorted(parameters, key=lambda parameter: parameter.kind))
    variadic = [_KIND("args", _KIND.VAR_POSITIONAL), _KIND("kwargs", _KIND.VAR_KEYWORD)]
    return inspect.Signature([variadic[0], *added.values(), variadic[1]]) if added else None


def takes(target: Any, parameter: str) -> bool:
    signature = own_signature(target)
    return signature is not None and parameter in signature.parameters


def accepts(target: Any, args: list[Any], keywords: Config) -> bool:
    try:
        if signature := own_signature(target):
            signature.bind(*args, **keywords)
    except TypeError:
        return False
    return True


def has_own(target: Any, method: str) -> bool:
    """Whether a class has this method, and from elsewhere than `Serialization`."""
    stock = vars(Serialization)[method]
    return inspect.getattr_static(target, method, stock) is not stock


def as_serialization(cls: type) -> type[Serialization]:
    if not issubclass(cls, Serialization):
        raise TypeError(f"{cls.__name__} has no config, since it does not inherit from Serialization")
    return cls


def class_of(model: object) -> type:
    """The user's class, and not the subclass that FSDP or a parametrization has put in its place."""
    return next(base for base in type(model).__mro__ if not base.__module__.startswith("torch."))


def config_to_save(model: Any) -> Config:
    """What `model.to_config_dict()` holds, without the slow trip through omegaconf if it can be spared."""
    is_own = has_own(as_serialization(type(model)), "to_config_dict")
    return dict(plain(model.to_config_dict())) if is_own else config_of(model)


def config_of(model: Any) -> Config:
    """The config from which `from_config_dict` builds this object again."""
    cls = class_of(model)
    kept = getattr(model, "_cfg", None)
    if kept is None and takes(cls, "cfg"):
        kept = getattr(model, "cfg", None)
    if kept is None:
        return _origin_of(model, cls)
    config = plain(kept)
    if not isinstance(config, dict):
        raise ConfigError(f"{cls.__name__}'s config is a {type(kept).__name__}, not a dict or a DictConfig")
    if "_target_" in config or (not takes(cls, "cfg") and _is_keywords(config, cls)):
        return config
    # The constructor has other arguments beside its config, or calls it something else, or makes it itself.
    name = "config" if takes(cls, "config") and not takes(cls, "cfg") else "cfg"
    whole = _origin_of(model, cls, ignored=name) if model._origin or not takes(cls, "cfg") else {}
    if takes(cls, "cfg") and not ("_target_" in whole and "cfg" in whole):
        return config
    return whole | {name: config} if isinstance(whole.get(name, 0), dict | None) else whole


def _is_keywords(config: Config, cls: type) -> bool:
    """Whether the config that an object keeps is meant for a constructor that takes no `cfg`."""
    if has_own(cls, "from_config_dict"):
        return True
    keywords = {key: value for key, value in config.items() if key != "target" or takes(cls, key)}
    if any(takes(base, "cfg") for base in cls.__mro__) and not all(takes(cls, key) for key in keywords):
        return False  # it is what the constructor has made for its base class
    return accepts(cls, [], ({"trainer": None} if takes(cls, "trainer") else {}) | keywords)


def _origin_of(model: Any, cls: type, ignored: str = "") -> Config:
    origin: Config | Call | None = model._origin
    if origin is None:
        raise ConfigError(f"this {cls.__name__} has no config, since compiled code made it")
    return _as_config(origin, cls, ignored) if isinstance(origin, tuple) else dict(plain(origin))


def _as_config(call: Call, cls: type, ignored: str) -> Config:
    arguments, unfit, has_attributes = call
    signature = own_signature(cls) or inspect.Signature()
    names = [name for name, p in signature.parameters.items() if p.kind is p.POSITIONAL_OR_KEYWORD]
    positions = [key for key in arguments if isinstance(key, int)]
    is_named = len(positions) <= len(names) and names == list(signature.parameters)[: len(names)]
    name: Config = dict(zip(positions, names, strict=False)) if is_named else {}
    for key, problem in unfit.items():
        if (argument := name.get(key, key)) not in ("trainer", ignored):
            raise ConfigError(
                f"{cls.__name__} has no config, because of its argument {argument!r}: {problem}. "
                "Build it with from_config_dict, or have its constructor set self._cfg"
            )
    keywords: Config = {name.get(key, key): plain(value) for key, value in arguments.items()}
    if keywords.get("trainer") is None:  # or was an object, which a restore is given anew
        keywords.pop("trainer", None)
    # A config by itself comes back as a DictConfig, from which the text ??? cannot be read.
    needs_dict = not has_attributes and any(text == "???" for _, text in texts(keywords))
    if (
        keywords.keys() == {"cfg"}
        and isinstance(keywords["cfg"], dict)
        and takes(cls, "cfg")
        and not needs_dict
    ):
        return dict(keywords["cfg"])
    has_attributes |= any(name.get(key, key) == ignored for key in unfit)
    config: Config = {"_target_": name_of(cls)}
    if ignored in keywords or any(isinstance(value, dict | list) for value in keywords.values()):
        config |= {"_recursive_": False, "_convert_": "none" if has_attributes else "all"}
    if positions and not is_named:
        config["_args_"] = [keywords.pop(position) for position in positions]
    return config | keywords
