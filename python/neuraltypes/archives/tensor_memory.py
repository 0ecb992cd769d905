"""The bytes behind a tensor. NumPy would give them too, but torch does not require it."""

import ctypes

import torch
from torch import Tensor, nn


def is_dense(value: object) -> bool:
    """Whether this is a tensor that is nothing but strides over a storage."""
    return (
        isinstance(value, Tensor)
        and not nn.parameter.is_lazy(value)
        and type(value).__torch_dispatch__ is Tensor.__torch_dispatch__
        and value.layout is torch.strided
        and not (value.is_nested or value.is_quantized)
        and torch._C._has_storage(value)
    )


def is_packed(tensor: Tensor) -> bool:
    """Whether a dense tensor's values lie in the CPU's memory, in order and without gaps."""
    return (
        tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_conj() or tensor.is_neg())
        # FSDP frees a tensor's memory by shrinking its storage.
        and tensor.untyped_storage().nbytes() >= tensor.storage_offset() * tensor.itemsize + tensor.nbytes
    )


def packed(tensor: Tensor) -> Tensor:
    """A dense tensor's values, in a tensor that `is_packed`."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()


def unexpanded(tensor: Tensor, like: Tensor | None = None) -> Tensor:
    """A view of a dense tensor, with the length 1 on each axis along which it, or `like`, is expanded."""
    for axis, step in enumerate((tensor if like is None else like).stride()):
        if step == 0 and tensor.shape[axis] > 1:
            tensor = tensor.narrow(axis, 0, 1)
    return tensor


def memory_of(owner: Tensor | torch.UntypedStorage) -> memoryview:
    """The bytes of a packed tensor or of a CPU storage, which the view keeps alive."""
    size = owner.nbytes if isinstance(owner, Tensor) else owner.nbytes()
    array = (ctypes.c_char * size).from_address(owner.data_ptr())
    vars(array)["owner"] = owner
    return memoryview(array).cast("B") if size else memoryview(bytearray())


def view_of(tensor: Tensor) -> tuple[object, ...]:
    """A key that is equal for two dense tensors if they are the same view of the same storage."""
    place = tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride()
    return *place, tensor.dtype, tensor.is_conj(), tensor.is_neg()
