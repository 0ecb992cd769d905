"""Checksums, which show that a tagged tensor has changed where its version counter cannot.

An inference tensor has no version, and NumPy writes to a tensor's memory without moving its version. A
checksum costs a pass over the values, so only a function's first calls take any. It stays on the tensor's
device, and is read only when a tag is about to reject the tensor.
"""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from neuraltypes.torch_internals.autograd_engine import unobserved
from neuraltypes.torch_internals.dynamo_frames import never_compiled
from neuraltypes.torch_internals.execution_state import (
    dispatches_to_python,
    is_jit_tracing,
    is_transforming,
    storage_of,
    without_torch_function,
)
from neuraltypes.torch_internals.version_counters import UNKNOWN

FIRST_CALLS = 64
"""How many calls of a function take checksums. The layers of a deep model share one `forward`."""

_PER_CALL = 16
"""How many checksums count as one call."""
_CHUNK = 1 << 20
"""How many words are summed at once, which bounds the memory that a checksum needs."""
_MIXER = 0x2545F4914F6CDD1D


@dataclass(eq=False, repr=False)
class Checksum:
    """A tensor's shape, strides, dtype and device, and weighted sums of all its bits."""

    layout: tuple[Any, ...]
    sums: Tensor

    def matches(self, other: Checksum | None) -> bool:
        """Tell whether the two are of equal tensors. This waits for their device."""
        with unobserved():
            return other is not None and self.layout == other.layout and torch.equal(self.sums, other.sums)


class Proof(NamedTuple):
    """The checksums by which a tag can show that it still applies."""

    after: Checksum
    """The tensor's values when it was tagged."""
    before: Checksum | None = None
    """If it was also an argument, its values then. If they are the same, it was only passed through."""

    def holds(self, now: Checksum | None) -> bool:
        """Tell whether the function gave the tensor the values that it has `now`."""
        return self.after.matches(now) and not self.after.matches(self.before)


@dataclass(eq=False, repr=False, slots=True)
class Allowance:
    """The checksums that one function may still take."""

    calls: int = FIRST_CALLS
    probing: bool = True
    """Whether to look for outputs in NumPy's memory. It stops after the first call that has none."""

    @never_compiled
    def wants(self, tensor: Tensor, stamp: int) -> bool:
        """Tell whether a tensor with this stamp should get a checksum."""
        return self.calls > 0 and (stamp == UNKNOWN or (self.probing and is_exposed(tensor)))

    def charge(self, checksums: int) -> None:
        """Count a call that needed this many checksums. One with a long list of tensors counts as several."""
        self.calls -= math.ceil(checksums / _PER_CALL)
        self.probing = self.probing and checksums > 0


def is_exposed(tensor: Tensor) -> bool:
    """Tell whether NumPy, or another library or process, may be writing to the tensor's memory.

    `numpy()` marks the storage as not resizable for good, and so does building a tensor on foreign memory.
    """
    with without_torch_function():
        storage = storage_of(tensor) if tensor.is_cpu else None
    return storage is not None and (not storage.resizable() or storage.is_shared())


@never_compiled
def checksum_of(tensor: Tensor) -> Checksum | None:
    """Return the checksum without waiting for the device, or `None` if the tensor has no values to read."""
    with unobserved():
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
    # FSDP frees the storage under a live tensor, and the copy of an expanded tensor could exhaust memory.
    return 0 < tensor.nbytes <= max(stored, _CHUNK) and stored > 0


def _weights(count: int, device: torch.device) -> Tensor:
    """Return an odd number for each position, so that values that change places change the sum."""
    weights = torch.arange(1, count + 1, dtype=torch.int64, device=device) * _MIXER
    weights ^= weights >> 29
    return weights.mul_(_MIXER).bitwise_or_(1)
