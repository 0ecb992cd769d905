"""Puts findings and errors into words."""

import sys
import traceback
from collections.abc import Iterable, Sequence
from types import FrameType

_LIBRARIES = sys.stdlib_module_names | {"neuraltypes", "torch"}


def printable(text: str) -> str:
    """Return `text` with its control characters spelled out, so that a name cannot act on a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def aligned(rows: Iterable[Sequence[str]]) -> str:
    """Return the rows as a table."""
    cells = [[*map(printable, row)] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def abridged(operations: Sequence[str]) -> str:
    """Return the operations as text, with only both ends of a long run."""
    return ", ".join(operations if len(operations) <= 8 else (*operations[:4], "...", *operations[-3:]))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def listing(names: list[str], most: int = 4) -> str:
    """Return the first few of `names`, and how many more there are."""
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def headline(error: Exception) -> str:
    """Return the class of an error and the start of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:200]}"


def is_users(frame: FrameType) -> bool:
    """Tell whether a frame runs the user's code. A checked function's wrapper does not count."""
    package = frame.f_globals.get("__name__", "").partition(".")[0]
    return package not in _LIBRARIES and "_nt" not in frame.f_code.co_freevars


def place_of(error: BaseException) -> str | None:
    """Return the last file and line of the user's code in an error's traceback."""
    lines = traceback.walk_tb(error.__traceback__)
    places = [f"{frame.f_code.co_filename}:{line}" for frame, line in lines if is_users(frame)]
    return places[-1] if places else None
