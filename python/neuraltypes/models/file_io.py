"""The base class for objects that are saved to files and restored from them.

This is imported with the package, so the work is imported only when it is called.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, overload

import torch

from neuraltypes.atomic_files import StrPath
from neuraltypes.configs.values import Override, Trusted

if TYPE_CHECKING:
    from neuraltypes.models.connector import SaveRestoreConnector

type Device = torch.device | str | int | None


class FileIO:
    """Gives an `nn.Module` that is also a `Serialization` its config files and its `.nemo` archives."""

    _save_restore_connector: SaveRestoreConnector | None = None

    def save_to(self, save_path: StrPath, save_restore_connector: SaveRestoreConnector | None = None) -> None:
        """Write the config, the weights and the artifacts to one archive. If that fails, the old one stays.

        The connector defaults to the one that restored this model.
        """
        _connector(save_restore_connector or self._save_restore_connector).save_to(self, save_path)

    @classmethod
    def restore_from(
        cls,
        restore_path: StrPath,
        override_config_path: Override = None,
        map_location: Device = None,
        strict: bool = True,
        return_config: bool = False,
        trainer: object = None,
        save_restore_connector: SaveRestoreConnector | None = None,
        *,
        trusted: Trusted = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> Any:
        """The model in an archive or an unpacked directory or, if `return_config`, only its config.

        `override_config_path`, a YAML file or a config, replaces the stored config. `trusted` lists the
        packages, classes and functions that the stored config may use beyond modules already imported.
        What an override repeats from the stored config is held to the same rule.
        """
        connector = _connector(save_restore_connector or cls._save_restore_connector)
        model = connector.restore_from(
            cls,
            restore_path,
            override_config_path,
            map_location,
            strict,
            return_config,
            trainer,
            trusted=trusted,
            **({"arguments": arguments} if arguments else {}),  # an overriding connector may not take it
        )
        if save_restore_connector is not None and isinstance(model, FileIO):
            model._save_restore_connector = save_restore_connector
        return model

    @classmethod
    def from_config_file(cls, path2yaml_file: StrPath) -> Any:
        """Build what a YAML file describes, at its top or under `model:`. The file is trusted as code is."""
        from neuraltypes.models import config_files

        return config_files.build_from(cls, path2yaml_file)

    def to_config_file(self, path2yaml_file: StrPath) -> None:
        """Write this object's config as YAML."""
        from neuraltypes.models import config_files

        config_files.write(self, path2yaml_file)

    @overload
    def register_artifact(self, config_key: str, path: StrPath) -> str: ...
    @overload
    def register_artifact(
        self, config_key: str, path: StrPath | None, verify_src_exists: bool = True
    ) -> str | None: ...
    def register_artifact(
        self, config_key: str, path: StrPath | None, verify_src_exists: bool = True
    ) -> str | None:
        """Have `save_to` pack a file, and return the path to read it from: in a restore, the packed copy's.

        An empty `path` gives None, and so does a missing file unless `verify_src_exists`.
        """
        from neuraltypes.models import artifacts

        return artifacts.register(self, config_key, path, required=verify_src_exists) if path else None


def _connector(chosen: SaveRestoreConnector | None) -> SaveRestoreConnector:
    from neuraltypes.models.connector import SaveRestoreConnector

    return chosen or SaveRestoreConnector()
