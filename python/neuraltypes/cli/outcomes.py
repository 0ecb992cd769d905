"""The result of a command, and its errors in one line."""

import re
from typing import Any, NamedTuple

from neuraltypes.models.errors import ModelError
from neuraltypes.running.text import place_of, printable


class Outcome(NamedTuple):
    ok: bool
    text: str
    data: dict[str, Any]
    """The result as data, for `--json`."""


class UsageError(Exception):
    """A mistake on the command line. Its message is shown without a traceback."""


def one_line(error: BaseException) -> str:
    """Return what went wrong and, if the user's own code raised it, its class and place."""
    if isinstance(error, OSError) and error.filename is not None:
        return printable(f"{error.filename}: {error.strerror}")
    text = " ".join(re.sub(r"\n  (\w+) {2,}", r"; \1: ", str(error)).split())
    if (place := place_of(error)) and not isinstance(error, ModelError):
        text = f"{type(error).__name__}: {text} ({place})"
    return printable(text or type(error).__name__)
