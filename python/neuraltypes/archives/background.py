"""Runs a function in a background thread during a save or a restore."""

import threading
from collections.abc import Callable
from concurrent.futures import Future


def in_background[T](work: Callable[[], T]) -> Future[T]:
    """Start `work` in a thread. Unlike an executor, this works in an `atexit` handler."""
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001  (`result` raises it)
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
