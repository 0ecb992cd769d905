"""What a class's constructor takes, and the config that would call it as an object's was called."""

import inspect
from typing import Any

from neuraltypes.models.errors import ConfigError
from neuraltypes.models.serialization import Call
from neuraltypes.models.trust import name_of
from neuraltypes.models.values import Config, plain

_VARIADIC = inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD


def signature_of(target: Any) -> inspect.Signature | None:
    """Looks past constructors that only pass on `*args` and `**kwargs`. None where nothing says more."""
    is_class = isinstance(target, type)
    for function in [vars(base).get("__init__") for base in target.__mro__] if is_class else [target]:
        if inspect.isfunction(function):
            parameters = list(inspect.signature(function).parameters.values())[is_class:]
            if not parameters or any(parameter.kind not in _VARIADIC for parameter in parameters):
                return inspect.Signature(parameters)
    return None


def takes(target: Any, parameter: str) -> bool:
    signature = signature_of(target)
    return signature is not None and parameter in signature.parameters


def class_of(model: object) -> type:
    """The user's class, and not the subclass that FSDP or a parametrization has put in its place."""
    return next(base for base in type(model).__mro__ if not base.__module__.startswith("torch."))


def config_of(model: Any) -> Config:
    """The config from which `from_config_dict` builds this object again."""
    cls = class_of(model)
    kept = getattr(model, "_cfg", None)
    if kept is None and takes(cls, "cfg"):
        kept = getattr(model, "cfg", None)
    origin: Config | Call | None = model._origin
    if kept is None:
        if origin is None:
            raise ConfigError(f"this {cls.__name__} has no config, since compiled code made it")
        return _as_config(origin, cls) if isinstance(origin, tuple) else dict(plain(origin))
    config = plain(kept)
    if not isinstance(config, dict):
        raise ConfigError(f"{cls.__name__}'s config is a {type(kept).__name__}, not a dict or a DictConfig")
    if "_target_" in config or not takes(cls, "cfg"):
        return config
    # The constructor may have had other arguments beside its config.
    whole = _as_config(origin, cls, ignored="cfg") if isinstance(origin, tuple) else plain(origin or {})
    return {**whole, "cfg": config} if "_target_" in whole and "cfg" in whole else config


def _as_config(call: Call, cls: type, ignored: str = "") -> Config:
    arguments, unfit, has_attributes = call
    signature = signature_of(cls) or inspect.Signature()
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
    if keywords.keys() == {"cfg"} and isinstance(keywords["cfg"], dict):
        return dict(keywords["cfg"])
    config: Config = {"_target_": name_of(cls)}
    if any(isinstance(value, dict | list) for value in keywords.values()):
        config |= {"_recursive_": False, "_convert_": "none" if has_attributes else "all"}
    if positions and not is_named:
        config["_args_"] = [keywords.pop(position) for position in positions]
    return config | keywords
