"""Batch norm mixes samples and steps on purpose, so the checks run it on fixed statistics."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm


def is_batch_norm(module: nn.Module) -> bool:
    if isinstance(module, _BatchNorm):
        return True
    name = module.original_name if isinstance(module, torch.jit.ScriptModule) else type(module).__name__
    return "BatchNorm" in str(name) and any(True for _ in module.buffers(recurse=False))


def mixing_batch_norms(model: nn.Module) -> list[nn.Module]:
    """Return the batch norms that use the statistics of each batch."""
    norms = filter(is_batch_norm, model.modules())
    return [norm for norm in norms if norm.training or getattr(norm, "running_mean", ...) is None]


@contextmanager
def evaluating_batch_norms(model: nn.Module) -> Iterator[None]:
    """In training, batch norm refuses a single sample, and its synchronised form waits for other ranks."""
    training = [norm for norm in mixing_batch_norms(model) if norm.training]
    for norm in training:
        norm.training = False
    try:
        yield
    finally:
        for norm in training:
            norm.training = True


@contextmanager
def freezing(norms: list[nn.Module]) -> Iterator[None]:
    """Set the running statistics of `norms` to those of the pass inside the block, and leave them so.

    Evaluation mode alone would not do: with the initial statistics, deep activations vanish or explode.
    """
    with ExitStack() as hooks:
        for norm in norms:
            norm.training = False
            if isinstance(norm, _BatchNorm):
                hooks.enter_context(norm.register_forward_pre_hook(_take_statistics, with_kwargs=True))
        yield


def _take_statistics(norm: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    batch = next(iter((*args, *kwargs.values()))).detach()
    if batch.ndim < 2:  # The layer has its own error for that.
        return
    variance, mean = torch.var_mean(batch.float(), [0, *range(2, batch.ndim)], correction=0)
    # A channel that happens to be constant here would magnify any other input hundreds of times.
    variance = torch.where(variance > 1e-3 * variance.mean(), variance, variance.mean().clamp(min=1))
    like = next((own for own in (norm.running_mean, norm.weight) if isinstance(own, Tensor)), batch)
    norm.running_mean, norm.running_var = mean.to(like.dtype), variance.to(like.dtype)
