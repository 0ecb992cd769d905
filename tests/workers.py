"""A new interpreter that stays up and runs a test's functions, so that its imports are paid for once."""

import multiprocessing
import pickle
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import cloudpickle

ROOT = str(Path(__file__).parent.parent)
"""With this on its path, another process can import a test module by the name that pytest gave it."""


def _serve(request):
    if ROOT not in sys.path:
        sys.path.append(ROOT)
    function, args, kwargs = pickle.loads(request)
    return cloudpickle.dumps(function(*args, **kwargs))


class Worker:
    """Arguments and results are copied. Left to `multiprocessing`, tensors would share their memory."""

    def __init__(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def start(self, function, /, *args, **kwargs):
        """Start a call, and return a function that waits for its result or raises its exception."""
        future = self._pool.submit(_serve, cloudpickle.dumps((function, args, kwargs)))
        return lambda: pickle.loads(future.result())

    def __call__(self, function, /, *args, **kwargs):
        return self.start(function, *args, **kwargs)()

    def close(self):
        self._pool.shutdown()
