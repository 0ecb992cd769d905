"""Converts between plain values and omegaconf's containers."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from neuraltypes.configs.values import Config, is_omegaconf, map_texts, plain, texts
from neuraltypes.models.errors import ConfigError

OPENING = re.compile(r"(?<!\\)(\\*)\$\{")
"""The start of an interpolation, with the backslashes before it. An odd number escapes it."""


def from_user(config: object) -> Config:
    """The values of a config that the caller handed in, with its interpolations and resolvers run."""
    values = plain(dict(config) if isinstance(config, Mapping) and not is_omegaconf(config) else config)
    if not isinstance(values, dict):
        raise ConfigError(f"a config is a dict or a DictConfig, not a {type(config).__name__}")
    if not is_omegaconf(config) and any("${" in text for _, text in texts(values)):
        with _as_config_errors():
            return dict(plain(OmegaConf.create(values)))
    return values


def resolved(container: Any) -> Any:
    with _as_config_errors():
        return OmegaConf.to_container(container, resolve=True, enum_to_str=True)


def escaped(values: Any) -> Any:
    """The values as omegaconf must be given them, so that it takes no text for an interpolation."""
    return map_texts(lambda text: OPENING.sub(r"\1\1\\${", text) if "${" in text else text, values)


def container(values: Any) -> Any:
    """A `DictConfig` or `ListConfig` that reads as `values`, which may include objects."""
    with _as_config_errors():
        return OmegaConf.create(escaped(values), flags={"allow_objects": True})


def dict_config(values: Config) -> DictConfig:
    with _as_config_errors():
        return OmegaConf.create(dict(escaped(values)))


@contextmanager
def _as_config_errors() -> Iterator[None]:
    try:
        yield
    except OmegaConfBaseException as error:
        problem = str(error).partition("\n")[0]
        raise ConfigError(f"{error.full_key}: {problem}" if error.full_key else problem) from error
