"""Chooses the class that a restore builds, and builds it within the limits on an untrusted archive."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from typing import Any

from torch import nn

from neuraltypes.archives.archive import Archive
from neuraltypes.configs import building
from neuraltypes.configs.budget import Budget
from neuraltypes.configs.notes import TYPES
from neuraltypes.configs.trust import IN_FORCE, Trust, locate, name_of
from neuraltypes.configs.values import Config
from neuraltypes.models.artifacts import UNPACKER
from neuraltypes.models.errors import ArchiveError, ConfigError, UntrustedError
from neuraltypes.models.overrides import Choice
from neuraltypes.models.unpacking import Unpacker


@contextmanager
def in_force(trust: Trust, unpacker: Unpacker) -> Iterator[None]:
    """Make each `from_config_dict` in the block obey `trust`, and each `register_artifact` use `unpacker`."""
    trust = replace(trust, is_packed=unpacker.unpacked_at)
    trust_token, unpacker_token = IN_FORCE.set(trust), UNPACKER.set(unpacker)
    try:
        yield
    finally:
        IN_FORCE.reset(trust_token)
        UNPACKER.reset(unpacker_token)


def chosen_class(archive: Archive, config: Config, trust: Trust) -> Callable[..., Any]:
    """What the config names, or else what was saved. A calling subclass wins over its base."""
    caller, name = trust.caller, building.named_by(config)
    if archive.manifest is not None and "_target_" not in config and name not in trust.vouched:
        name = archive.manifest.model_class
    if name is None or name in map(name_of, caller.__mro__):
        return caller
    try:
        return building.most_specific(caller, locate(name, trust))
    except ConfigError as error:
        # The class has moved, or was saved by the script that defines it.
        own = [base for base in caller.__mro__ if not base.__module__.startswith(("neuraltypes.", "torch."))]
        if str(name).rpartition(".")[2] in (base.__name__ for base in own):
            return caller
        raise ConfigError(
            f"{archive.source}: {error}. Call restore_from on that class or, if it has been renamed, "
            "name the new one in override_config_path"
        ) from None


def build_model(
    target: Callable[..., Any], config: Config, trainer: object, choice: Choice, *, tensors: int, nbytes: int
) -> nn.Module:
    """Call this inside `in_force`. The archive holds `tensors` tensors in `nbytes` bytes."""
    trust = IN_FORCE.get()
    assert trust is not None

    def refusal(built: str) -> UntrustedError:
        held = f"{nbytes:,} bytes of weights, in {tensors:,} tensor{'s' * (tensors != 1)}"
        return trust.refusal(f"build {built}, though it holds only {held}", name_of(target))

    config = config | ({"_target_": name_of(target)} if "_target_" in config else {})
    config |= {TYPES: choice.note} if choice.note else {}
    try:
        with nullcontext() if trust.lists(target) else Budget(tensors, nbytes, refusal):
            model = building.restore(target, config, trainer, choice.arguments)
    except ConfigError as error:
        raise ConfigError(f"{trust.source}: {error}") from None
    if not isinstance(model, nn.Module):
        built = type(model).__name__
        raise ArchiveError(f"{trust.source}: its config builds a {built}, which is no nn.Module")
    return model
