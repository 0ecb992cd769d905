"""Seeds, saves and restores the global random generators."""

import pickle
import random
import sys
from collections.abc import Iterator
from typing import Any

import torch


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
