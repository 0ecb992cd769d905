"""The base class for checks of your own."""

import copy
from abc import ABC, abstractmethod
from typing import Any

import torch
from torch import nn

from neuraltypes.running.arguments import Arguments, arguments_for, split_inputs
from neuraltypes.running.nests import map_tensors
from neuraltypes.verification.default_inputs import generated_inputs
from neuraltypes.verification.report import Result


class VerificationBase(ABC):
    """Subclass this and write `check`. Pass the class to `verify(checks=...)` to run it isolated and seeded.

    The two underscored methods are for subclasses, and have the names that Lightning Bolts gave them.

    Args:
        model: The module to check.

    Examples:
        >>> import torch
        >>> from neuraltypes import VerificationBase, verify
        >>> class Bounded(VerificationBase):
        ...     def check(self, inputs):
        ...         return bool(self._model_forward(inputs).abs().max() <= 1)
        >>> verify(torch.nn.Tanh(), torch.randn(4, 3), checks=[Bounded]).ok
        True
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model

    @abstractmethod
    def check(self, *args: Any, **kwargs: Any) -> bool | Result:
        """Return whether the model passes. `verify` calls this with its `inputs`."""

    def _get_input_array_copy(self, input_array: Any = None) -> Any:
        """Return a deep copy of `input_array` on the model's device. The default is the model's example."""
        return input_array_copy(self.model, input_array)

    def _model_forward(self, input_array: Any) -> Any:
        """Call the model: a tuple is positional, a dict is keywords, and anything else is one argument."""
        args, kwargs = split_inputs(input_array)
        return self.model(*args, **kwargs)


def input_array_copy(model: nn.Module, input_array: Any = None) -> Any:
    """Return a deep copy of `input_array`, on the model's device.

    The default is the model's `example_input_array`, or else inputs that are generated from its types.
    In a `LightningModule`, the example goes through all three hooks that a batch does, its data module's too.
    """
    is_example = input_array is None
    if is_example and (input_array := getattr(model, "example_input_array", None)) is None:
        return generated_inputs(model)
    hooks: Any = model
    if is_example and hasattr(model, "on_before_batch_transfer"):
        batch = copy.deepcopy(map_tensors(lambda _, tensor: tensor.detach(), input_array))
        batch = hooks._apply_batch_transfer_handler(hooks._on_before_batch_transfer(batch))
    else:
        (moved,), _ = arguments_for(model, Arguments((input_array,), {}))
        batch = copy.deepcopy(moved)
        if hasattr(model, "transfer_batch_to_device"):
            batch = hooks.transfer_batch_to_device(batch, model.device, 0)
    if not is_example:
        return batch
    # Lightning unpacks a list too, and gives batches the precision that it gave the model.
    dtype = getattr(model, "dtype", torch.float32)
    if dtype is not torch.float32:
        batch = map_tensors(
            lambda _, tensor: tensor.to(dtype) if tensor.is_floating_point() else tensor, batch
        )
    return tuple(batch) if type(batch) is list else batch
