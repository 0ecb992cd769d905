"""Collects the terms that submodules add to the cost during a forward pass."""

import threading
from collections.abc import Hashable

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from neuraltypes.checking.messages import describe_value


class _Current(threading.local):
    """Dynamo can trace this, unlike a `ContextVar`."""

    terms: dict[Hashable, Tensor] | None = None
    """The terms of the innermost `ModelDesc` call in training mode, by their key or else their position."""


current = _Current()


def add_regularization(term: Tensor, key: Hashable = None) -> None:
    """Add a scalar to the cost of the `ModelDesc` that is being called, if one is and it is training.

    Of the terms with one `key`, only the first of a pass counts. With `key=self`, a layer that is used
    twice has its weights penalised once.
    """
    if not isinstance(term, Tensor) or term.ndim:
        raise ValueError(f"a regularisation term must be a scalar tensor, not {describe_value(term)}")
    terms = current.terms
    if terms is None:
        return
    if not is_dynamo_compiling():
        if torch._C._current_graph_task_id() != -1:
            return  # A checkpoint is being recomputed, and its terms were counted the first time.
        if _inside_autograd_function():
            raise RuntimeError(
                "a regularisation term was added inside a reentrant checkpoint or an autograd.Function, "
                "where it gets no gradient. Call checkpoint with use_reentrant=False."
            )
    terms.setdefault(len(terms) if key is None else (key,), term)


def _inside_autograd_function() -> bool:
    # An `autograd.Function` turns off both reverse and forward mode, and `no_grad` only the first.
    return not (
        torch.is_grad_enabled() or torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled()
    )
