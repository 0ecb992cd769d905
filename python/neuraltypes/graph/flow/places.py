"""Finds out from the call stack which line of the user's code is running, and in which module.

The stack is read only on demand, so no module needs a hook.
"""

import ast
import linecache
import sys
from collections.abc import Iterator
from itertools import islice
from types import FrameType
from typing import NamedTuple, TypeGuard

from torch import nn

from neuraltypes.running.text import is_users

_TRACE = "neuraltypes.graph.flow.trace"
"""A search of the stack ends at this module, since the caller of `trace` is no part of the model."""


class Place(NamedTuple):
    location: str | None
    """The file and line of the user's code."""
    module: str
    """The path of the innermost module that is running."""


def user_frame(skip: int = 0) -> FrameType | None:
    """Return the innermost frame that runs the user's code.

    It is quicker if the caller says how many of the innermost frames are known to be ours.
    """
    frame: FrameType | None = sys._getframe(skip + 1)
    while frame is not None and frame.f_globals.get("__name__") != _TRACE:
        if is_users(frame):
            return frame
        frame = frame.f_back
    return None


def user_location() -> str | None:
    """Return the innermost line of the user's code that is running, as `file:line`."""
    frame = user_frame()
    return frame and f"{frame.f_code.co_filename}:{frame.f_lineno}"


def user_call() -> ast.Call | None:
    """Return the source of the call that the user's code is making, if it can be found."""
    frame = user_frame()
    if frame is None:
        return None
    first, last, start, end = next(islice(frame.f_code.co_positions(), frame.f_lasti // 2, None))
    lines = [line.encode() for line in linecache.getlines(frame.f_code.co_filename)[(first or 1) - 1 : last]]
    try:
        lines[-1] = lines[-1][:end]
        call = ast.parse(b"(" + b"".join(lines)[start:] + b")", mode="eval").body
    except IndexError, SyntaxError:  # There is no source, or it has changed.
        return None
    return call if isinstance(call, ast.Call) else None


def is_built(value: object) -> TypeGuard[nn.Module]:
    """Tell whether a value is a module that `Module.__init__` has run for."""
    return issubclass(type(value), nn.Module) and "_modules" in vars(value)


def running_modules() -> Iterator[nn.Module]:
    """Yield the modules that have a method running, from the innermost."""
    last = None
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_globals.get("__name__") != _TRACE:
        if frame.f_code.co_varnames[:1] == ("self",):
            owner = frame.f_locals.get("self")
            if owner is not last and is_built(owner) and frame.f_code.co_name != "__init__":
                last = owner
                yield owner
        frame = frame.f_back


class Places:
    """Names modules by their paths below the outermost module that is running."""

    def __init__(self) -> None:
        self._paths: dict[int, str] = {}

    def here(self) -> Place:
        """Return the current line and module. A module outside the model counts as the one that called it."""
        return Place(user_location(), next(filter(None, map(self.path_of, running_modules())), ""))

    def path_of(self, module: nn.Module | None) -> str:
        """Return the path of a module, or `""` for the model itself and for one that it does not hold."""
        if module is None:
            return ""
        if id(module) not in self._paths:
            for caller in (*reversed([*running_modules()]), module):
                if id(caller) not in self._paths:
                    self.add(caller)
        return self._paths[id(module)]

    def clear(self) -> None:
        self._paths.clear()

    def add(self, model: nn.Module) -> None:
        """Name the submodules of `model`."""
        for path, module in model.named_modules():
            # `torch.compile` wraps a module in another, under this name.
            self._paths.setdefault(id(module), ".".join(p for p in path.split(".") if p != "_orig_mod"))
