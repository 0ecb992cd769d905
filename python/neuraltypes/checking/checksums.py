"""Checksums, by which a tag stays sound on a tensor whose version does not tell of its changes.

An inference tensor has no version, and NumPy writes to a tensor's memory without moving its version. A
checksum costs a pass over the values, so only a function's first calls take any. It stays on the tensor's
device, and is read only when a tag is about to reject the tensor.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.torch_internals.execution_state import (
    dispatches_to_python,
    is_jit_tracing,
    is_transforming,
    storage_of,
    without_torch_function,
)
from neuraltypes.torch_internals.version_counters import UNKNOWN, out_of_sight

FIRST_CALLS = 64
"""How many calls of a function take checksums. The layers of a deep model share one `forward`."""

_PER_CALL = 16
_CHUNK = 1 << 20
"""How many words are summed at once, which bounds the memory that a checksum needs."""
_MIXER = 0x2545F4914F6CDD1D


@dataclass(eq=False, repr=False)
class Checksum:
    """Stands for a tensor's layout and for every bit of its values."""

    layout: tuple[Any, ...]
    sums: Tensor

    def matches(self, other: Checksum | None) -> bool:
        """Tell whether the two are of equal tensors. This waits for their device."""
        with out_of_sight():
            return other is not None and self.layout == other.layout and torch.equal(self.sums, other.sums)


class Proof(NamedTuple):
    """The values that a tag was given to."""

    after: Checksum
    before: Checksum | None = None
    """For an argument that was returned, its values on the way in. The tag counts only if they differ."""

    def holds(self, now: Checksum | None) -> bool:
        return self.after.matches(now) and not self.after.matches(self.before)


@dataclass(eq=False, repr=False, slots=True)
class Allowance:
    """The checksums that one function may still take."""

    calls: int = FIRST_CALLS
    probing: bool = True
    """Whether its outputs may be in NumPy's memory. One call without any settles it."""

    @never_compiled
    def wants(self, tensor: Tensor, stamp: int) -> bool:
        """Tell whether a tensor with this stamp should get a checksum."""
        return self.calls > 0 and (stamp == UNKNOWN or (self.probing and is_exposed(tensor)))

    def charge(self, checksums: int) -> None:
        """Count a call that has wanted so many checksums. One with a long list of tensors counts as many."""
        self.calls -= math.ceil(checksums / _PER_CALL)
        self.probing = self.probing and checksums > 0


def is_exposed(tensor: Tensor) -> bool:
    """Tell whether NumPy, or some other library, may be writing to the tensor's memory.

    `numpy()` marks the storage as not resizable for good, and so does building a tensor on foreign memory.
    """
    with without_torch_function():
        storage = storage_of(tensor) if tensor.is_cpu else None
    return storage is not None and not storage.resizable()


@never_compiled
def checksum_of(tensor: Tensor) -> Checksum | None:
    """Return the checksum without waiting for the device, or `None` if the tensor has no values to read."""
    with out_of_sight():
        if not _is_readable(tensor):
            return None
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)
        # A view as words of at most 32 bits, so that a change to any of them shows in a 64-bit sum.
        word = {1: torch.int8, 2: torch.int16}.get(tensor.element_size(), torch.int32)
        words = flat.as_strided((flat.numel(),), (1,)).view(word)
        weights = _weights(min(words.numel(), _CHUNK), tensor.device)
        sums = [(chunk * weights[: chunk.numel()]).sum() for chunk in torch.split(words, _CHUNK)]
        return Checksum((tensor.shape, tensor.stride(), tensor.dtype, tensor.device), torch.stack(sums))


def _is_readable(tensor: Tensor) -> bool:
    if is_jit_tracing() or is_transforming() or dispatches_to_python(tensor):
        return False
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
        return False
    if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
        return False
    stored = 0 if (storage := storage_of(tensor)) is None else storage.nbytes()
    # FSDP frees the storage under a live tensor, and an expanded tensor can be vast at no cost.
    return 0 < tensor.nbytes <= max(stored, _CHUNK) and stored > 0


def _weights(count: int, device: torch.device) -> Tensor:
    """Return an odd number for each position, so that values that change places change the sum."""
    weights = torch.arange(1, count + 1, dtype=torch.int64, device=device) * _MIXER
    weights ^= weights >> 29
    return weights.mul_(_MIXER).bitwise_or_(1)
