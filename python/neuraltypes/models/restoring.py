"""The steps of a restore: which config, which class, and the rules in force while it is built."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from neuraltypes.models import building, config_files, configs
from neuraltypes.models.archive import Archive
from neuraltypes.models.artifacts import UNPACKER, Unpacker
from neuraltypes.models.errors import ArchiveError, ConfigError
from neuraltypes.models.file_io import Override
from neuraltypes.models.serialization import Serialization
from neuraltypes.models.trust import IN_FORCE, Trust, locate, name_of
from neuraltypes.models.values import Config


def chosen_config(archive: Archive, override: Override) -> Config:
    """The override, without the training run around it, or else the archive's own config."""
    if override is None:
        return archive.config()
    if isinstance(override, str | os.PathLike):
        config = building.modernized(config_files.read(override))
    else:
        config = building.modernized(configs.from_user(override))
    inner = config_files.unwrapped(config)
    is_own_key = inner is not config and archive.manifest is not None and "model" in archive.config()
    return config if is_own_key else inner


@contextmanager
def in_force(trust: Trust | None, unpacker: Unpacker) -> Iterator[None]:
    """Applies to each `from_config_dict` and `register_artifact` inside the block."""
    trust_token, unpacker_token = IN_FORCE.set(trust), UNPACKER.set(unpacker)
    try:
        yield
    finally:
        IN_FORCE.reset(trust_token)
        UNPACKER.reset(unpacker_token)


def chosen_class(archive: Archive, config: Config, trust: Trust, *, is_override: bool) -> Callable[..., Any]:
    """What the config names, or else what was saved. A calling subclass wins over its base."""
    caller, name = trust.caller, building.named_by(config)
    is_users_choice = is_override and name is not None
    if archive.manifest is not None and not is_users_choice and "_target_" not in config:
        name = archive.manifest.model_class
    if name is None or name in map(name_of, caller.__mro__):
        return caller
    try:
        return building.most_specific(caller, locate(name, None if is_users_choice else trust))
    except ConfigError as error:
        # The class has moved, or was saved by the script that defines it.
        own = [base for base in caller.__mro__ if not base.__module__.startswith(("neuraltypes.", "torch."))]
        if str(name).rpartition(".")[2] in (base.__name__ for base in own):
            return caller
        raise ConfigError(
            f"{archive.source}: {error}. Call restore_from on that class or, if it has been renamed, "
            "name the new one in override_config_path"
        ) from None


def build_model(target: Callable[..., Any], config: Config, trainer: object, source: str) -> nn.Module:
    if "_target_" in config:
        config = config | {"_target_": name_of(target)}
    own = getattr(target, "from_config_dict", None)
    stock = vars(Serialization)["from_config_dict"].__func__
    try:
        if own is None or getattr(own, "__func__", None) is stock:
            model = building.construct(target, config, trainer)
        else:
            model = own(configs.dict_config(config), trainer=trainer)
    except ConfigError as error:
        raise ConfigError(f"{source}: {error}") from None
    if not isinstance(model, nn.Module):
        raise ArchiveError(f"{source}: its config builds a {type(model).__name__}, which is no nn.Module")
    return model
