"""Asks torch which tracers and transforms are running, and reads tensors without their notice."""

from collections.abc import Sequence
from typing import Any

import torch

is_jit_tracing = torch._C._is_tracing
is_transforming = torch._C._are_functorch_transforms_active
"""Tells whether the call is inside `vmap`, `grad` or another transform of `torch.func`."""
without_torch_function = torch._C.DisableTorchFunction


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    """Return the tensor's storage, unseen by modes and subclasses. A sparse or a `vmap` tensor has none."""
    try:
        with without_torch_function():
            return tensor.untyped_storage()
    except RuntimeError:
        return None


def dispatches_to_python(tensor: torch.Tensor) -> bool:
    """Tell whether the tensor has a `__torch_dispatch__`, as a fake or a distributed one does."""
    return torch._C._dispatch_keys(tensor).has(torch._C.DispatchKey.Python)


def untraced_shape(tensor: torch.Tensor) -> Sequence[Any]:
    """Return the sizes inside `torch.jit.trace`, which would give tensors and warn when they are compared."""
    state = torch._C._get_tracing_state()
    torch._C._set_tracing_state(None)  # type: ignore[attr-defined]
    try:
        return tensor.shape
    finally:
        torch._C._set_tracing_state(state)  # type: ignore[attr-defined]
