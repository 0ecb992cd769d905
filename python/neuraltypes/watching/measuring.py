"""Reduces tensors to numbers, with one wait for each device and no collective call."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import cast

import torch
from torch import Tensor, UntypedStorage, nn

_INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


def local_part(tensor: Tensor | None) -> Tensor | None:
    """Return the plain tensor that holds this process's values, or `None` if there is none to read."""
    tensor = getattr(tensor, "_local_tensor", tensor)  # A DTensor's own methods may communicate.
    if tensor is None or type(tensor) not in (Tensor, nn.Parameter) or tensor.is_meta or tensor.is_nested:
        return None
    values = tensor._values() if tensor.is_sparse else tensor
    is_real = values.is_floating_point() and values.element_size() > 1
    if values.layout is not torch.strided or not (is_real or values.is_complex()):
        return None
    is_freed = values.numel() and not values.untyped_storage().nbytes()  # FSDP does that between uses.
    return None if is_freed else values


def local_storage(tensor: Tensor) -> UntypedStorage:
    """Return the storage of a tensor's local part, which can be weakly referenced in place of the tensor.

    `Module.to` swaps some tensors, and torch refuses to swap one that has a weak reference.
    """
    return cast(Tensor, local_part(tensor)).untyped_storage()


def magnitude(tensor: Tensor) -> Tensor:
    """Return a number that is not finite if any value is not, and zero if all are."""
    if tensor.dtype is torch.float16 and tensor.numel():  # Its norm would overflow before its values do.
        low, high = torch.aminmax(tensor)
        return torch.maximum(-low, high)
    return cast(Tensor, torch.linalg.vector_norm(tensor))


def read[K](numbers: Mapping[K, Tensor]) -> dict[K, float]:
    """Return the values of scalar tensors."""
    keys = defaultdict[tuple[torch.device, torch.dtype], list[K]](list)
    for key, number in numbers.items():
        keys[number.device, number.dtype].append(key)
    values: dict[K, float] = {}
    for group in keys.values():
        values.update(zip(group, torch.stack([numbers[key] for key in group]).tolist(), strict=True))
    return values


def gradient_sizes(parameters: Iterable[Tensor]) -> dict[int, float]:
    """Return the magnitude of each gradient that can be read, by the `id` of its parameter."""
    gradients = ((each, local_part(each.grad)) for each in parameters)
    return read({id(each): magnitude(gradient) for each, gradient in gradients if gradient is not None})


def fingerprints(parameters: Iterable[Tensor]) -> dict[int, float]:
    """Return a number that changes with the values of each parameter that can be read, by its `id`.

    A version counter would not do, as a write through `.data` leaves it as it is.
    """
    sums = {}
    for parameter in parameters:
        if (values := local_part(parameter)) is not None:
            reals = torch.view_as_real(values) if values.is_complex() else values
            bits = reals.view(_INTEGERS[reals.element_size()])  # A sum of floats would round a change away.
            sums[id(parameter)] = bits.sum(dtype=bits.dtype)
    return read(sums)


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
