"""The signs that a model chooses which of its parts to run, so that a part may only have missed its turn."""

import pickle
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_IN_PYTHON = ("__bool__", "__int__", "__index__", "item", "tolist")
_SELECTING = ("nonzero", "argwhere", "unique", "topk", "bincount", "masked_select")
_ROUTING = {
    *(getattr(Tensor, name) for name in (*_IN_PYTHON, *_SELECTING)),
    *(getattr(torch, name) for name in _SELECTING),
}
_DRAWING = {torch.rand, torch.randint}

OPERATIONS = {*_ROUTING, *_DRAWING, torch.where, Tensor.__getitem__}
"""Only these can be such a sign."""


def routes(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Tell whether a call lets a tensor's values decide what runs next, as a router does."""
    if function is Tensor.__getitem__:
        return isinstance(args[1], Tensor) and args[1].dtype is torch.bool
    return len(args) == 1 if function is torch.where else function in _ROUTING


def draws_lots(function: Callable[..., Any], args: Sequence[Any]) -> bool:
    """Tell whether a call draws one random number."""
    if function not in _DRAWING or not args:
        return False
    return all(length == 1 for length in (args[-1] if isinstance(args[-1], tuple | list) else args))


def random_states() -> object:
    """Return the states of Python's generator and NumPy's, whose draws are no operations of torch."""
    numpy = sys.modules.get("numpy.random")
    return random.getstate(), numpy and pickle.dumps(numpy.get_state(legacy=False))
