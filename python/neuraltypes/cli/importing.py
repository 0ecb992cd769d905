"""Imports the user's code."""

import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType

from neuraltypes.checking.switches import is_typecheck_enabled
from neuraltypes.cli.outcomes import UsageError
from neuraltypes.integrations.nemo.patching import patch_nemo


def prepare() -> None:
    """Find modules in the working directory, as `python -m` does, and have any NeMo code use our types."""
    if not is_typecheck_enabled():
        raise UsageError("type checks are switched off, so nothing could be found: unset NEURALTYPES_DISABLE")
    patch_nemo()
    _search_first(os.getcwd())


def import_named(name: str, load: Callable[[str], ModuleType] = importlib.import_module) -> ModuleType:
    """Import a module by its dotted name, or by the path of its file or directory."""
    path = Path(name)
    if path.suffix == ".py" or "/" in name or os.sep in name or name == ".":
        path = path.resolve(strict=True)
        path = path.parent if path.name == "__init__.py" else path
        root = next(parent for parent in path.parents if not (parent / "__init__.py").exists())
        _search_first(str(root))
        name = ".".join(path.relative_to(root).with_suffix("").parts)
        module = load(name)
        if not Path(module.__file__ or path).resolve().is_relative_to(path):
            raise UsageError(f"cannot import {path}, as the name {name!r} is taken by {module.__file__}")
        return module
    if not all(name.split(".")):
        raise UsageError(f"{name!r} is not the name of a module")
    return load(name)


def _search_first(directory: str) -> None:
    if sys.path[0] != directory:
        sys.path.insert(0, directory)
