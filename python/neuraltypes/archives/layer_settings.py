"""What no tensor shows about one of torch's own layers: which layer it is, and settings such as a rate.

The user's classes are left out. They may be renamed and rewritten between a save and a restore.
"""

from collections.abc import Mapping
from typing import Any

from torch import nn


def kind_of(module: nn.Module) -> str | None:
    """The class of a layer that has no tensors, so that no key would show that it was replaced."""
    is_bare = not (module._modules or module._parameters or module._buffers)
    return type(module).__name__ if is_bare and _is_torchs(module) else None


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The attributes that torch calls the layer's constants, as JSON values."""
    names = getattr(type(module), "__constants__", ()) if _is_torchs(module) else ()
    values = {name: vars(module)[name] for name in names if name in vars(module)}
    return {name: list(v) if type(v) is tuple else v for name, v in values.items() if is_setting(v)}


def apply_settings(module: nn.Module, settings: Mapping[str, Any]) -> None:
    for name, built in settings_of(module).items():
        if (saved := settings.get(name, built)) != built:
            vars(module)[name] = tuple(saved) if type(saved) is list else saved


def is_setting(value: object) -> bool:
    items = value if isinstance(value, list | tuple) and type(value) in (list, tuple) else [value]
    return all(item is None or type(item) in (bool, int, float, str) for item in items)


def _is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.")
