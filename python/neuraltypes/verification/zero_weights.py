"""Weights that start at zero, as in LoRA or a gated residual, hide a path that training soon opens."""

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

_NEARLY_ZERO = 1e-4
_SMALL = 0.1


def is_nearly_zero(parameter: Tensor) -> bool:
    if is_lazy(parameter) or parameter.numel() == 0 or not parameter.is_floating_point():
        return False
    values = parameter.detach()
    return abs(values[(0,) * values.ndim].item()) < _NEARLY_ZERO and bool(values.abs().max() < _NEARLY_ZERO)


def give_values(parameter: Tensor, generator: torch.Generator) -> None:
    """Point `parameter` at small random values. Its own stay untouched, for `altered` to bring back."""
    fan_in = parameter[0].numel() if parameter.ndim > 1 else 1
    values = torch.randn(parameter.shape, generator=generator, device="cpu") * _SMALL / fan_in**0.5
    parameter.data = values.to(parameter.device, parameter.dtype)
