"""Runs a model without leaving a mark on it or on the process."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn

from neuraltypes.running.model_state import ModelState
from neuraltypes.running.random_state import RandomState, seed_everything


@contextmanager
def isolated(model: nn.Module, seed: int | None = None) -> Iterator[None]:
    """Undo, on leaving, whatever the block did to `model` and to the random state.

    That covers modes, attributes, hooks, gradients, optimizers that the model holds, and the values of
    parameters and buffers. Lazy modules become lazy again. Inside, the model runs uncompiled, and starts
    without gradients, and with `seed` if one is given.
    """
    randomness, state = RandomState(), ModelState(model)
    try:
        if seed is not None:
            seed_everything(seed)
        state.drop_gradients()
        with _uncompiled(), state.keeping_weights():
            yield
    finally:
        randomness.restore()
        state.restore()


def _uncompiled() -> AbstractContextManager[Any]:
    """Run compiled code eagerly, so that hooks see it and new shapes compile nothing."""
    # There is no such code before Dynamo is imported, which is slow.
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else nullcontext()
