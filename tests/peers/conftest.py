"""NeMo with and without `patch_nemo`, each in a process of its own that all tests share.

A fixture is called with a function and its arguments, and gives back the result or raises the exception.
A function's module is imported over there, so it must not import NeMo before it is called.
"""

import pytest
from workers import Worker

from neuraltypes import patch_nemo


@pytest.fixture(scope="session")
def unpatched():
    worker = Worker()
    yield worker
    worker.close()


@pytest.fixture(scope="session")
def patched():
    worker = Worker()
    worker(patch_nemo)
    yield worker
    worker.close()
