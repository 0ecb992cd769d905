"""Builds the model that the target of `check` names."""

import inspect
from collections.abc import Sequence
from operator import attrgetter
from pathlib import Path
from typing import Any

from torch import nn

from neuraltypes.cli.importing import import_named
from neuraltypes.cli.outcomes import UsageError
from neuraltypes.extras import from_extra
from neuraltypes.models.errors import UntrustedError
from neuraltypes.models.neural_module import NeuralModule
from neuraltypes.signatures import signature_of

_HUB = "hf:"


def load(target: str, trusted: Sequence[str]) -> tuple[nn.Module, Any]:
    """Return the model, and the inputs that came with it or `None`."""
    path = Path(target)
    module, _, name = target.rpartition(":")
    if target.startswith(_HUB):
        made = _pretrained(target.removeprefix(_HUB))
    elif path.suffix.lower() in (".yaml", ".yml"):
        made = NeuralModule.from_config_file(path)
    elif path.suffix.lower() in (".nemo", ".safetensors") or (path.exists() and path.suffix != ".py"):
        made = _restored(path, trusted)
    elif module and name:
        made = _from_factory(module, name)
    else:
        raise UsageError(
            f"{target!r} is no YAML file, archive, hf:NAME or factory such as package.module:make_model"
        )
    model, inputs = made if isinstance(made, tuple) and len(made) == 2 else (made, None)
    if not isinstance(model, nn.Module):
        raise UsageError(
            f"{target} gives {type(model).__name__}, not an nn.Module or a pair of one and its inputs"
        )
    return model, inputs


def _from_factory(module_name: str, name: str) -> Any:
    module = import_named(module_name)
    try:
        factory = attrgetter(name)(module)
    except AttributeError:
        raise UsageError(f"{module_name} has no {name!r}") from None
    if isinstance(factory, nn.Module) or not callable(factory):
        return factory
    try:
        if isinstance(factory, type):  # Its own signature would be that of a `__new__` which takes anything.
            signature_of(inspect.getattr_static(factory, "__init__")).bind(None)
        else:
            signature_of(factory).bind()
    except TypeError as error:
        raise UsageError(
            f"{name} is {error}: name a function that builds the model, or a YAML config"
        ) from None
    return factory()


def _pretrained(name: str) -> Any:
    """Load a transformers model from the hub or a folder, with its head, and run none of its own code."""
    with from_extra("transformers"):
        import transformers

    config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    classes = (getattr(transformers, each, None) for each in config.architectures or ())
    heads = (
        cls for cls in classes if isinstance(cls, type) and issubclass(cls, transformers.PreTrainedModel)
    )
    cls: Any = next(heads, transformers.AutoModel)
    # Half precision would hide a small leak in its rounding.
    return cls.from_pretrained(name, dtype="float32", trust_remote_code=False)


def _restored(path: Path, trusted: Sequence[str]) -> Any:
    from neuraltypes.configs.trust import Trust, locate
    from neuraltypes.models.describing import describe_archive

    name = describe_archive(path).model_class or ""
    try:
        if not name.startswith("nemo."):
            return NeuralModule.restore_from(path, map_location="cpu", trusted=trusted)
        cls: Any = locate(name, Trust.of(str(path), NeuralModule, trusted))
        from neuraltypes.integrations.nemo.connector import SaveRestoreConnector

        return cls.restore_from(str(path), map_location="cpu", save_restore_connector=SaveRestoreConnector())
    except UntrustedError as error:
        raise UsageError(str(error).replace(f"trusted=[{error.name!r}]", f"--trust {error.name}")) from None
