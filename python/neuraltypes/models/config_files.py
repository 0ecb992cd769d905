"""The YAML files that users keep their configs in."""

from pathlib import Path
from typing import Any

from neuraltypes.atomic_files import StrPath, replacing
from neuraltypes.configs import building, containers, references, yaml_text
from neuraltypes.configs.constructors import require_config, takes
from neuraltypes.configs.stored_configs import config_for_user
from neuraltypes.configs.trust import IN_FORCE
from neuraltypes.configs.values import MAX_CONFIG_BYTES, Config
from neuraltypes.models.errors import ConfigError


def read(path: StrPath) -> Config:
    with Path(path).expanduser().open("rb") as file:
        data = file.read(MAX_CONFIG_BYTES + 1)
    if (trust := IN_FORCE.get()) and trust.is_packed(str(path)):
        return references.read(data, str(path))  # an artifact is as untrusted as its archive
    values = yaml_text.parse(data, str(path))
    try:
        return containers.from_user(values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def write(model: object, path: StrPath) -> None:
    config = config_for_user(model, is_overridable=True)
    with replacing(path) as file:
        file.write(yaml_text.render(config))


def build_from(caller: Any, path: StrPath) -> Any:
    require_config(caller)
    config = building.modernized(read(path))
    inner = building.unwrapped(config)
    if building.named_by(inner) and not takes(caller, "model") and not takes(caller, "cfg"):
        config = inner
    try:
        return caller.from_config_dict(containers.escaped(config))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
