"""The base class for typed modules."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from neuraltypes.checking.typing_mixin import Typing
from neuraltypes.models.file_io import FileIO
from neuraltypes.models.serialization import Serialization


class NeuralModule(nn.Module, Typing, Serialization, FileIO):
    """An `nn.Module` that can declare `input_types` and `output_types`, and be saved and restored."""

    __jit_unused_properties__ = ["num_weights"]  # noqa: RUF012

    @property
    def num_weights(self) -> int:
        """The number of trainable weights."""
        return sum(parameter.numel() for parameter in self.parameters() if parameter.requires_grad)

    def input_example(self, max_batch: int | None = None, max_dim: int | None = None) -> Any:
        """Override this to supply inputs for `forward` where generated ones will not do."""
        return None

    def freeze(self) -> None:
        """Stop training every parameter, and switch to evaluation mode."""
        # A second call must not record the first one's work as the state to go back to.
        self._frozen_grad_map: dict[str, bool] = self._trainable() | getattr(self, "_frozen_grad_map", {})
        self.requires_grad_(False).eval()

    def unfreeze(self, partial: bool = False) -> None:
        """Train every parameter again or, if `partial`, those that were trainable before `freeze`."""
        before = vars(self).pop("_frozen_grad_map", None)
        if partial and before is None:
            raise ValueError("unfreeze(partial=True) undoes freeze(), which has not been called")
        self._set_trainable(before if partial else {})
        self.train()

    @contextmanager
    def as_frozen(self) -> Iterator[None]:
        """Freeze the module inside the block, then put each parameter and submodule back as it was."""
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
