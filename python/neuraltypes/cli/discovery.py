"""Finds the modules of a package, and the classes and checked functions in them."""

import functools
import importlib
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from neuraltypes.checking.site import IDLE, SITE, Site


class Unimportable(NamedTuple):
    name: str
    path: Path
    error: BaseException

    @property
    def lacks_a_dependency(self) -> bool:
        """Whether what is missing is some other package, which may well be optional."""
        package = self.name.partition(".")[0]
        return isinstance(self.error, ImportError) and (self.error.name or "").partition(".")[0] != package


def modules_of(package: ModuleType) -> Iterator[ModuleType | Unimportable]:
    """Import and yield a package and all below it. `pkgutil` would miss directories without `__init__.py`."""
    yield package
    entries = {entry for folder in getattr(package, "__path__", ()) for entry in Path(folder).iterdir()}
    for path in filter(_is_module, sorted(entries)):
        name = f"{package.__name__}.{path.stem}"
        try:
            module = importlib.import_module(name)
        except (Exception, SystemExit) as error:  # noqa: BLE001
            yield Unimportable(name, path, error)
        else:
            yield from modules_of(module)


def _is_module(path: Path) -> bool:
    if path.is_dir():
        return path.name.isidentifier() and not path.is_symlink() and any(path.rglob("*.py"))
    return (
        path.suffix == ".py"
        and path.stem.isidentifier()
        and path.stem not in ("__init__", "__main__", "setup")
    )


def classes_in(owner: ModuleType | type) -> Iterator[type]:
    """Yield the classes that a module defines, and those inside them."""
    module, prefix = (
        (owner.__module__, f"{owner.__qualname__}.") if isinstance(owner, type) else (owner.__name__, "")
    )
    for value in list(vars(owner).values()):
        if isinstance(value, type) and value.__module__ == module and value.__qualname__.startswith(prefix):
            cls = value if issubclass(type(value), type) else getattr(value, "__wrapped__", value)  # A proxy.
            yield cls
            yield from classes_in(cls)


def sites_in(members: Mapping[str, Any]) -> dict[str, Site]:
    """Return the site of each checked function, method or property among `members`, by name."""
    sites = {}
    for name, value in members.items():
        for function in filter(inspect.isfunction, _functions_in(value)):
            site = getattr(function, SITE, None) or (
                getattr(function, IDLE, False) and Site(function, static=True)
            )
            if isinstance(site, Site):
                sites[f"{name}.setter" if name in sites else name] = site
    return sites


def _functions_in(member: Any) -> list[Any]:
    if isinstance(member, property):
        return [member.fget, member.fset]
    if isinstance(member, functools.cached_property):
        return [member.func]
    return [member.__func__ if isinstance(member, staticmethod | classmethod) else member]
