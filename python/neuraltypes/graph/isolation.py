"""Runs a model without leaving a mark on it or on the process."""

import pickle
import random
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

_CONTAINERS = frozenset({dict, OrderedDict, defaultdict, set, list, deque})


@contextmanager
def isolated(model: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Undo, on leaving, whatever the block did to `model` and to the random state.

    That covers modes, attributes, hooks, gradients and the values of parameters and buffers. Lazy modules
    become lazy again. Inside, the model starts without gradients, and with `seed` if one is given.
    """
    randomness, state = RandomState(), ModelState(model)
    try:
        if seed is not None:
            seed_everything(seed)
        state.drop_gradients()
        yield
    finally:
        randomness.restore()
        state.restore()


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile`, and inside DDP, whose passes would talk to other ranks."""
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


def uncompiled() -> AbstractContextManager[Any]:
    """Run compiled code eagerly, so that hooks see it and new shapes compile nothing."""
    # There is no such code before Dynamo is imported, which is slow.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()


def seed_everything(seed: int) -> None:
    """Seed each generator that `RandomState` saves."""
    # `torch.manual_seed` would also queue the seed for devices that are not in use yet, for good.
    torch.default_generator.manual_seed(seed)
    for accelerator, device in _devices_in_use():
        accelerator.set_rng_state(torch.Generator(device).manual_seed(seed).get_state(), device)
    random.seed(seed)
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed(seed)


def _devices_in_use() -> Iterator[tuple[Any, torch.device]]:
    for accelerator, kind in (torch.cuda, "cuda"), (torch.xpu, "xpu"):
        if accelerator.is_initialized():
            yield from ((accelerator, torch.device(kind, at)) for at in range(accelerator.device_count()))
    if torch.backends.mps.is_available():
        yield torch.mps, torch.device("mps")


class RandomState:
    """The global generators of torch, Python and NumPy, as they are now."""

    def __init__(self) -> None:
        self._torch = torch.default_generator.get_state()
        self._devices = [(owner, device, owner.get_rng_state(device)) for owner, device in _devices_in_use()]
        self._python = random.getstate()
        numpy_random = sys.modules.get("numpy.random")
        self._numpy = numpy_random and numpy_random.get_state(legacy=False)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RandomState) and self._bytes() == other._bytes()

    def _bytes(self) -> bytes:
        tensors = self._torch, *(state for _, _, state in self._devices)
        return pickle.dumps(([tensor.tolist() for tensor in tensors], self._python, self._numpy))

    def restore(self) -> None:
        torch.default_generator.set_state(self._torch)
        for accelerator, device, state in self._devices:
            accelerator.set_rng_state(state, device)
        random.setstate(self._python)
        if self._numpy:
            sys.modules["numpy.random"].set_state(self._numpy)


class ModelState:
    """A model as it is now, to go back to any number of times.

    With `weights=False` the values of parameters are not copied, so what is written into them stays.
    """

    def __init__(self, model: nn.Module, *, weights: bool = True) -> None:
        self._modules = [(module, type(module), module.training) for module in model.modules()]
        # `fully_shard` swaps a module's parameters, and remembers which are in place.
        self._sharded: list[Any] = [module for module, cls, _ in self._modules if hasattr(cls, "reshard")]
        self._reshard()
        self._containers: list[tuple[Any, Any]] = []
        self._generators: list[tuple[torch.Generator, Tensor]] = []
        tensors: dict[int, Tensor] = {}
        for module, _, _ in self._modules:
            self._save([vars(module)], tensors)
            if isinstance(module, torch.jit.ScriptModule):
                self._save([*module.parameters(recurse=False), *module.buffers(recurse=False)], tensors)
        self._tensors = [_TensorState(tensor, weights) for tensor in tensors.values()]

    def _save(self, values: Iterable[Any], tensors: dict[int, Tensor], depth: int = 3) -> None:
        """Note the contents of `values`. The depth reaches a list inside a dict that is an attribute."""
        for value in values:
            if type(value) in _CONTAINERS:
                self._containers.append((value, value.copy() if value else ()))
                if value and depth:
                    self._save(value.values() if isinstance(value, dict) else value, tensors, depth - 1)
            elif issubclass(type(value), Tensor):
                tensors[id(value)] = value
            elif type(value) is torch.Generator:
                self._generators.append((value, value.get_state()))

    def _reshard(self) -> None:
        for module in self._sharded:
            module.reshard()

    def drop_gradients(self) -> None:
        """Take the gradients off the model, so that a backward pass cannot add to them."""
        for state in self._tensors:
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
        for state in self._tensors:
            state.restore()


class _TensorState:
    __slots__ = ("cls", "data", "grad", "is_leaf", "requires_grad", "tensor", "values")

    def __init__(self, tensor: Tensor, weights: bool) -> None:
        self.tensor, self.cls, self.data = tensor, type(tensor), tensor.data
        self.is_leaf, self.requires_grad = tensor.is_leaf, tensor.requires_grad
        self.grad = tensor.grad if self.is_leaf else None
        # The version counter misses writes through `.data` and batch norm's, so only a copy can tell.
        wanted = (weights or not isinstance(tensor, nn.Parameter)) and not (tensor.is_meta or is_lazy(tensor))
        self.values = self.data.to("cpu", copy=True) if wanted else None

    def restore(self) -> None:
        tensor, data, values = self.tensor, self.data, self.values
        if values is not None and not _same(data, values):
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


def _same(data: Tensor, values: Tensor) -> bool:
    is_plain = type(data) is Tensor and data.layout is torch.strided and not data.is_nested
    return is_plain and torch.equal(data.cpu(), values)
