"""Saves and restores all that a pass can change in a model."""

from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from neuraltypes.running.writes import BeforeWrites

_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, set, list, deque})
_COPIED_AT_ONCE = 2**27
"""How many bytes of weights are simply copied. Watching for writes instead slows each operation."""


class ModelState:
    """A model as it is now, to go back to any number of times.

    What is written into parameters, or into an optimizer's state, is undone only with `keeping_weights`.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = [(module, type(module), module.training) for module in model.modules()]
        # `fully_shard` swaps a module's parameters, and remembers which are in place.
        self._sharded: list[Any] = [module for module, cls, _ in self._modules if hasattr(cls, "reshard")]
        self._reshard()
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        self._optimizers: list[Optimizer] = []
        self._tensors: dict[int, _TensorState] = {}
        for module, _, _ in self._modules:
            self._save([vars(module)])
            if isinstance(module, torch.jit.ScriptModule):
                self._save([*module.parameters(recurse=False), *module.buffers(recurse=False)])
        for state in self._tensors.values():
            if not isinstance(state.tensor, nn.Parameter):
                state.copy_values()

    def keeping_weights(self) -> AbstractContextManager[Any]:
        """Return a context inside which no weight is lost. A large model's are copied only if written to."""
        self._save(map(vars, self._optimizers))
        room, watched = _COPIED_AT_ONCE, []
        for state in self._tensors.values():
            if state.lacks_values and _is_plain(state.data) and (room := room - state.data.nbytes) < 0:
                watched.append((state.data, state.copy_values))
            else:
                state.copy_values()
        return BeforeWrites(watched) if watched else nullcontext()

    def _save(self, values: Iterable[Any], depth: int = 3) -> None:
        """Note the contents of `values`. The depth reaches a list inside a dict that is an attribute."""
        for value in values:
            if type(value) in _CONTAINERS:
                self._containers.append((value, value.copy() if value else ()))
                if value and depth:
                    self._save(value.values() if isinstance(value, dict) else value, depth - 1)
            elif issubclass(type(value), Tensor):
                if id(value) not in self._tensors:
                    self._tensors[id(value)] = _TensorState(value)
            elif type(value) is torch.Generator:
                self._generators.append((value, value.get_state()))
            elif issubclass(type(value), Optimizer) and value not in self._optimizers:
                self._optimizers.append(value)

    def _reshard(self) -> None:
        for module in self._sharded:
            module.reshard()

    def drop_gradients(self) -> None:
        """Take the gradients off the model, so that a backward pass cannot add to them."""
        for state in self._tensors.values():
            if state.grad is not None:
                state.tensor.grad = None

    def restore(self) -> None:
        self._reshard()
        for container, contents in self._containers:
            if container or contents:
                container.clear()
                (container.extend if isinstance(container, list | deque) else container.update)(contents)
        for module, cls, training in self._modules:
            if type(module) is not cls:
                module.__class__ = cls
            if module.training != training:  # A scripted module keeps its mode outside of `__dict__`.
                module.training = training
        for generator, generator_state in self._generators:
            generator.set_state(generator_state)
        for state in self._tensors.values():
            state.restore()


class _TensorState:
    __slots__ = ("cls", "data", "grad", "is_leaf", "requires_grad", "tensor", "values")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.cls, self.data = tensor, type(tensor), tensor.data
        self.is_leaf, self.requires_grad = tensor.is_leaf, tensor.requires_grad
        self.grad = tensor.grad if self.is_leaf else None
        self.values: Tensor | None = None

    @property
    def lacks_values(self) -> bool:
        return self.values is None and not (self.data.is_meta or is_lazy(self.tensor))

    def copy_values(self) -> None:
        # The version counter misses writes through `.data` and batch norm's, so only a copy can tell.
        if self.lacks_values:
            self.values = self.data.to("cpu", copy=True)

    def restore(self) -> None:
        tensor, data, values = self.tensor, self.data, self.values
        if values is not None and not (_is_plain(data) and torch.equal(data.cpu(), values)):
            with torch.inference_mode(data.is_inference()):
                data.copy_(values)
        if self.is_leaf and tensor.is_leaf:
            tensor.data = data
            if tensor.grad is not self.grad:
                tensor.grad = self.grad
            if tensor.requires_grad != self.requires_grad:
                tensor.requires_grad = self.requires_grad
        elif self.is_leaf:  # It was updated in place with a value that has a history.
            tensor.detach_()
        if type(tensor) is not self.cls:
            tensor.__class__ = self.cls


def _is_plain(data: Tensor) -> bool:
    return type(data) is Tensor and data.layout is torch.strided and not data.is_nested
