"""What a layer's tensors do not show: its class and, for one of torch's, settings such as a dropout rate."""

import numbers
from collections.abc import Mapping
from typing import Any

from torch import nn

from neuraltypes.configs.constructors import class_of
from neuraltypes.configs.trust import name_of

_CONV_PADDING = "_reversed_padding_repeated_twice"
"""A convolution pads by this, and not by `padding`, unless it pads with zeros."""


def kind_of(module: nn.Module, model: nn.Module) -> str | None:
    """The class name of a layer of torch's, or the dotted name of a weightless one from the model's package.

    Other layers have no kind. Libraries replace them with equivalent ones, between releases or for speed.
    """
    if module._modules:
        return None
    if not is_torchs(module):
        is_own = package_of(type(module)) == package_of(class_of(model))
        return name_of(type(module)) if is_own and not (module._parameters or module._buffers) else None
    if isinstance(module, nn.modules.batchnorm._BatchNorm):
        return "BatchNorm"  # distributed training converts it to a SyncBatchNorm
    return (getattr(module, "cls_to_become", None) or type(module)).__name__  # a lazy layer changes its class


def settings_of(module: nn.Module) -> dict[str, Any]:
    """The plain attributes of one of torch's layers, as JSON values."""
    attributes = vars(module) if is_torchs(module) else {}
    names = [name for name in attributes if name == _CONV_PADDING or not name.startswith("_")]
    values = {name: _plain(attributes[name]) for name in names if name != "training"}
    return {name: value for name, value in values.items() if is_setting(value)}


def apply_settings(module: nn.Module, settings: Mapping[str, Any]) -> None:
    for name, built in settings_of(module).items():
        if (saved := settings.get(name, built)) != built:
            vars(module)[name] = tuple(saved) if type(saved) is list else saved


def is_setting(value: Any) -> bool:
    items = value if type(value) is list else [value]
    return all(item is None or type(item) in (bool, int, float, str) for item in items)


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.item() if isinstance(value, numbers.Number) and hasattr(value, "item") else value  # NumPy's


def package_of(cls: type) -> str:
    return cls.__module__.partition(".")[0]


def is_torchs(module: nn.Module) -> bool:
    return type(module).__module__.startswith("torch.nn.modules.")
