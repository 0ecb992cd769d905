"""Sees the calls of a torch function through `sys.monitoring`, where torch has no hook or a hook would show.

A global module hook makes `torch.compile` warn, and a patched method fails Dynamo's guards. These events
belong to the interpreter: torch cannot see them, and code that has no subscriber runs at full speed.
"""

import functools
import sys
from collections.abc import Callable
from sys import monitoring
from types import CodeType, FrameType

from neuraltypes.locks import fork_safe_lock
from neuraltypes.torch_internals.dynamo_frames import never_compiled

type Callback = Callable[[FrameType], object]

_EVENTS = monitoring.events
_TOOL_IDS = (5, 4, 3, 2, 1, 0)
"""We keep ours for good, so we ask first for the least used. Many tools insist on one of the others."""

_lock = fork_safe_lock()
_subscriptions: dict[int, tuple[Subscription, ...]] = {}
"""By the `id` of the code, since a code object is slow to hash. Those of `on_lines` are under `id(None)`."""


class Subscription:
    """The callbacks for one function, or for every line if `code` is `None`."""

    def __init__(self, code: CodeType | None, started: Callback | None, ended: Callback | None) -> None:
        self.code, self.started, self.ended = code, started, ended

    def remove(self) -> None:
        """Stop the callbacks. It may be called from one of them, and more than once."""
        with _lock:
            if self in (before := _subscriptions.get(id(self.code), ())):
                _set(self.code, tuple(each for each in before if each is not self))


def on_calls(code: CodeType, started: Callback | None = None, ended: Callback | None = None) -> Subscription:
    """Pass each frame of `code`, on any thread, to `started`, and to `ended` when it returns or raises."""
    return _add(Subscription(code, started, ended))


def on_lines(callback: Callback) -> Subscription:
    """Pass the running frame to `callback` before each line. That slows all code, so remove it soon."""
    return _add(Subscription(None, callback, None))


def _add(subscription: Subscription) -> Subscription:
    with _lock:
        _set(subscription.code, (*_subscriptions.get(id(subscription.code), ()), subscription))
    return subscription


def _set(code: CodeType | None, subscriptions: tuple[Subscription, ...]) -> None:
    tool = _tool_id()
    _subscriptions[id(code)] = subscriptions
    if not subscriptions:
        del _subscriptions[id(code)]
    if code is not None:
        starts = _EVENTS.PY_START * any(each.started for each in subscriptions)
        returns = _EVENTS.PY_RETURN * any(each.ended for each in subscriptions)
        monitoring.set_local_events(tool, code, starts | returns)
    # Python 3.14 has no event for an exception that leaves one function, only for all functions.
    unwinds = _EVENTS.PY_UNWIND * any(each.ended for group in _subscriptions.values() for each in group)
    monitoring.set_events(tool, unwinds | _EVENTS.LINE * (id(None) in _subscriptions))


@functools.cache
def _tool_id() -> int:
    tool = next((each for each in _TOOL_IDS if monitoring.get_tool(each) is None), None)
    if tool is None:
        raise RuntimeError("other tools have taken every slot of sys.monitoring")
    monitoring.use_tool_id(tool, "neuraltypes")
    monitoring.register_callback(tool, _EVENTS.PY_START, _started)
    monitoring.register_callback(tool, _EVENTS.PY_RETURN, _ended)
    monitoring.register_callback(tool, _EVENTS.PY_UNWIND, _ended)
    monitoring.register_callback(tool, _EVENTS.LINE, _line_starts)
    return tool


@never_compiled
def _started(code: CodeType, offset: int) -> None:
    for each in _subscriptions.get(id(code), ()):
        if each.started:
            each.started(sys._getframe(1))


@never_compiled
def _line_starts(code: CodeType, line: int) -> None:
    for each in _subscriptions.get(id(None), ()):
        if each.started:
            each.started(sys._getframe(1))


@never_compiled
def _ended(code: CodeType, offset: int, outcome: object) -> None:
    for each in _subscriptions.get(id(code), ()):
        if each.ended:
            each.ended(sys._getframe(1))
