"""The base class for models that have pretrained weights to download."""

import difflib
import os
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.types import Device

from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.configs.values import Override, Trusted
from neuraltypes.models.errors import UnknownModelError
from neuraltypes.models.file_io import FileIO
from neuraltypes.models.pretrained import PretrainedModelInfo
from neuraltypes.models.serialization import Serialization

if TYPE_CHECKING:
    from neuraltypes.models.connector import SaveRestoreConnector


class Model(Typing, Serialization, FileIO):
    """Adds `from_pretrained` to a `NeuralModule`, an `nn.Module` or a `LightningModule`.

    Examples:
        >>> from torch import nn
        >>> from neuraltypes import Model, NeuralModule, PretrainedModelInfo
        >>> class Head(NeuralModule, Model):
        ...     def __init__(self, classes):
        ...         super().__init__()
        ...         self.linear = nn.Linear(4, classes)
        ...
        ...     @classmethod
        ...     def list_available_models(cls):
        ...         return [PretrainedModelInfo("three", "Three classes", location="three.nemo")]
        >>> Head(3).save_to("three.nemo")
        >>> Head.get_available_model_names()
        ['three']
        >>> head = Head.from_pretrained("three")
        >>> head.linear.out_features, head.training
        (3, False)
    """

    @classmethod
    def list_available_models(cls) -> list[PretrainedModelInfo] | None:
        """Override this to offer pretrained models by name."""
        return []

    @classmethod
    def get_available_model_names(cls) -> list[str]:
        """The names of the listed models, without their aliases."""
        return [info.pretrained_model_name for info in cls.list_available_models() or ()]

    @classmethod
    def from_pretrained(
        cls,
        model_name: str,
        refresh_cache: bool = False,
        override_config_path: Override = None,
        map_location: Device = None,
        strict: bool = True,
        return_config: bool = False,
        trainer: object = None,
        save_restore_connector: "SaveRestoreConnector | None" = None,
        return_model_file: bool = False,
        *,
        trusted: Trusted = (),
        arguments: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Download a model unless it is in the cache, and restore it in evaluation mode.

        The arguments that are not described here are those of `restore_from`.

        Args:
            model_name: The name or an alias of a listed model, or `org/name` on Hugging Face.
            refresh_cache: Download it again. If that fails, the cached copy stays.
            return_model_file: Return the path of the archive, and build nothing.
            **options: For the `from_pretrained` of a later base class, such as `PyTorchModelHubMixin`. That
                method gets each call that has options, or that names a directory or no archive.

        Returns:
            The model, or else its config or its path if one of those is asked for.

        Examples:
            >>> from neuraltypes import Model
            >>> Model.from_pretrained("my-team/tagger")  # doctest: +SKIP
        """
        other = getattr(super(), "from_pretrained", None)
        if override_config_path is not None or return_config or return_model_file or save_restore_connector:
            other = None  # it would ignore them
        if options and other is None:
            raise TypeError(f"from_pretrained() got an unexpected keyword argument {next(iter(options))!r}")
        shared = {"map_location": map_location, "force_download": refresh_cache or None}
        passed_on = {key: value for key, value in shared.items() if value is not None}
        passed_on |= {**(arguments or {}), **options}
        if other and (options or os.path.isdir(model_name)):
            return other(model_name, **passed_on)
        try:
            info = _find(cls, model_name)
            path = _fetch(info or model_name, refresh_cache)
        except UnknownModelError:
            if other is None:
                raise
            return other(model_name, **passed_on)
        if return_model_file:
            return str(path)
        model = (info.class_ if info and info.class_ else cls).restore_from(
            path,
            override_config_path=override_config_path,
            map_location=map_location,
            strict=strict,
            return_config=return_config,
            trainer=trainer,
            save_restore_connector=save_restore_connector,
            trusted=trusted,
            **({} if arguments is None else {"arguments": arguments}),  # an override may not take them
        )
        if not return_config:
            model.eval()
        return model


def _fetch(model: PretrainedModelInfo | str, refresh: bool) -> Path:
    if isinstance(model, str):
        from neuraltypes.models import hub

        return hub.fetch(model, refresh=refresh)
    from neuraltypes.models import downloads

    return downloads.fetch(model, refresh=refresh)


def _find(cls: type[Model], name: str) -> PretrainedModelInfo | None:
    """The listed model with this name, or None for a name on Hugging Face."""
    listed = cls.list_available_models() or []
    known = {alias: info for info in reversed(listed) for alias in info.names}
    known |= {info.pretrained_model_name: info for info in reversed(listed)}  # names win over aliases
    if name in known:
        return known[name]
    if name.endswith((".nemo", ".safetensors")):
        hint = "For a file, use restore_from"
    elif "/" in name:
        return None
    elif near := difflib.get_close_matches(name, known):
        hint = f"Did you mean {' or '.join(map(repr, near))}?"
    elif known:
        hint = f"It lists {', '.join(map(repr, cls.get_available_model_names()))}"
    else:
        hint = "It lists none; a name on Hugging Face has the form org/name"
    raise UnknownModelError(f"{cls.__name__} has no pretrained model {name!r}. {hint}")
