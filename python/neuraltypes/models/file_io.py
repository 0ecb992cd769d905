"""The base class for objects that are saved to files and restored from them.

This module is imported with the package, so each method imports what it needs when it is called.
"""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, overload

from torch.types import Device

from neuraltypes.atomic_files import StrPath
from neuraltypes.configs.values import Override, Trusted

if TYPE_CHECKING:
    from neuraltypes.archives.loading import LoadResult
    from neuraltypes.models.connector import SaveRestoreConnector


class FileIO:
    """Adds `save_to`, `restore_from` and config files to an `nn.Module` that is also a `Serialization`.

    `NeuralModule` inherits from this. An object that is no module, such as a tokenizer, may do so to register
    artifacts for the model that holds it.

    Examples:
        >>> from torch import nn
        >>> from neuraltypes import FileIO, Serialization
        >>> class Dense(nn.Linear, Serialization, FileIO): ...
        >>> Dense(4, 3).save_to("dense.nemo")
        >>> Dense.restore_from("dense.nemo")
        Dense(in_features=4, out_features=3, bias=True)
    """

    # Not a SaveRestoreConnector: libraries such as transformers evaluate the annotations of a class's bases.
    _save_restore_connector: Any = None

    def save_to(
        self, save_path: StrPath, save_restore_connector: "SaveRestoreConnector | None" = None
    ) -> None:
        """Write the model to one file. If that fails, the file that was there stays as it was.

        Args:
            save_path: Gets a safetensors file if that is its suffix, and otherwise a `.nemo` archive.
            save_restore_connector: What does the work. It defaults to the one that restored this model.

        Examples:
            >>> from torch import nn
            >>> from neuraltypes import NeuralModule
            >>> class Head(NeuralModule):
            ...     def __init__(self, classes):
            ...         super().__init__()
            ...         self.linear = nn.Linear(4, classes)
            >>> Head(3).save_to("head.nemo")
            >>> Head(3).save_to("head.safetensors")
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
        save_restore_connector: "SaveRestoreConnector | None" = None,
        *,
        trusted: Trusted = (),
        arguments: Mapping[str, Any] | None = None,
    ) -> Any:
        """Give back the model that was saved, with its arguments, tensors, dtypes, ties, flags and modes.

        Args:
            restore_path: A `.nemo` archive, a safetensors file from `save_to`, or an unpacked directory.
            override_config_path: A YAML file or a config that replaces the stored config.
            map_location: The device to move the model to. By default it stays where its constructor puts it.
            strict: Whether the archive's tensors must be exactly the model's. If not, those that fit are
                loaded, and a warning names those whose shapes differ.
            return_config: Return the config, and build nothing.
            trainer: Goes to a constructor that has a parameter of this name.
            save_restore_connector: What does the work. The model keeps it for `save_to`.
            trusted: The packages, classes and functions that the stored config may import and call. Without
                it, the config may build only `nn.Module` and `Serialization` classes that are imported.
            arguments: Constructor arguments, by name, that replace stored ones or could not be stored.

        Returns:
            The model or, if `return_config`, its config.

        Examples:
            >>> from torch import nn
            >>> from neuraltypes import NeuralModule
            >>> class Head(NeuralModule):
            ...     def __init__(self, classes):
            ...         super().__init__()
            ...         self.linear = nn.Linear(4, classes)
            >>> Head(3).double().eval().save_to("head.nemo")
            >>> head = Head.restore_from("head.nemo")
            >>> head.linear.weight.dtype, head.training
            (torch.float64, False)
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

    def load_weights(
        self,
        path: StrPath,
        strict: bool = True,
        *,
        save_restore_connector: "SaveRestoreConnector | None" = None,
    ) -> "LoadResult":
        """Load an archive's weights into this model, which keeps its own dtypes, ties, flags and modes.

        Use this for a model that was changed after it was built, which `restore_from` cannot build again.

        Args:
            path: A `.nemo` archive, any safetensors file, or an unpacked directory. Its config is not used.
            strict: Whether the archive's tensors must be exactly the model's. If not, those that fit are
                loaded, and a warning names those whose shapes differ.
            save_restore_connector: What does the work. It defaults to the one that restored this model.

        Returns:
            The keys that were not loaded, as `missing_keys`, `unexpected_keys` and `skipped_keys`.

        Examples:
            >>> from torch import nn
            >>> from neuraltypes import NeuralModule
            >>> class Head(NeuralModule):
            ...     def __init__(self, classes):
            ...         super().__init__()
            ...         self.linear = nn.Linear(4, classes)
            >>> tuned, head = Head(3), Head(3)
            >>> tuned.linear, head.linear = nn.Linear(4, 2), nn.Linear(4, 2)
            >>> tuned.save_to("tuned.nemo")
            >>> head.load_weights("tuned.nemo")
            LoadResult(missing_keys=[], unexpected_keys=[], skipped_keys=[])
        """
        return _connector(save_restore_connector or self._save_restore_connector).load_weights(
            self, path, strict
        )

    @classmethod
    def from_config_file(cls, path2yaml_file: StrPath) -> Any:
        """Build what a YAML file describes, at its top or under `model:`.

        Args:
            path2yaml_file: The file, which is trusted as your own code is.

        Returns:
            The object.

        Examples:
            >>> from pathlib import Path
            >>> from neuraltypes import NeuralModule
            >>> _ = Path("run.yaml").write_text("model: {_target_: torch.nn.Dropout, p: 0.2}")
            >>> NeuralModule.from_config_file("run.yaml")
            Dropout(p=0.2, inplace=False)
        """
        from neuraltypes.models import config_files

        return config_files.build_from(cls, path2yaml_file)

    def to_config_file(self, path2yaml_file: StrPath) -> None:
        """Write this object's config as YAML.

        Args:
            path2yaml_file: The file, which is replaced all at once.

        Examples:
            >>> from pathlib import Path
            >>> from neuraltypes import FileIO, Serialization
            >>> class Filter(Serialization, FileIO):
            ...     def __init__(self, taps): ...
            >>> Filter(9).to_config_file("filter.yaml")
            >>> "taps: 9" in Path("filter.yaml").read_text()
            True
        """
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
        """Have `save_to` pack a file, as it is now.

        Args:
            config_key: The argument, or the dotted key of the config, that names the file.
            path: The file.
            verify_src_exists: Whether a missing file is an error.

        Returns:
            The path to read the file from, which in a restore is that of the packed copy. None if `path` is
            empty, or is missing and may be.

        Examples:
            >>> from pathlib import Path
            >>> from neuraltypes import NeuralModule
            >>> class Speller(NeuralModule):
            ...     def __init__(self, words):
            ...         super().__init__()
            ...         self.words = Path(self.register_artifact("words", words)).read_text().split()
            >>> _ = Path("words.txt").write_text("the cat")
            >>> Speller("words.txt").save_to("speller.nemo")
            >>> Path("words.txt").unlink()
            >>> Speller.restore_from("speller.nemo").words
            ['the', 'cat']
        """
        from neuraltypes.models import artifacts

        return artifacts.register(self, config_key, path, required=verify_src_exists) if path else None


def _connector(chosen: "SaveRestoreConnector | None") -> "SaveRestoreConnector":
    from neuraltypes.models.connector import SaveRestoreConnector

    return chosen or SaveRestoreConnector()
