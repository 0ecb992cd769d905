"""The base class for typed modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.models.file_io import FileIO
from neuraltypes.models.serialization import Serialization


class NeuralModule(nn.Module, Typing, Serialization, FileIO):
    """An `nn.Module` that can declare `input_types` and `output_types`, and be saved and restored.

    Examples:
        >>> from torch import nn
        >>> from neuraltypes import NeuralModule
        >>> class Head(NeuralModule):
        ...     def __init__(self, shape):
        ...         super().__init__()
        ...         self.shape, self.linear = shape, nn.Linear(*shape)
        >>> Head((4, 2)).save_to("head.nemo")
        >>> Head.restore_from("head.nemo").shape
        (4, 2)
    """

    __jit_unused_properties__ = ["num_weights"]  # noqa: RUF012

    @property
    def num_weights(self) -> int:
        """The number of trainable weights.

        Examples:
            >>> from torch import nn
            >>> from neuraltypes import NeuralModule
            >>> model = NeuralModule()
            >>> model.linear = nn.Linear(4, 2)
            >>> model.num_weights
            10
        """
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def input_example(self, max_batch: int | None = None, max_dim: int | None = None) -> Any:
        """Override this to supply inputs for `forward` where generated ones will not do.

        Args:
            max_batch: The batch size to use, or None for any.
            max_dim: The size to give other axes that can vary, or None for any.

        Returns:
            The arguments for `forward`. The default, None, has them generated from its types.

        Examples:
            >>> import torch
            >>> from neuraltypes import NeuralModule
            >>> class Counter(NeuralModule):
            ...     def input_example(self, max_batch=None, max_dim=None):
            ...         return (torch.arange(max_batch or 2),)
            >>> Counter().input_example(max_batch=3)
            (tensor([0, 1, 2]),)
        """
        return None

    def freeze(self) -> None:
        """Stop training every parameter, and switch to evaluation mode.

        Examples:
            >>> from torch import nn
            >>> from neuraltypes import NeuralModule
            >>> model = NeuralModule()
            >>> model.linear = nn.Linear(4, 2)
            >>> model.freeze()
            >>> model.num_weights, model.training
            (0, False)
        """
        # After a second call, `unfreeze(partial=True)` still returns to the state before the first.
        self._frozen_grad_map: dict[str, bool] = self._trainable() | getattr(self, "_frozen_grad_map", {})
        self.requires_grad_(False).eval()

    def unfreeze(self, partial: bool = False) -> None:
        """Train the parameters again, and switch to training mode.

        Args:
            partial: Train only those that were trainable before `freeze`.

        Examples:
            >>> from torch import nn
            >>> from neuraltypes import NeuralModule
            >>> model = NeuralModule()
            >>> model.linear = nn.Linear(4, 2)
            >>> model.linear.bias.requires_grad = False
            >>> model.freeze()
            >>> model.unfreeze(partial=True)
            >>> model.num_weights
            8
        """
        before = vars(self).pop("_frozen_grad_map", None)
        if partial and before is None:
            raise ValueError("unfreeze(partial=True) undoes freeze(), which has not been called")
        self._set_trainable(before if partial else {})
        self.train()

    @contextmanager
    def as_frozen(self) -> Iterator[None]:
        """Freeze the module inside the block, then put each parameter and submodule back as it was.

        Examples:
            >>> from torch import nn
            >>> from neuraltypes import NeuralModule
            >>> model = NeuralModule()
            >>> model.linear = nn.Linear(4, 2)
            >>> with model.as_frozen():
            ...     model.num_weights
            0
            >>> model.num_weights
            10
        """
        trainable = self._trainable()
        modes = {module: module.training for module in self.modules()}
        was_frozen = hasattr(self, "_frozen_grad_map")
        self.freeze()
        try:
            yield
        finally:
            if not was_frozen:
                self.unfreeze()
            self._set_trainable(trainable)
            for module, training in modes.items():
                module.training = training

    def _trainable(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self.named_parameters()}

    def _set_trainable(self, trainable: dict[str, bool]) -> None:
        for name, parameter in self.named_parameters():
            differentiable = parameter.is_floating_point() or parameter.is_complex()
            parameter.requires_grad = trainable.get(name, differentiable)
