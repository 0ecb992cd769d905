"""Lets a tool take over the checked calls that one thread makes, at no cost while none does."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from neuraltypes.checking.switches import HeldOff, unobserved

type Observer = Callable[[Any, Sequence[Any], Mapping[str, Any]], Any]
"""Called in place of the checker, with the `Site` and the arguments. It must call `site.function` itself."""


class _Current(threading.local):
    observer: Observer | None = None


current = _Current()


@contextmanager
def observed_by(observer: Observer) -> Iterator[None]:
    """Hand `observer` each checked call of this thread, except coroutines and while checks are off."""
    before, current.observer = current.observer, observer
    try:
        with HeldOff(unobserved):
            yield
    finally:
        current.observer = before
