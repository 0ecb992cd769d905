"""Says where a boolean tensor is true."""

import torch
from torch import Tensor


def first_place(mask: Tensor) -> tuple[int, ...]:
    """Return the index of the first true element."""
    flat = mask.flatten().byte().argmax()
    return tuple(int(at) for at in torch.unravel_index(flat, mask.shape)) if mask.ndim else ()


def occupied(mask: Tensor, axis: int) -> Tensor:
    """Return, for each index of `axis`, whether `mask` is true anywhere there."""
    return mask.movedim(axis, 0).reshape(mask.shape[axis], -1).any(1)
