"""Runs a package under an import hook, then calls each function that ran again, with corrupted arguments."""

import inspect
import os
import re
import sys
import warnings
from annotationlib import Format
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import NamedTuple
from unittest.mock import MagicMock, patch

import jaxtyping
import torch
from beartype import BeartypeConf, beartype
from beartype.roar import BeartypeCallHintViolation, BeartypeDecorException
from peers.jaxtyping_packages import RUNS

import neuraltypes

UNUSED = {
    *("cv2", "viser", "torchmetrics.image.lpip"),
    *("adam_atan2_pytorch", "lion_pytorch", "pdbeccdutils", "polars", "shortuuid"),
}
"""What the packages import for viewers, data files, trainers and a metric that downloads weights."""
PARTS = {
    "nerfstudio": [
        f"nerfstudio.{part}" for part in ("data", "field_components", "fields", "model_components")
    ]
}
"""The records in `nerfstudio.cameras` take arguments that break their annotations, for jaxtyping too."""
HOOKS = {
    "jaxtyping": lambda package: jaxtyping.install_import_hook(package, f"{__name__}.beartype_if_possible"),
    "its own switch": lambda _: patch.dict(os.environ, TYPECHECK="1"),
    "arrays": neuraltypes.install_import_hook,
    "plain": lambda package: neuraltypes.install_import_hook(package, plain=True),
}
ARRAY = re.compile(r"(Float|Int|Bool|Shaped)\d*\[")
TOOL = 4


class Corruption(NamedTuple):
    function: str
    parameter: str
    is_array: bool
    change: str


def beartype_if_possible(function):
    """beartype refuses some annotations, such as a `Protocol`, and would stop the import."""
    try:
        return beartype(conf=BeartypeConf(is_pep484_tower=True))(function)  # An `int` passes for a `float`.
    except BeartypeDecorException:
        return function


class Unused(ModuleType):
    """Stands in for the modules of `UNUSED`, and is their finder."""

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return type(name, (MagicMock,), {})  # A class, since annotations name some.

    @classmethod
    def find_spec(cls, name, *_):
        return ModuleSpec(name, cls, is_package=True) if {name, name.partition(".")[0]} & UNUSED else None

    @classmethod
    def create_module(cls, spec):
        return cls(spec.name)

    @classmethod
    def exec_module(cls, module): ...


class Entered(BaseException):
    """The checker let the call into the function's body."""


@contextmanager
def on_start(callback):
    """Call `callback(frame)` whenever a Python function starts."""
    sys.monitoring.use_tool_id(TOOL, "test")
    sys.monitoring.register_callback(
        TOOL, sys.monitoring.events.PY_START, lambda *_: callback(sys._getframe(1))
    )
    sys.monitoring.set_events(TOOL, sys.monitoring.events.PY_START)
    try:
        yield
    finally:
        sys.monitoring.free_tool_id(TOOL)
        sys.monitoring.restart_events()


def corruptions(value):
    if isinstance(value, torch.Tensor):
        yield "None", None
        yield "one more axis", value[None]
        yield "another dtype", value.long() if value.is_floating_point() else value.float()
        for axis in (0, -1) if value.ndim else ():
            yield f"a longer axis {axis}", torch.cat([value, value.narrow(axis, 0, 1)], axis)
    elif type(value) in (bool, int, float):
        yield "text", "text"


def run_under(package, hook):
    """Return the steps that ran, the error that ended them, and whether each corrupted call was let in."""
    if Unused not in sys.meta_path:
        sys.meta_path.insert(0, Unused)
    for name in [name for name in sys.modules if name.partition(".")[0] == package]:
        del sys.modules[name]
    calls, steps, error = {}, [], None

    def record(frame):
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if module.startswith(package) and "<" not in code.co_qualname and "_nt" not in code.co_freevars:
            calls.setdefault((module, code.co_qualname), (code, dict(frame.f_locals)))
        return sys.monitoring.DISABLE

    torch.manual_seed(0)
    torch.jit._state._enabled.enabled = hook != "jaxtyping"  # TorchScript cannot compile its wrappers.
    with warnings.catch_warnings(action="ignore"), HOOKS[hook](PARTS.get(package, package)):
        try:
            with on_start(record):
                steps.extend(RUNS[package]())  # It keeps those before an error.
        except Exception as caught:  # noqa: BLE001
            error = f"{type(caught).__name__}: {caught}"
        verdicts = {key: verdict for name, call in calls.items() for key, verdict in replay(*name, *call)}
    return steps, error, verdicts


def replay(module, name, code, arguments):
    function = sys.modules.get(module)
    for part in name.split("."):
        function = inspect.getattr_static(function, part, None)
    function = getattr(function, "__func__", function)
    if getattr(inspect.unwrap(function), "__code__", None) is not code:
        return
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)
    arguments = {key: arguments[key] for key in signature.parameters}

    def stop(frame):
        if frame.f_code is code:
            raise Entered
        return sys.monitoring.DISABLE

    def is_let_in(changes):
        bound = inspect.BoundArguments(signature, arguments | changes)
        try:
            function(*bound.args, **bound.kwargs)
        except Entered:
            return True
        except jaxtyping.TypeCheckError, neuraltypes.NeuralTypeError, BeartypeCallHintViolation:
            return False
        except Exception:  # noqa: BLE001 - A decorator of the package's own has met the argument first.
            return None

    with on_start(stop):
        if is_let_in({}):
            for key, value in arguments.items():
                annotation = signature.parameters[key].annotation
                is_array = bool(ARRAY.search(str(annotation))) and isinstance(value, torch.Tensor)
                for change, corrupted in () if annotation is signature.empty else corruptions(value):
                    yield Corruption(name, key, is_array, change), is_let_in({key: corrupted})
