"""Reads a tensor's *stamp*: its version counter, which tells a tag that the tensor was changed in place."""

import torch

from neuraltypes import extension
from neuraltypes.torch_internals import tensor_fields
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.torch_internals.execution_state import is_transforming

UNKNOWN = -1
"""The stamp of a tensor whose changes do not move its version. Its tag needs a checksum."""

_functorch = torch._C._functorch


def _stamp(tensor: torch.Tensor) -> int:
    try:
        return _version_inside_transforms(tensor) if is_transforming() else tensor._version
    except RuntimeError, ValueError:  # An inference tensor has no version.
        return UNKNOWN


def _version_inside_transforms(tensor: torch.Tensor) -> int:
    """Under `vmap` a change moves the version of the wrapped tensor, and under `functionalize` none."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_functionaltensor(tensor):
        changes = torch._functionalize_has_data_mutation, torch._functionalize_has_metadata_mutation  # type: ignore[attr-defined]
        return UNKNOWN if any(changed(tensor) for changed in changes) else 0
    return tensor._version


if extension.LOADED:
    extension.native.use_torch(torch.Tensor, torch.nn.Parameter, never_compiled(_stamp))

READS_DIRECTLY = extension.LOADED and tensor_fields.activate()
"""Whether the C++ walk reads tensors directly, and not through the public getters."""

stamp = extension.native.stamp if READS_DIRECTLY else _stamp
"""Returns a number that changes when a tensor is changed in place."""
