"""Loads the C++ extension, or settles for pure Python."""

import importlib
import os
from types import ModuleType
from typing import TYPE_CHECKING, Literal


def _load() -> ModuleType | None:
    choice = os.environ.get("NEURALTYPES_BACKEND", "")
    if choice not in ("", "native", "python"):
        raise ValueError(f"NEURALTYPES_BACKEND must be 'native' or 'python', not {choice!r}")
    if choice == "python":
        return None
    try:
        return importlib.import_module("neuraltypes._native")
    except ImportError as error:
        if choice == "native":
            raise ImportError(
                "NEURALTYPES_BACKEND=native, but the C++ extension is missing. "
                "Reinstall neuraltypes on a machine with a C++17 compiler."
            ) from error
        return None


if TYPE_CHECKING:
    from neuraltypes import _native as native
else:
    native = _load()

LOADED = native is not None

__all__ = ["LOADED", "backend", "native"]


def backend() -> Literal["native", "python"]:
    """Return which implementation checks calls in this process."""
    return "native" if LOADED else "python"
