"""The conditions under which every check runs."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from neuraltypes.graph.isolation import isolated, uncompiled


def unwrapped(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile`, and inside DDP, whose passes would talk to other ranks."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"expected an nn.Module, not {type(model).__name__}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return unwrapped(model.module)
    return unwrapped(model.get_submodule("_orig_mod")) if "_orig_mod" in model._modules else model


@contextmanager
def laboratory(model: nn.Module, seed: int) -> Iterator[None]:
    """Run the block seeded, uncompiled and able to take gradients, and undo what it does to the model."""
    recording = torch.is_grad_enabled()
    # Around the block, autocast would keep its casts of the weights from one pass to the next.
    caching = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with (
            torch.inference_mode(False),
            torch.set_grad_enabled(recording),
            uncompiled(),
            isolated(model, seed),
        ):
            yield
    finally:
        torch.set_autocast_cache_enabled(caching)
