"""Collects the terms that submodules add to the cost during a forward pass."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from neuraltypes.checking.messages import describe_value


class _Pass(threading.local):
    """The innermost `ModelDesc` call of this thread. Dynamo can trace this, unlike a `ContextVar`."""

    def __init__(self) -> None:
        self.terms: list[Tensor] | None = None
        self.keys: list[Hashable] = []
        self.with_gradients = False


_current = _Pass()


def add_regularization(term: Tensor, key: Hashable = None) -> None:
    """Add a scalar to the cost of the `ModelDesc` that is being called, if one is and it is training.

    Of the terms with one `key`, only the first of a pass counts. With `key=self`, a layer that is used
    twice has its weights penalised once.
    """
    if not isinstance(term, Tensor) or term.ndim:
        raise ValueError(f"a regularisation term must be a scalar tensor, not {describe_value(term)}")
    if _current.terms is None or (key is not None and key in _current.keys):
        return
    if not is_dynamo_compiling():
        if torch._C._current_graph_task_id() != -1:
            return  # A checkpoint is being recomputed, and its terms were counted the first time.
        if _current.with_gradients and _inside_autograd_function():
            raise RuntimeError(
                "a regularisation term was added inside a reentrant checkpoint or an autograd.Function, "
                "where it gets no gradient. Call checkpoint with use_reentrant=False."
            )
    _current.terms.append(term)
    if key is not None:
        _current.keys.append(key)


def _inside_autograd_function() -> bool:
    # `no_grad` turns off only the backward mode.
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )


def collecting(function: Callable[..., Any], args: Sequence[Any]) -> tuple[Any, list[Tensor]]:
    """Return what `function(*args)` does, and the terms that were added while it ran."""
    before = _current.terms, _current.keys, _current.with_gradients
    terms: list[Tensor] = []
    _current.terms, _current.keys, _current.with_gradients = terms, [], torch.is_grad_enabled()
    try:
        return function(*args), terms
    finally:
        _current.terms, _current.keys, _current.with_gradients = before
