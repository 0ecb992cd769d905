"""The base class for models that have pretrained weights to download."""

import difflib
from typing import TYPE_CHECKING, Any

from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.configs.values import Override, Trusted
from neuraltypes.models.errors import UnknownModelError
from neuraltypes.models.file_io import Device, FileIO
from neuraltypes.models.pretrained import PretrainedModelInfo
from neuraltypes.models.serialization import Serialization

if TYPE_CHECKING:
    from neuraltypes.models.connector import SaveRestoreConnector


class Model(Typing, Serialization, FileIO):
    """Adds `from_pretrained` to a `NeuralModule`, an `nn.Module` or a `LightningModule`."""

    @classmethod
    def list_available_models(cls) -> list[PretrainedModelInfo] | None:
        """Override this to offer pretrained models by name."""
        return []

    @classmethod
    def get_available_model_names(cls) -> list[str]:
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
        save_restore_connector: SaveRestoreConnector | None = None,
        return_model_file: bool = False,
        *,
        trusted: Trusted = (),
    ) -> Any:
        """Restore a listed model, by name or alias, or one from Hugging Face, as `org/name`.

        It is downloaded once, or again if `refresh_cache`. `return_model_file` gives its path instead.
        The other arguments are those of `restore_from`.
        """
        info = _find(cls, model_name)
        if info is None:
            from neuraltypes.models import hub

            path = hub.fetch(model_name, refresh=refresh_cache)
        else:
            from neuraltypes.models import downloads

            path = downloads.fetch(info, refresh=refresh_cache)
        if return_model_file:
            return str(path)
        return (info.class_ if info and info.class_ else cls).restore_from(
            path,
            override_config_path=override_config_path,
            map_location=map_location,
            strict=strict,
            return_config=return_config,
            trainer=trainer,
            save_restore_connector=save_restore_connector,
            trusted=trusted,
        )


def _find(cls: type[Model], name: str) -> PretrainedModelInfo | None:
    """The listed model with this name, or None for a name on Hugging Face."""
    listed = cls.list_available_models() or []
    known = {alias: info for info in reversed(listed) for alias in info.names}
    known |= {info.pretrained_model_name: info for info in reversed(listed)}  # names win over aliases
    if name in known:
        return known[name]
    if name.endswith(".nemo"):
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
