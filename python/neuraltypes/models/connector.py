"""Saves and restores models. Subclass it to change how."""

import copy
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from omegaconf import DictConfig
from torch import nn
from torch.types import Device

from neuraltypes.archives.archive import Archive, open_archive
from neuraltypes.archives.loading import Build, Hooks, Loader, LoadResult, loading
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs import containers
from neuraltypes.configs.constructors import class_of, unsaved_names, users_class
from neuraltypes.configs.trust import Trust, name_of
from neuraltypes.configs.values import Config, Override, Trusted
from neuraltypes.models import overrides, ranks, restoring, saving
from neuraltypes.models.unpacking import Unpacker


class SaveRestoreConnector:
    """Does the work of `save_to`, `restore_from` and `load_weights`, which document the arguments.

    Examples:
        >>> from torch import nn
        >>> from neuraltypes import NeuralModule, SaveRestoreConnector
        >>> class Old(NeuralModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.fc = nn.Linear(2, 3)
        >>> class New(NeuralModule):
        ...     def __init__(self):
        ...         super().__init__()
        ...         self.head = nn.Linear(2, 3)
        >>> class Renaming(SaveRestoreConnector):
        ...     def modify_state_dict(self, conf, state_dict):
        ...         return {key.replace("fc.", "head."): value for key, value in state_dict.items()}
        >>> Old().save_to("old.nemo")
        >>> New().load_weights("old.nemo", save_restore_connector=Renaming()).missing_keys
        []
    """

    def save_to(self, model: Any, save_path: StrPath) -> None:
        """Override this to save in another way, or to do more at each save."""
        ranks.save_once(_as_module(model), save_path, partial(saving.save, model, path=save_path))

    def restore_from(
        self,
        calling_cls: type,
        restore_path: StrPath,
        override_config_path: Override = None,
        map_location: Device = None,
        strict: bool = True,
        return_config: bool = False,
        trainer: object = None,
        *,
        trusted: Trusted = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> Any:
        """Override this to restore in another way, or to do more at each restore."""
        with open_archive(restore_path) as archive:
            choice = overrides.choose(archive, override_config_path, arguments)
            if return_config:
                return containers.dict_config(choice.config)
            archive.verify_files()
            trust = Trust.of(archive.source, users_class(calling_cls), trusted, choice.vouched)
            target = restoring.chosen_class(archive, choice.config, trust)
            unpacker = Unpacker(archive, choice.vouched)
            config = unpacker.localized(choice.config)
            with loading(archive) as loader, restoring.in_force(trust, unpacker):
                model = restoring.build_model(target, config, trainer, choice, **loader.sizes)
                build = how_built(archive, model, override_config_path, choice.arguments)
                if build is Build.CHANGED:
                    loader.keep_choices(model, partial(_as_saved, archive, loader, model, trust, choice))
                loader.restore(
                    model, hooks_of(self, SaveRestoreConnector, lambda: config), build, strict=strict
                )
            unpacker.hand_over(model, choice.stored)
        if map_location is not None:
            loader.move(model, map_location)
        return model

    def load_weights(self, model: Any, path: StrPath, strict: bool = True) -> LoadResult:
        """Override this to load an archive's weights into a model in another way."""
        with open_archive(path) as archive, loading(archive) as loader:
            hooks = hooks_of(self, SaveRestoreConnector, archive.config if archive.has_config else dict)
            return loader.load_weights(_as_module(model), hooks, strict=strict)

    def modify_state_dict(self, conf: DictConfig, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Override this to rename or convert the weights before they are loaded."""
        return state_dict

    def load_instance_with_state_dict(self, instance: Any, state_dict: dict[str, Any], strict: bool) -> Any:
        """Override this to give the state dict to the model in another way."""
        return instance.load_state_dict(state_dict, strict=strict)


def hooks_of(connector: Any, stock: type, config: Callable[[], Config]) -> Hooks:
    """A connector's loading methods. `stock` is the base class whose own versions read no tensor's values."""

    def is_from(base: type, hook: str) -> bool:
        return getattr(getattr(connector, hook), "__func__", None) is getattr(base, hook)

    def modify(state: dict[str, Any]) -> Any:
        if is_from(SaveRestoreConnector, "modify_state_dict"):  # making a large DictConfig is slow
            return state
        return connector.modify_state_dict(containers.dict_config(config()), state)

    are_stock = is_from(stock, "modify_state_dict") and is_from(stock, "load_instance_with_state_dict")
    return Hooks(modify, connector.load_instance_with_state_dict, are_stock)


def how_built(archive: Archive, model: nn.Module, override: Override, arguments: Mapping[str, Any]) -> Build:
    is_stored_config = override is None and not archive.is_edited()
    is_saved_class = _saved_class(archive, model) is class_of(model)
    if not (is_stored_config and is_saved_class and arguments.keys() <= _lacking(archive, model)):
        return Build.CHANGED
    return Build.COMPLETED if arguments else Build.AS_SAVED


def _saved_class(archive: Archive, model: nn.Module) -> type | None:
    """The model's class, or the base of it, that was saved. It may have moved to another module."""
    name = archive.manifest.model_class if archive.manifest else ""
    namesakes = [base for base in class_of(model).__mro__ if base.__name__ == name.rpartition(".")[2]]
    return min(namesakes, key=lambda base: name_of(base) != name, default=None)


def _lacking(archive: Archive, model: nn.Module) -> set[str]:
    """The arguments that the archive does not hold."""
    return {*(archive.manifest.unstored if archive.manifest else ()), *unsaved_names(type(model))}


def _as_saved(
    archive: Archive, loader: Loader, model: nn.Module, trust: Trust, choice: overrides.Choice
) -> nn.Module | None:
    """What the saved class builds from the stored config, if it still can. Its weights do not matter."""
    if (target := _saved_class(archive, model)) is None:
        return None
    given = {name: value for name, value in choice.arguments.items() if name in _lacking(archive, model)}
    for device in torch.device("meta"), nullcontext():  # some constructors need the values of their tensors
        # The stored config may fail: that can be why the user overrides it.
        with suppress(Exception), torch.random.fork_rng(devices=[]):
            stored = overrides.choose(archive, None, copy.deepcopy(given))  # the constructor may change them
            unpacker = Unpacker(archive, stored.vouched)
            with restoring.in_force(replace(trust, vouched=stored.vouched), unpacker), device:
                config = unpacker.localized(stored.config)
                return restoring.build_model(target, config, None, stored, **loader.sizes)
    return None


def _as_module(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{type(model).__name__} has no weights: inherit from NeuralModule too")
    return model
