"""Runs a model without changing it or the global random state."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from neuraltypes.running.random_state import RandomState, seed_everything
from neuraltypes.running.state_copy import copied_state
from neuraltypes.running.subject import root_of


@contextmanager
def isolated(
    model: Callable[..., Any], seed: int | None = None, beside: Iterable[object] = ()
) -> Iterator[None]:
    """Run the block on a copy of the state of a module, method or function, and of the random state.

    The modules are the same objects inside, but their parameters and buffers are not: look
    those up in the block. The model runs uncompiled, and starts without gradients, and with `seed` if given.
    The state of the objects in `beside` is restored too.
    """
    randomness = RandomState()
    try:
        if seed is not None:
            seed_everything(seed)
        instance = getattr(model, "__self__", None)
        with _uncompiled(), copied_state(root_of(model), instance, *beside, keep_weights=True):
            yield
    finally:
        randomness.restore()


def _uncompiled() -> AbstractContextManager[Any]:
    """Run compiled code eagerly, so that hooks see it and new shapes compile nothing."""
    # There is no such code before Dynamo is imported, which is slow.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
