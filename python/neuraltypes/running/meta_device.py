"""Runs a real model on the meta device."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn


def without_weights[T](module: nn.Module, action: Callable[[], T]) -> T:
    """Return `action()`, during which meta tensors stand in for the module's parameters and buffers."""
    state = itertools.chain(module.named_parameters(), module.named_buffers())
    stand_ins = {f"inner.{name}": _on_meta(tensor) for name, tensor in state}
    result: T = torch.func.functional_call(_Holder(module), stand_ins, (action,))
    return result


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    stand_in = torch.empty_like(tensor, device="meta")
    return nn.Parameter(stand_in, tensor.requires_grad) if isinstance(tensor, nn.Parameter) else stand_in


class _Holder(nn.Module):
    """Lets `functional_call` replace a module's weights for the length of any action."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, action: Callable[[], Any]) -> Any:
        return action()
