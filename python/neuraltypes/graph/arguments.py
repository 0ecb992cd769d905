"""What an `inputs` argument means."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from neuraltypes.checking.plan import MAX_DEPTH
from neuraltypes.checking.tags import live_type, set_tag

Path = tuple[Any, ...]
"""The keys, positions and field names that lead to a tensor."""


class Arguments(NamedTuple):
    """One call's arguments: `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def arguments_for(model: nn.Module, inputs: Any) -> Arguments:
    """Return copies of `inputs` on the model's device, which the model is free to change.

    A tuple is positional, a mapping is keywords, and anything else, a named tuple included, is one argument.
    The copies keep their tags and have no history. A tensor that is given twice is copied once.
    """
    device = device_of(model)
    copies: dict[int, Tensor] = {}

    def copied(_: Path, tensor: Tensor) -> Tensor:
        if tensor.is_meta and device and device.type != "meta":
            raise ValueError(f"the inputs are on the meta device, and have no values for a model on {device}")
        if id(tensor) not in copies:
            copies[id(tensor)] = tagged_like(tensor, tensor.detach().to(device or tensor.device, copy=True))
        return copies[id(tensor)]

    return Arguments(*map_tensors(copied, tuple(split_inputs(inputs))))


def split_inputs(inputs: Any) -> Arguments:
    """Return `inputs` as arguments, without copying them."""
    if isinstance(inputs, Arguments):
        return inputs
    if isinstance(inputs, tuple) and not hasattr(inputs, "_fields"):
        return Arguments(inputs, {})
    if isinstance(inputs, Mapping):
        return Arguments((), dict(inputs))
    return Arguments((inputs,), {})


def device_of(model: nn.Module) -> torch.device | None:
    """Return the device of the model's first parameter or buffer, or `None` if it has neither."""
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)


def tagged_like(source: Tensor, target: Tensor) -> Tensor:
    """Give `target` the tag of `source`, if that has one, and return it."""
    if (tag := live_type(source)) is not None:
        set_tag(target, tag)
    return target


def map_tensors(change: Callable[[Path, Tensor], Any], value: Any, path: Path = ()) -> Any:
    """Put `change(path, tensor)` in the place of each tensor in lists, tuples, mappings and records.

    A record is a dataclass, or any object that is not callable and has tensors as attributes. The result has
    new containers of the same classes, and shares any other object with `value`.
    """
    if isinstance(value, Tensor):
        return change(path, value)
    if len(path) > MAX_DEPTH + 2:
        raise ValueError(f"a container holds itself, or is nested more than {MAX_DEPTH} levels deep")
    if isinstance(value, nn.utils.rnn.PackedSequence):  # Its batch sizes must stay on the CPU.
        parts = {name: getattr(value, name) for name in ("data", "sorted_indices", "unsorted_indices")}
        return value._replace(**map_tensors(change, parts, path))
    if isinstance(value, list | tuple):
        items = [map_tensors(change, item, (*path, at)) for at, item in enumerate(value)]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, Mapping):
        mapping = copy.copy(value) if isinstance(value, MutableMapping) else {}
        for key, item in value.items():
            mapping[key] = map_tensors(change, item, (*path, key))
        return mapping
    if names := _fields_of(value):
        record = copy.copy(value)
        for name in names:
            object.__setattr__(record, name, map_tensors(change, getattr(value, name), (*path, name)))
        return record
    return value


def _fields_of(value: Any) -> list[str]:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [field.name for field in dataclasses.fields(value) if hasattr(value, field.name)]
    attributes = {} if callable(value) else getattr(value, "__dict__", {})
    return [name for name, attribute in attributes.items() if isinstance(attribute, Tensor)]
