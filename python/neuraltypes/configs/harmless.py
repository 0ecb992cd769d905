"""The classes and functions that only compute, so that an archive may pass them to a constructor.

The constructor may call them with anything else in the archive. So they must reach no file, no network and no
other code.
"""

import dis
import enum
import inspect
import operator
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import is_dataclass
from types import CodeType, ModuleType
from typing import Any

import torch

from neuraltypes.types.elements import ElementType

_BUILTINS = (
    *(bool, int, float, complex, str, list, tuple, dict, set, frozenset, OrderedDict, range),
    *(abs, min, max, sum, len, round, pow, all, any, zip, enumerate, reversed, sorted, isinstance),
    *(ValueError, TypeError, RuntimeError, NotImplementedError),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul, operator.neg),
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt),
)
_NUMERIC_MODULES = {"math", "torch.functional", "torch.nn.functional", "torch.nn.init"}
_NUMERIC_MODULES |= {f"torch._C._{name}" for name in ("nn", "special", "linalg", "fft")}
_NUMERIC_CLASSES = (
    torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | torch.distributions.Distribution
)
_CONSTANTS = int | float | complex | str | torch.dtype | None

_ATTRIBUTES = {
    *("weight", "bias", "data", "shape", "ndim", "dim", "size", "dtype", "device", "T", "mT"),
    *("view", "view_as", "reshape_as", "contiguous", "expand", "expand_as", "repeat"),
    *("to", "type_as", "float", "double", "half", "bfloat16", "long", "int", "bool"),
    *("new_zeros", "new_ones", "new_full", "normal_", "uniform_", "copy_"),
}
"""The attributes of tensors and layers that a function may use, besides the methods that are operators."""
_STATEMENTS = {
    **dict.fromkeys(["STORE_SUBSCR", "STORE_SLICE", "DELETE_SUBSCR"], "an assignment to an item"),
    "LOAD_SPECIAL": "a with statement",
    "MATCH_CLASS": "a class pattern",
}
"""The instructions that change an object or look up its attributes, though they have no name to judge."""
_UNKNOWN = object()


def only_computes(found: Any) -> bool:
    """Whether this is one of the numeric functions, or a class whose constructor only stores values."""
    module, name = str(getattr(found, "__module__", None)), getattr(found, "__name__", "_")
    if any(found is known for known in _BUILTINS):
        return True
    if isinstance(found, type):
        is_torchs = issubclass(found, _NUMERIC_CLASSES) and module.startswith("torch.")
        is_number = module == "numpy" and any(base.__name__ in ("number", "bool") for base in found.__mro__)
        return is_torchs or is_number or issubclass(found, enum.Enum | ElementType) or _only_assigns(found)
    if type(found).__name__ == "ufunc" and type(found).__module__ == "numpy":
        return True
    is_listed = inspect.isroutine(found) and not name.startswith("_") and module in _NUMERIC_MODULES
    return is_listed or (_is_operator(name) and getattr(torch._C._VariableFunctions, name) is found)


def instances_run_code(cls: type) -> bool:
    """Whether an instance can be called, or runs code when it is freed."""
    return any("__call__" in vars(base) or "__del__" in vars(base) for base in cls.__mro__)


def uses(function: Any) -> Iterator[tuple[str, object]]:
    """What a Python function uses besides its arguments, constants and tensor methods, as (name, value).

    Where only running it would give the value, as for an import, that is an object which cannot be called.
    """
    code = function.__code__
    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    found = [
        *((f"a default of type {type(value).__name__}", value) for value in defaults),
        *((f"the enclosing function's {name}", _UNKNOWN) for name in code.co_freevars),
        *_names_in(code, function.__builtins__ | function.__globals__),
    ]
    return ((name, value) for name, value in found if not _is_constant(value))


def _names_in(code: CodeType, scope: dict[str, Any]) -> list[tuple[str, object]]:
    found: list[tuple[str, object]] = []
    module = None  # what the previous instruction loaded, if that was a module
    for step in dis.get_instructions(code):
        name = step.argval
        if step.opname == "EXTENDED_ARG":
            continue
        if step.opname == "LOAD_ATTR" and module:
            found[-1] = f"{found[-1][0]}.{name}", vars(module).get(name, _UNKNOWN)
        elif step.opname == "LOAD_GLOBAL":
            found.append((name, scope.get(name, _UNKNOWN)))
        elif step.opname == "LOAD_ATTR":
            found.append((f".{name}", None if _is_tensor_attribute(name) else _UNKNOWN))
        elif step.opcode in dis.hasname:  # an import, or an assignment to an attribute or a global
            found.append((name, _UNKNOWN))
        elif step.opname in _STATEMENTS:
            found.append((_STATEMENTS[step.opname], _UNKNOWN))
        loaded = found[-1][1] if step.opcode in dis.hasname else None
        module = loaded if type(loaded) is ModuleType else None
    nested = [inner for inner in code.co_consts if isinstance(inner, CodeType)]
    return found + [use for inner in nested for use in _names_in(inner, scope)]


def _is_constant(value: object) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else isinstance(value, _CONSTANTS)


def _is_tensor_attribute(name: str) -> bool:
    return name in _ATTRIBUTES or (_is_operator(name.removesuffix("_")) and hasattr(torch.Tensor, name))


def _is_operator(name: str) -> bool:
    return not name.startswith("_") and name != "from_file" and hasattr(torch._C._VariableFunctions, name)


def _only_assigns(cls: Any) -> bool:
    """Whether this is a dataclass with no code of its own in its constructor."""
    is_generated = getattr(getattr(cls.__init__, "__code__", None), "co_filename", None) == "<string>"
    has_code = hasattr(cls, "__post_init__") or cls.__new__ is not object.__new__ or instances_run_code(cls)
    return is_dataclass(cls) and is_generated and not has_code
