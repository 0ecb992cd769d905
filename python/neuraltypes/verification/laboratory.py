"""The conditions under which every check runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from neuraltypes.running.isolation import isolated
from neuraltypes.running.subject import unwrapped


def admitted(model: nn.Module) -> nn.Module:
    """Return the module to run the checks on, or raise if there is none."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")
    if any("_is_fsdp_managed_module" in vars(module) for module in model.modules()):
        raise ValueError(
            "each pass of a sharded model needs all ranks in step: verify it before you shard it"
        )
    return unwrapped(model)


@contextmanager
def laboratory(model: nn.Module, seed: int) -> Iterator[None]:
    """Run the block seeded, uncompiled and able to take gradients, and undo what it does to the model."""
    recording = torch.is_grad_enabled()
    # Around the block, autocast would keep its casts of the weights from one pass to the next.
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False), torch.set_grad_enabled(recording), isolated(model, seed):
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)
