"""Reads every declaration in the installed NeMo collections into plain data."""

import functools
import importlib
import inspect
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

SIDES = "input_types", "output_types"
RAISES = "raises"


class Described(NamedTuple):
    """A `NeuralType` of either library."""

    axes: tuple[tuple[str, int | None, bool], ...] | None
    elements: str
    parameters: tuple[tuple[str, int | None], ...]

    @classmethod
    def of(cls, found):
        axes = found.axes and tuple((axis.kind.name, axis.size, axis.is_list) for axis in found.axes)
        parameters = found.elements_type.type_parameters.items()
        rates = tuple((name, None if rate is None else int(rate)) for name, rate in parameters)
        return cls(axes, type(found.elements_type).__name__, rates)

    def build(self, nt):
        axes = self.axes and [nt.AxisType(nt.AxisKind[kind], *rest) for kind, *rest in self.axes]
        return nt.NeuralType(axes, getattr(nt, self.elements)(**dict(self.parameters)))


class _Setting(int):
    """Stands for any flag, count, rate or shape that a property reads, through any attributes or calls."""

    def __call__(self, *args):
        return self

    def __iter__(self):
        return iter("BCT" if self else "BT")

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return self


def stand_in(cls, setting):
    """An instance that needs no configuration, on which each missing attribute is `setting`."""
    members = {"__getattr__": lambda self, name: _Setting(setting)}
    if inspect.isfunction(getattr(cls, "num_channels", None)):  # It would load a recording.
        members["num_channels"] = _Setting(setting)
    subclass = type(cls)(cls.__name__, (cls,), members)
    subclass.__abstractmethods__ = frozenset()
    return object.__new__(subclass)


@functools.cache
def classes():
    """The classes of each module that mentions types and whose own dependencies are installed."""
    import nemo

    root, found = Path(nemo.__file__).parent, {}
    for path in sorted(root.glob("collections/**/*.py")):
        source = path.read_text(encoding="utf-8")
        if any(word in source for word in (*SIDES, "typecheck")):
            name = ".".join(path.relative_to(root.parent).with_suffix("").parts)
            with suppress(ModuleNotFoundError):
                for _, cls in inspect.getmembers(importlib.import_module(name), inspect.isclass):
                    if cls.__module__ == name:  # `@experimental` wraps a class in a proxy.
                        found[f"{name}.{cls.__name__}"] = getattr(cls, "__wrapped__", cls)
    return found


def _ports(types):
    if not isinstance(types, Mapping):
        return None
    ports = []
    for name, port in types.items():
        depth = 0
        while isinstance(port, list | tuple):
            port, depth = port[0], depth + 1
        ports.append((name, Described.of(port), depth, port.optional))
    return ports


def _evaluate(read):
    try:
        return _ports(read())
    except AttributeError, TypeError, ValueError:
        return RAISES


def decorator_of(method):
    """Whichever library's object holds the arguments of the method's `@typecheck`, or `None`."""
    if inspect.isfunction(method) and "_neuraltypes_site" in vars(method):
        return vars(method)["_neuraltypes_site"]
    owner = getattr(getattr(method, "_self_wrapper", None), "__self__", None)
    return owner if type(owner).__name__ == "typecheck" else None


def _given(decorator, side):
    # NeMo's decorator overwrites its own default with the types of the first instance that it sees.
    return getattr(decorator, side) if getattr(decorator, side.replace("types", "override"), True) else None


def declarations():
    """The ports of each declaration, `None` if it has none, or `RAISES`."""
    found = {}
    for name, cls in classes().items():
        for side in SIDES:
            for setting in (0, 1, 2) if side in vars(cls) else ():
                found[name, side, setting] = _evaluate(
                    functools.partial(vars(cls)[side].fget, stand_in(cls, setting))
                )
            for method, value in vars(cls).items():
                if decorator := decorator_of(value):
                    found[name, side, method] = _evaluate(functools.partial(_given, decorator, side))
    return found
