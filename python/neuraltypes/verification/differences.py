"""Finds where two tensors differ by more than rounding."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_WIDER = dict.fromkeys((torch.float16, torch.bfloat16, torch.float32), torch.float64)
_WIDER[torch.complex64] = torch.complex128
_CASTS = (Tensor.float, Tensor.half, Tensor.bfloat16)
_MASKED = 1e4
"""Values from this size on are taken for masked logits, which say nothing of a tensor's scale."""


class InDouble(TorchFunctionMode):
    """Runs each operation in double precision, whatever the model casts to, and leaves its weights alone.

    Dropout is left out too: among tokens that were sorted or routed, its mask depends on the others.
    """

    def __init__(self) -> None:
        super().__init__()
        # One wide copy for each tensor, so that what is written in place can be read back.
        self._copies: dict[int, tuple[Tensor, Tensor]] = {}

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is torch.nn.functional.dropout:
            return args[0]
        keywords = {name: self._widen(value) for name, value in (kwargs or {}).items()}
        return (Tensor.double if func in _CASTS else func)(*map(self._widen, args), **keywords)

    def _widen(self, value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(self._widen, value))
        if isinstance(value, torch.dtype):
            return _WIDER.get(value, value)
        if not isinstance(value, Tensor) or value.dtype not in _WIDER:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = value, value.to(_WIDER[value.dtype])
        return self._copies[id(value)][1]


def rounding(dtype: torch.dtype) -> float:
    """Return the relative change that rounding can explain: one in the last third of the dtype's digits."""
    return float(torch.finfo(dtype).eps ** (2 / 3))


def differences(before: Tensor, after: Tensor, tolerance: float) -> Tensor:
    """Return where two tensors overlap and differ by more than a relative `tolerance`."""
    if before.shape != after.shape:
        overlap = tuple(slice(min(sizes)) for sizes in zip(before.shape, after.shape, strict=True))
        differs = torch.zeros_like(before, dtype=torch.bool)
        differs[overlap] = differences(before[overlap], after[overlap], tolerance)
        return differs
    if tolerance == 0 or not (before.is_floating_point() or before.is_complex()):
        return before != after
    sizes = before.abs()
    scale = float(sizes[sizes < _MASKED].double().mean().nan_to_num())
    return ~torch.isclose(after.to(before), before, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def first_place(mask: Tensor) -> tuple[int, ...]:
    """Return the index of the first true element."""
    flat = mask.flatten().byte().argmax()
    return tuple(int(at) for at in torch.unravel_index(flat, mask.shape)) if mask.ndim else ()


def occupied(mask: Tensor, axis: int) -> Tensor:
    """Return, for each index of `axis`, whether `mask` is true anywhere there."""
    return mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1)
