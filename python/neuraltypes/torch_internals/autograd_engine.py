"""The private parts of autograd: its backward passes and the numbers of its nodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.autograd import graph

BACKWARD_PASS = graph._engine_run_backward.__code__
"""Every backward pass goes through this code, whether `backward` or `grad` starts it."""

next_node_number = torch._C._autograd._get_sequence_nr
"""The number that the next node made on this thread will have."""


def node_number(node: Any) -> int:
    return int(node._sequence_nr())


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def roots_of(backward_pass: FrameType) -> list[Tensor] | None:
    """Return the tensors that a pass starts from, or `None` if it does not write to `.grad`."""
    names = backward_pass.f_locals
    if not names["kwargs"].get("accumulate_grad"):
        return None
    return [root for root in names["t_outputs"] if isinstance(root, Tensor)]


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide operations from autograd, modes and subclasses. A selective checkpoint would count them."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch(), torch.no_grad():
        yield
