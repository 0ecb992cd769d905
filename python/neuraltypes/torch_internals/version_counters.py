"""Stamps, by which a tag knows that its tensor has been changed in place."""

import torch

from neuraltypes import extension
from neuraltypes.torch_internals import tensor_fields
from neuraltypes.torch_internals.dynamo_frames import never_compiled

UNKNOWN = -1
"""The stamp of a tensor whose changes cannot be seen. Its tag can be read, but rejects nothing."""


_functorch = torch._C._functorch
_transforming = torch._C._are_functorch_transforms_active


def _stamp(tensor: torch.Tensor) -> int:
    try:
        return _version_inside_transforms(tensor) if _transforming() else tensor._version
    except RuntimeError, ValueError:
        return _fingerprint(tensor)


def _version_inside_transforms(tensor: torch.Tensor) -> int:
    """Under `vmap` a change moves the version of the wrapped tensor, and under `functionalize` none."""
    while _functorch.is_batchedtensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    if _functorch.is_functionaltensor(tensor):
        changes = torch._functionalize_has_data_mutation, torch._functionalize_has_metadata_mutation  # type: ignore[attr-defined]
        return UNKNOWN if any(changed(tensor) for changed in changes) else 0
    return tensor._version


def _fingerprint(tensor: torch.Tensor) -> int:
    """Stand in for the version that inference tensors lack: hash the layout and three of the values."""
    plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.layout is torch.strided
    if not plain or tensor.is_nested or tensor.is_quantized or _functorch.is_batchedtensor(tensor):
        return UNKNOWN
    if not tensor.numel() or not tensor.untyped_storage().nbytes():
        return UNKNOWN
    shape = tensor.shape
    places = [0] * len(shape), [size // 2 for size in shape], [size - 1 for size in shape]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():  # No tracer may see these reads.
        values = [tensor[tuple(place)].item() for place in places]
    return UNKNOWN - 1 - abs(hash((shape, tensor.stride(), repr(values)))) // 4


if extension.LOADED:
    extension.native.use_torch(torch.Tensor, torch.nn.Parameter, never_compiled(_stamp))

READS_DIRECTLY = extension.LOADED and tensor_fields.activate()
"""Whether the C++ walk reads tensors directly, and not through the public getters."""

stamp = extension.native.stamp if READS_DIRECTLY else _stamp
"""Returns a number that changes when a tensor is changed in place."""
