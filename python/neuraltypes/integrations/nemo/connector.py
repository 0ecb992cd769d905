"""Gives NeMo's own models our reader of archives."""

import filecmp
import os
from pathlib import Path
from typing import Any

import torch
from nemo.core import ModelPT
from nemo.core.connectors.save_restore_connector import SaveRestoreConnector as NemoConnector
from omegaconf import OmegaConf
from torch.types import Device

from neuraltypes.archives.archive import Archive, open_archive
from neuraltypes.archives.loading import loading
from neuraltypes.atomic_files import StrPath
from neuraltypes.configs import containers
from neuraltypes.configs.values import Config, Override, dotted, texts
from neuraltypes.models import overrides
from neuraltypes.models.connector import hooks_of, how_built
from neuraltypes.models.errors import UntrustedError
from neuraltypes.models.unpacking import Unpacker


class SaveRestoreConnector(NemoConnector):  # type: ignore[misc]
    """Pass one to NeMo's `restore_from` or `from_pretrained` for a faster restore that checks the archive.

    NeMo still builds the model, under its own list of allowed classes, and still saves it. The options
    `model_extracted_dir`, `model_config_yaml` and `model_weights_ckpt` work as in NeMo's own connector.

    Examples:
        >>> from nemo.collections.asr.models import ASRModel  # doctest: +SKIP
        >>> from neuraltypes.integrations.nemo import SaveRestoreConnector  # doctest: +SKIP
        >>> ASRModel.restore_from("asr.nemo", save_restore_connector=SaveRestoreConnector())  # doctest: +SKIP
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
        if self.model_extracted_dir is not None and os.path.isdir(self.model_extracted_dir):
            restore_path = self.model_extracted_dir
        # NeMo joins each name to the directory, so it may start with "./", or be a path in there.
        names = self.model_config_yaml, self.model_weights_ckpt
        config_name, weights_name = (
            Path(os.path.relpath(Path(restore_path, name), restore_path)).as_posix() for name in names
        )
        with open_archive(restore_path, config_name, weights_name) as archive:
            choice = overrides.choose(archive, override_config_path)
            unpacker = Unpacker(archive, choice.vouched)
            _refuse_escapes(choice, archive, unpacker)
            if return_config:
                return containers.dict_config(choice.config)
            archive.verify_files()
            with loading(archive) as loader:
                for member in archive.artifacts:  # NeMo also looks for files that the config does not name
                    unpacker.unpack(member)
                config = unpacker.localized(choice.config)
                calling_cls._set_model_restore_state(is_being_restored=True, folder=str(unpacker.folder.path))
                try:
                    model = _build(calling_cls, config, trainer)
                    _refuse_local_artifacts(model, unpacker)
                    hooks = hooks_of(self, NemoConnector, lambda: config)
                    if config.get("megatron_amp_O2"):  # for which NeMo's own hook renames the keys
                        hooks = hooks._replace(are_stock=False)
                    loader.restore(
                        model, hooks, how_built(archive, model, override_config_path, {}), strict=strict
                    )
                finally:
                    calling_cls._set_model_restore_state(is_being_restored=False)
        model._artifact_folder = unpacker.folder  # keeps the files for as long as the model
        default = "cuda" if torch.cuda.is_available() else "cpu"  # NeMo's
        loader.move(model, default if map_location is None else map_location)
        return model


def _build(calling_cls: Any, config: Config, trainer: object) -> Any:
    cfg = containers.dict_config(config)
    OmegaConf.set_struct(cfg, True)
    return calling_cls.from_config_dict(config=cfg, trainer=trainer)


def _refuse_escapes(choice: overrides.Choice, archive: Archive, unpacker: Unpacker) -> None:
    for place, text in texts(choice.config):
        unpacker.refuse_escape(dotted(place), text)
        # NeMo resolves a config several times over, and each pass removes one level of escaping.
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
