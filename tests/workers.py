"""A new interpreter that stays up and runs a test's functions, so that its imports are paid for once."""

import multiprocessing
import os
import pickle
import signal
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from pathlib import Path

import cloudpickle

ROOT = str(Path(__file__).parent.parent)
"""With this on its path, another process can import a test module by the name that pytest gave it."""


class _Copy:
    """Arrives as a copy of `value`. Left to `multiprocessing`, tensors would share their memory."""

    def __init__(self, value):
        self.data = cloudpickle.dumps(value)

    def __reduce__(self):
        return pickle.loads, (self.data,)


def _serve(request):
    if ROOT not in sys.path:
        sys.path.append(ROOT)
    function, args, kwargs = pickle.loads(request)
    return _Copy(function(*args, **kwargs))


class Worker:
    """Call it with a function and its arguments, to get the result or the exception."""

    def __init__(self):
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._pid = self._pool.submit(os.getpid)

    def start(self, function, /, *args, **kwargs):
        """Start a call, and return its `Future`."""
        return self._pool.submit(_serve, cloudpickle.dumps((function, args, kwargs)))

    def __call__(self, function, /, *args, **kwargs):
        return self.start(function, *args, **kwargs).result()

    def close(self):
        self._pool.shutdown()

    def kill(self):
        with suppress(ProcessLookupError):
            os.kill(self._pid.result(), signal.SIGKILL)
        self.close()
