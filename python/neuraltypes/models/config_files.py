"""The YAML files that users keep their configs in."""

from pathlib import Path
from typing import Any

from neuraltypes.models import building, configs, yaml_text
from neuraltypes.models.atomic import replacing
from neuraltypes.models.constructors import config_of, takes
from neuraltypes.models.errors import ConfigError
from neuraltypes.models.layout import MAX_CONFIG_BYTES, StrPath
from neuraltypes.models.serialization import Serialization
from neuraltypes.models.values import Config, plain


def read(path: StrPath) -> Config:
    with Path(path).expanduser().open("rb") as file:
        values = yaml_text.parse(file.read(MAX_CONFIG_BYTES + 1), str(path))
    try:
        return configs.from_user(values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def write(config: Config, path: StrPath) -> None:
    with replacing(path) as file:
        file.write(yaml_text.render(config))


def build_from(caller: type, path: StrPath) -> Any:
    config = building.modernized(read(path))
    inner = unwrapped(config)
    if building.named_by(inner) and not takes(caller, "model") and not takes(caller, "cfg"):
        config = inner
    try:
        return _as_serialization(caller).from_config_dict(configs.escaped(config))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def unwrapped(config: Config) -> Config:
    """The model's part of a config for a whole training run, or else the config itself."""
    is_wrapped = isinstance(config.get("model"), dict) and building.named_by(config) is None
    return config["model"] if is_wrapped else config


def config_to_save(model: Any) -> Config:
    if _as_serialization(type(model)).to_config_dict is Serialization.to_config_dict:
        return config_of(model)  # the same values, without the slow trip through omegaconf
    return dict(plain(model.to_config_dict()))


def _as_serialization(cls: type) -> type[Serialization]:
    if not issubclass(cls, Serialization):
        raise TypeError(f"{cls.__name__} has no config, since it does not inherit from Serialization")
    return cls
