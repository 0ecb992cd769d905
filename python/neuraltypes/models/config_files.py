"""The YAML files that users keep their configs in."""

from pathlib import Path
from typing import Any

from neuraltypes.atomic_files import StrPath, replacing
from neuraltypes.configs import building, containers, references, yaml_text
from neuraltypes.configs.constructors import as_serialization, takes
from neuraltypes.configs.limits import MAX_CONFIG_BYTES
from neuraltypes.configs.values import Config
from neuraltypes.models.artifacts import UNPACKER
from neuraltypes.models.errors import ConfigError


def read(path: StrPath) -> Config:
    with Path(path).expanduser().open("rb") as file:
        values = yaml_text.parse(file.read(MAX_CONFIG_BYTES + 1), str(path))
    if (unpacker := UNPACKER.get()) and unpacker.unpacked_at(str(path)):
        return references.resolve(values, str(path))  # an artifact is as untrusted as its archive
    try:
        return containers.from_user(values)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def write(config: Config, path: StrPath) -> None:
    with replacing(path) as file:
        file.write(yaml_text.render(config))


def build_from(caller: type, path: StrPath) -> Any:
    config = building.modernized(read(path))
    inner = building.unwrapped(config)
    if building.named_by(inner) and not takes(caller, "model") and not takes(caller, "cfg"):
        config = inner
    try:
        return as_serialization(caller).from_config_dict(containers.escaped(config))
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
