"""Process-wide switches. They are not per thread, as autograd and `DataParallel` run modules on others."""

import functools
import os
from collections.abc import Callable

from torch.compiler import is_dynamo_compiling

from neuraltypes.locks import fork_safe_lock

DISABLED_FOR_GOOD = os.environ.get("NEURALTYPES_DISABLE", "").lower() not in ("", "0", "false")

_lock = fork_safe_lock()


class Switch:
    """A setting that stays off until the last of its blocks has ended. The C++ walk reads `on`."""

    __slots__ = ("_before", "_holders", "on")

    def __init__(self, on: bool = True) -> None:
        self.on = self._before = on
        self._holders = 0

    def _hold(self, step: int) -> None:
        if self._holders == 0:
            self._before = self.on
        self._holders += step
        if step > 0:
            self.on = False
        elif self._holders == 0:
            self.on = self._before

    def hold(self, step: int) -> None:
        """Count a block in (+1) or out (-1). The last one out restores the state from before the first."""
        if is_dynamo_compiling():  # Dynamo cannot trace a lock.
            self._hold(step)
        else:
            with _lock:
                self._hold(step)


class HeldOff:
    """Keeps a switch off inside a `with` block or a decorated function."""

    def __init__(self, switch: Switch) -> None:
        self.switch = switch

    def __enter__(self) -> None:
        self.switch.hold(+1)

    def __exit__(self, *exception: object) -> None:
        self.switch.hold(-1)

    def __call__[**P, R](self, function: Callable[P, R]) -> Callable[P, R]:
        switch = self.switch

        @functools.wraps(function)
        def held_off(*args: P.args, **kwargs: P.kwargs) -> R:
            with HeldOff(switch):  # Dynamo traces only a context manager that it has seen being made.
                return function(*args, **kwargs)

        return held_off


checks = Switch(on=not DISABLED_FOR_GOOD)
semantic_checks = Switch()
wrapping = Switch()
unobserved = Switch()
"""Off while any thread has an observer, which sends every call through `calls.python_call`."""


def is_typecheck_enabled() -> bool:
    """Tell whether calls are being checked.

    Returns:
        `False` inside `typecheck.disable_checks()`, after `typecheck.set_typecheck_enabled(False)`, or if
        `NEURALTYPES_DISABLE` is set.

    Examples:
        >>> from neuraltypes import is_typecheck_enabled, typecheck
        >>> with typecheck.disable_checks():
        ...     is_typecheck_enabled()
        False
        >>> is_typecheck_enabled()
        True
    """
    return checks.on
