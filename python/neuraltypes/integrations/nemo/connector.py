"""Gives NeMo's own models our reader of archives."""

import filecmp
from typing import Any

import torch
from nemo.core import ModelPT
from nemo.core.connectors.save_restore_connector import SaveRestoreConnector as NemoConnector
from omegaconf import OmegaConf

from neuraltypes.archives.archive import Archive, open_archive
from neuraltypes.archives.checkpoint import Checkpoint
from neuraltypes.archives.loading import Loading
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs import containers
from neuraltypes.configs.values import Config, Override, dotted, texts
from neuraltypes.models import overrides
from neuraltypes.models.connector import load_weights
from neuraltypes.models.errors import UntrustedError
from neuraltypes.models.file_io import Device
from neuraltypes.models.unpacking import Unpacker


class SaveRestoreConnector(NemoConnector):  # type: ignore[misc]
    """Pass one to NeMo's `restore_from` or `from_pretrained` for a faster restore that checks the archive.

    NeMo still builds the model, under its own list of allowed classes, and still saves it.
    """

    def restore_from(
        self,
        calling_cls: Any,
        restore_path: StrPath,
        override_config_path: Override = None,
        map_location: Device = None,
        strict: bool = True,
        return_config: bool = False,
        trainer: object = None,
        validate_access_integrity: bool = True,
    ) -> Any:
        with open_archive(restore_path) as archive:
            choice = overrides.choose(archive, override_config_path)
            _refuse_escapes(choice, archive)
            if return_config:
                return containers.dict_config(choice.config)
            checkpoint = Checkpoint(archive)
            unpacker = Unpacker(archive, choice.vouched)
            for member in archive.artifacts:  # NeMo also looks for files that the config does not name
                unpacker.unpack(member)
            config = unpacker.localized(choice.config)
            calling_cls._set_model_restore_state(is_being_restored=True, folder=str(unpacker.folder.path))
            try:
                with Loading(checkpoint) as loading:
                    model = _build(calling_cls, config, trainer)
                    _refuse_local_artifacts(model, unpacker)
                    load_weights(self, NemoConnector, model, config, loading, strict)
            finally:
                calling_cls._set_model_restore_state(is_being_restored=False)
        model._artifact_folder = unpacker.folder  # keeps the files for as long as the model
        default = "cuda" if torch.cuda.is_available() else "cpu"  # NeMo's
        return model.to(default if map_location is None else map_location)


def _build(calling_cls: Any, config: Config, trainer: object) -> Any:
    cfg = containers.dict_config(config)
    OmegaConf.set_struct(cfg, True)
    return calling_cls.from_config_dict(config=cfg, trainer=trainer)


def _refuse_escapes(choice: overrides.Choice, archive: Archive) -> None:
    """NeMo resolves a config several times over, and each pass would bring more escaped text to life."""
    for place, text in texts(choice.config):
        if "${" in text and text not in choice.vouched:
            raise UntrustedError(f"{archive.source}: NeMo would take {dotted(place)} for an interpolation")


def _refuse_local_artifacts(model: Any, unpacker: Unpacker) -> None:
    """NeMo's constructors register their artifacts with a connector of their own, so we look afterwards."""
    for module in model.modules():
        registered = module.artifacts if isinstance(module, ModelPT) and module.has_artifacts() else {}
        for key, item in registered.items():
            if item.path_type.name != "LOCAL_PATH" or unpacker.may_read(item.path):
                continue
            # A local copy of a packed file, as a training config names it, gives nothing away.
            packed = unpacker.folder.path.rglob("*")
            if not any(filecmp.cmp(item.path, file, shallow=False) for file in packed):
                raise unpacker.refusal(key, item.path)
