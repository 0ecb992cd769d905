"""Saves and restores models. Subclass it to change how."""

from collections.abc import Mapping
from typing import Any

from omegaconf import DictConfig
from torch import nn

from neuraltypes.archives.archive import Manifest, open_archive
from neuraltypes.archives.checkpoint import Checkpoint
from neuraltypes.archives.loading import Loading
from neuraltypes.archives.writing import write_archive
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs import containers
from neuraltypes.configs.constructors import class_of
from neuraltypes.configs.stored_configs import config_to_store
from neuraltypes.configs.trust import Trust, name_of
from neuraltypes.configs.values import Config, Override, Trusted
from neuraltypes.models import artifacts, overrides, ranks, restoring
from neuraltypes.models.errors import WeightsMismatchError
from neuraltypes.models.file_io import Device
from neuraltypes.models.unpacking import Unpacker


class SaveRestoreConnector:
    """Does the work of `save_to` and `restore_from`."""

    def save_to(self, model: Any, save_path: StrPath) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"{type(model).__name__} has no weights to save: inherit from NeuralModule too")

        def write(state: dict[str, Any]) -> None:
            cls = class_of(model)
            stored = config_to_store(model)
            files, table = artifacts.pack(model, stored.config)
            manifest = Manifest(name_of(cls), table, arguments=stored.arguments)
            write_archive(save_path, manifest, stored.config, files, state)
            stored.warn(save_path)

        ranks.save_once(model, save_path, write)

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
        with open_archive(restore_path) as archive:
            choice = overrides.choose(archive, override_config_path, arguments)
            if return_config:
                return containers.dict_config(choice.config)
            checkpoint = Checkpoint(archive)
            trust = Trust.of(archive.source, calling_cls, trusted, choice.vouched)
            target = restoring.chosen_class(archive, choice.config, trust)
            unpacker = Unpacker(archive, choice.vouched)
            config = unpacker.localized(choice.config)
            tensors, nbytes = len(Checkpoint(archive).outline()), archive.weights().size
            with restoring.in_force(trust, unpacker), Loading(checkpoint) as loading:
                model = restoring.build_model(target, config, trainer, choice, tensors=tensors, nbytes=nbytes)
                load_weights(self, SaveRestoreConnector, model, config, loading, strict)
            unpacker.hand_over(model, choice.stored)
        return model if map_location is None else model.to(map_location)

    def modify_state_dict(self, conf: DictConfig, state_dict: dict[str, Any]) -> dict[str, Any]:
        """Override this to rename or convert the weights before they are loaded."""
        return state_dict

    def load_instance_with_state_dict(self, instance: Any, state_dict: dict[str, Any], strict: bool) -> None:
        """Override this to load the weights in another way."""
        instance.load_state_dict(state_dict, strict=strict)


def load_weights(
    connector: Any, stock: type, model: nn.Module, config: Config, loading: Loading, strict: bool
) -> None:
    """Load through the connector's hooks. Those of `stock`, its base class, are known to read no tensor."""
    hooks = "modify_state_dict", "load_instance_with_state_dict"
    is_stock = all(getattr(type(connector), hook) is getattr(stock, hook) for hook in hooks)
    state = loading.state_dict(model, is_lazy=is_stock)
    if type(connector).modify_state_dict is not SaveRestoreConnector.modify_state_dict:
        state = connector.modify_state_dict(containers.dict_config(config), state)
    try:
        connector.load_instance_with_state_dict(model, state, strict)
    except RuntimeError as error:
        if not str(error).startswith("Error(s) in loading state_dict"):
            raise
        raise WeightsMismatchError(f"{loading.source} does not fit the model. {error}") from None
