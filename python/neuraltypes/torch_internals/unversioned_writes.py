"""Sees the calls after which a tensor's memory may change although its version counter does not.

They are the collectives of `torch.distributed`, and the protocols that lend the memory to another library.
Nothing can see a write through `.data` or `data_ptr()`, since neither runs any Python code.
"""

import inspect
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch import Tensor

from neuraltypes.torch_internals.call_events import on_calls

type Listener = Callable[[Tensor], object]

_WRITE_TO_FIRST = """
    all_gather all_gather_coalesced all_gather_into_tensor all_gather_single all_reduce all_reduce_coalesced
    all_to_all all_to_all_single broadcast irecv recv reduce reduce_scatter reduce_scatter_single
    reduce_scatter_tensor scatter
"""
_WRITE_TO_SECOND = "gather gather_single"


def on_collectives(listener: Listener) -> None:
    """From now on, pass `listener` each tensor that a collective is about to write to."""
    for position, names in enumerate((_WRITE_TO_FIRST, _WRITE_TO_SECOND)):
        for name in names.split():
            _on_argument(vars(torch.distributed).get(name), position, listener)


def on_exports(listener: Listener) -> None:
    """From now on, pass `listener` each tensor whose memory a library such as CuPy or JAX asks for."""
    _on_argument(Tensor.__dlpack__, 0, listener)
    cuda_interface = inspect.getattr_static(Tensor, "__cuda_array_interface__").fget
    _on_argument(cuda_interface, 0, lambda tensor: tensor.is_cuda and listener(tensor))


def _on_argument(function: Any, position: int, listener: Listener) -> None:
    """Leave out a function that this build of torch lacks, or that a patch has replaced with another kind."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is not None and position < code.co_argcount:
        on_calls(code, started=partial(_tell, listener, code.co_varnames[position]))


def _tell(listener: Listener, name: str, frame: FrameType) -> None:
    for tensor in _tensors_in(frame.f_locals[name]):
        listener(tensor)


def _tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _tensors_in(item)
