"""NeMo in three states, each in a process of its own that all tests share.

A fixture is called with a function and its arguments, and gives back the result or raises the exception.
A function's module is imported over there, so it must not import NeMo before it is called.
"""

import importlib
import sys
from contextlib import closing

import pytest
import torch
from workers import Worker

from neuraltypes import patch_nemo


@pytest.fixture(scope="session")
def stock():
    """The oracle: NeMo alone. Importing neuraltypes would change what `tensor.neural_type` does."""
    with closing(Worker()) as worker:
        yield worker
        assert not worker(lambda: "neuraltypes" in sys.modules)


@pytest.fixture(scope="session")
def unpatched():
    """NeMo beside neuraltypes."""
    with closing(Worker()) as worker:
        worker(lambda: importlib.import_module("neuraltypes").backend())
        yield worker


@pytest.fixture(scope="session")
def patched():
    """NeMo after `patch_nemo`."""
    with closing(Worker()) as worker:
        worker(patch_nemo)
        yield worker


@pytest.fixture
def identical(stock, patched):
    """Runs a function on stock and on patched NeMo, requires the same bits from both, and gives them."""

    def run(function, *args):
        calls = [nemo.start(function, *args) for nemo in (stock, patched)]
        theirs, ours = (call.result() for call in calls)
        torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
        return ours

    return run
