"""What an `inputs` argument means."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from neuraltypes.checking.tags import live_type, set_tag
from neuraltypes.running.nests import Path, map_tensors
from neuraltypes.signatures import signature_of


class Arguments(NamedTuple):
    """One call's arguments: `model(*args, **kwargs)`."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def objects(self) -> list[object]:
        """The objects other than tensors in the arguments. A call may change one, for example a cache."""
        return [leaf for leaf in tree_leaves(tuple(self)) if not isinstance(leaf, Tensor)]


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


@contextmanager
def explaining_misfit(function: Callable[..., Any], arguments: Arguments) -> Iterator[None]:
    """If the block fails because `function` cannot take `arguments`, say how `inputs` is read."""
    try:
        yield
    except TypeError as error:
        try:
            signature_of(function).bind(*arguments.args, **arguments.kwargs)
        except TypeError:
            raise TypeError(
                f"{error}. As inputs, a tuple is positional, a dict is keywords, and anything else, "
                "such as a list, is one argument. To pass a dict or a tuple whole, write (batch,)."
            ) from error
        raise


def device_of(model: nn.Module) -> torch.device | None:
    """Return the device of the model's first parameter or buffer, or `None` if it has neither."""
    return next((tensor.device for tensor in itertools.chain(model.parameters(), model.buffers())), None)


def tagged_like(source: Tensor, target: Tensor) -> Tensor:
    """Give `target` the tag of `source`, if that has one, and return it."""
    if (tag := live_type(source)) is not None:
        set_tag(target, tag)
    return target
