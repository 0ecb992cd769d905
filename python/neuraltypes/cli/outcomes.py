"""How a command ends."""

import sys
import traceback
from typing import Any, NamedTuple

from neuraltypes.graph.text import printable
from neuraltypes.models.errors import ModelError

_LIBRARIES = sys.stdlib_module_names | {"neuraltypes", "torch"}


class Outcome(NamedTuple):
    ok: bool
    text: str
    data: dict[str, Any]
    """The same, for `--json`."""


class UsageError(Exception):
    """The user's mistake, in words that say it all."""


def one_line(error: BaseException) -> str:
    """Return what went wrong and, if the user's own code raised it, its class and place."""
    if isinstance(error, OSError) and error.filename is not None:
        return printable(f"{error.filename}: {error.strerror}")
    text = " ".join(str(error).split())
    places = [
        f"{frame.f_code.co_filename}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    if places and not isinstance(error, ModelError):
        text = f"{type(error).__name__}: {text} ({places[-1]})"
    return printable(text or type(error).__name__)
