"""Finds where a tensor keeps its sizes, dtype and version, so that the C++ walk can read them directly.

That costs a few loads, where `.shape` builds a tuple. No offset is assumed and no symbol is looked up, so any
compiler's build of torch will do. Each field is found by comparing probe tensors with what torch reports, and
the result is verified on other probes. If a step fails, the walk uses the public getters.
"""

import ctypes
import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

import torch

from neuraltypes import extension

_WORD = ctypes.sizeof(ctypes.c_void_p)
_FIELDS = range(_WORD, 23 * _WORD, _WORD)
"""The offsets to try in a `TensorImpl`, which is at least this long. Each search stops at its first match."""
_COUNTER_SIZE = 3 * _WORD  # A vtable pointer, the reference counts, then the version.
_DTYPES = torch.float32, torch.float64, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64
_SIZES = 2, 3, 1, 5, 1, 7, 1, 2, 3


def _read(address: int, width: int = _WORD) -> int:
    return int.from_bytes(ctypes.string_at(address, width), sys.byteorder)


def _probe(*sizes: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.empty(sizes, dtype=dtype, device="cpu")


def _field(is_it: Callable[[int], bool], after: int = 0) -> int:
    return next(offset for offset in _FIELDS if offset > after and is_it(offset))


def _impl_offset() -> int:
    """Return where the Python object points to its `TensorImpl`."""
    probe = _probe(2)
    offsets = range(object.__basicsize__, torch._C.TensorBase.__basicsize__, _WORD)
    return next(offset for offset in offsets if _read(id(probe) + offset) == probe._cdata)


def _version_offsets() -> tuple[int, int]:
    """Return where a `TensorImpl` points to its version counter, and where that holds the version."""
    probe = _probe(2)
    # These three have the same storage, but only `detach` shares the counter. An inference tensor has none.
    tensors = [probe, probe.detach(), probe.data]
    with torch.inference_mode():
        tensors.append(_probe(2))

    def is_counter(offset: int) -> bool:
        own, shared, new, none = (_read(tensor._cdata + offset) for tensor in tensors)
        return own == shared != new and own != 0 and new != 0 and none == 0

    field = _field(is_counter)
    for _ in range(7):  # So that the version differs from the reference counts beside it.
        torch.autograd.graph.increment_version(probe)
    counter = _read(probe._cdata + field)
    return field, next(
        at for at in range(_WORD, _COUNTER_SIZE, 4) if _read(counter + at, 4) == probe._version
    )


def _lists_sizes(probe: torch.Tensor, offset: int) -> bool:
    words = probe.ndim, *probe.shape
    return all(_read(probe._cdata + offset + index * _WORD) == word for index, word in enumerate(words))


def _size_layout() -> tuple[int, int]:
    """Return where the rank is, and how many sizes fit after it. More sizes than that are on the heap."""
    probes = [_probe(*_SIZES[:rank]) for rank in range(len(_SIZES))]
    field = _field(lambda offset: _lists_sizes(probes[2], offset) and _lists_sizes(probes[3], offset))
    return field, next(probe.ndim for probe in probes if not _lists_sizes(probe, field)) - 1


def _dtype_offset(rank_offset: int) -> int:
    """Return where two bytes depend on the dtype alone, and differ for each dtype."""
    pairs = [(_probe(2, dtype=dtype), _probe(3, 5, dtype=dtype)[1:]) for dtype in _DTYPES]

    def is_dtype(offset: int) -> bool:
        codes = {tuple(_read(probe._cdata + offset, 2) for probe in pair) for pair in pairs}
        return len(codes) == len(pairs) and all(first == second < 256 for first, second in codes)

    return _field(is_dtype, after=rank_offset)


def _custom_sizes_mask(dtype_offset: int) -> int:
    """Return the flags, in the dtype's word, which say that the sizes are symbolic or come from Python."""

    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_: Any) -> Any:
            return NotImplemented

    def words(policy: str | None) -> list[int]:
        make = functools.partial(Wrapper._make_wrapper_subclass, Wrapper, (2,), device=torch.device("cpu"))
        probes = [make(dispatch_sizes_strides_policy=policy) for _ in range(8)]  # Padding bits may vary.
        return [_read(probe._cdata + dtype_offset, 8) for probe in probes]

    return functools.reduce(operator.and_, words("sizes")) & ~functools.reduce(operator.or_, words(None))


def _layout() -> dict[str, int]:
    counter_offset, version_offset = _version_offsets()
    rank_offset, inline_rank = _size_layout()
    dtype_offset, probe = _dtype_offset(rank_offset), _probe(2)
    return {
        "plain_vtable": _read(probe._cdata),
        "custom_sizes": _custom_sizes_mask(dtype_offset),
        "impl_offset": _impl_offset(),
        "counter_offset": counter_offset,
        "version_offset": version_offset,
        "rank_offset": rank_offset,
        "inline_rank": inline_rank,
        "dtype_offset": dtype_offset,
    }


def _reads_correctly() -> bool:
    base = _probe(2, 3, 4, 5, 6, 7)
    torch.autograd.graph.increment_version(base)
    return all(
        extension.native.direct_sizes(probe) == list(probe.shape)
        and extension.native.stamp(probe) == probe._version
        for probe in (base, base[1], base[1, :, 2], torch.nn.Parameter(_probe()))
    )


def activate() -> bool:
    """Have the C++ walk read tensors directly if that proves right, and tell whether it does."""
    try:
        with torch.inference_mode(False), torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
            layout = _layout()
            extension.native.use_layout(layout)
            if layout["custom_sizes"] and _reads_correctly():
                return True
    except AttributeError, RuntimeError, StopIteration, TypeError:
        pass
    extension.native.use_layout(None)
    return False
