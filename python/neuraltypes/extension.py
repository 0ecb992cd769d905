"""Loads the C++ extension, or settles for pure Python."""

import importlib
import os
import warnings
from types import ModuleType
from typing import TYPE_CHECKING, Literal

_HINT = (
    "To build it, get a C++17 compiler and Python's headers, and repeat your `pip install` "
    "with `--force-reinstall --no-deps --no-cache-dir --verbose`."
)


def _load() -> ModuleType | None:
    choice = os.environ.get("NEURALTYPES_BACKEND", "")
    if choice not in ("", "native", "python"):
        raise ValueError(f"NEURALTYPES_BACKEND must be 'native' or 'python', not {choice!r}")
    if choice == "python":
        return None
    try:
        return importlib.import_module("neuraltypes._native")
    except ImportError as error:
        state = "was not built" if isinstance(error, ModuleNotFoundError) else f"does not load ({error})"
        problem = f"the C++ extension of neuraltypes {state}. {_HINT}"
        if choice == "native":
            raise ImportError(f"NEURALTYPES_BACKEND=native, but {problem}") from error
        # pip shows nothing of a build that succeeds, so this is the one place where a user can be told.
        warning = (
            f"checks run in pure Python, which is slower, because {problem} "
            "To stay with pure Python and silence this, set NEURALTYPES_BACKEND=python."
        )
        warnings.warn(warning, RuntimeWarning, stacklevel=1)
        return None


if TYPE_CHECKING:
    from neuraltypes import _native as native
else:
    native = _load()

LOADED = native is not None

__all__ = ["LOADED", "backend", "native"]


def backend() -> Literal["native", "python"]:
    """Return which implementation checks calls in this process.

    Returns:
        `"native"` for the C++ extension, or `"python"` for the slower fallback. Both give the same verdicts.

    Examples:
        >>> from neuraltypes import backend
        >>> backend() in ("native", "python")
        True
    """
    return "native" if LOADED else "python"
