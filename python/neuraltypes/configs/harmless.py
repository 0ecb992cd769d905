"""Tells which classes and functions only compute, so that an archive may hand them to a constructor.

The constructor may call them with whatever else the archive holds. So they must reach no file, no network
and no other code.
"""

import dis
import enum
import inspect
import itertools
import operator
from collections import OrderedDict
from dataclasses import is_dataclass
from types import FunctionType, ModuleType
from typing import Any, cast

import torch

from neuraltypes.types.elements import ElementType

_BUILTINS = (
    *(bool, int, float, complex, str, list, tuple, dict, set, frozenset, OrderedDict, range),
    *(abs, min, max, sum, len, round, pow),
    *(operator.add, operator.sub, operator.mul, operator.truediv, operator.matmul, operator.neg),
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt),
)
_NUMERIC_MODULES = {"math", "torch.functional", "torch.nn.functional", "torch.nn.init"}
_NUMERIC_MODULES |= {f"torch._C._{name}" for name in ("nn", "special", "linalg", "fft")}
_NUMERIC_CLASSES = (
    torch.optim.Optimizer | torch.optim.lr_scheduler.LRScheduler | torch.distributions.Distribution
)
_CONSTANTS = int | float | complex | torch.dtype | None

_TENSOR_ATTRIBUTES = {"shape", "ndim", "dim", "size", "dtype", "device", "T", "mT", "view", "contiguous"}
_TENSOR_ATTRIBUTES |= {"to", "float", "double", "half", "long", "type_as", "expand", "expand_as", "repeat"}
_INSTRUCTIONS = (
    *("LOAD_FAST", "STORE_FAST", "LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_SMALL_INT", "UNPACK_SEQUENCE"),
    *("BUILD_TUPLE", "BUILD_LIST", "BUILD_SLICE", "BINARY_", "UNARY_", "COMPARE_OP", "IS_OP", "TO_BOOL"),
    *("CALL", "RETURN_VALUE", "POP_", "JUMP_FORWARD", "NOT_TAKEN", "PUSH_NULL", "RESUME", "NOP"),
    *("SWAP", "COPY"),
)
"""Prefixes of the instructions that a formula may have. None imports, loops or writes to an object."""


def only_computes(found: Any, callers: tuple[object, ...] = ()) -> bool:
    """Whether calling this does nothing but give a value."""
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
    if is_listed or (_is_operator(name) and getattr(torch._C._VariableFunctions, name) is found):
        return True
    return type(found) is FunctionType and found not in callers and _is_formula(found, (*callers, found))


def acts_by_itself(cls: type) -> bool:
    """Whether an instance is a function in disguise, or runs code when it is dropped."""
    return any("__call__" in vars(base) or "__del__" in vars(base) for base in cls.__mro__)


def _is_operator(name: str) -> bool:
    return not name.startswith("_") and name != "from_file" and hasattr(torch._C._VariableFunctions, name)


def _only_assigns(cls: Any) -> bool:
    """Whether this is a dataclass with no code of its own in its constructor."""
    is_generated = getattr(getattr(cls.__init__, "__code__", None), "co_filename", None) == "<string>"
    has_code = hasattr(cls, "__post_init__") or cls.__new__ is not object.__new__ or acts_by_itself(cls)
    return is_dataclass(cls) and is_generated and not has_code


def _is_formula(function: FunctionType, callers: tuple[object, ...]) -> bool:
    """Whether a function is like `x * torch.sigmoid(x)`: all that it names is a number or only computes."""

    def is_harmless(value: object) -> bool:
        return isinstance(value, _CONSTANTS) or (callable(value) and only_computes(value, callers))

    defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    if function.__closure__ or not all(type(value) is str or is_harmless(value) for value in defaults):
        return False
    named: object = None  # the global, or the member of a module, that the last instruction loaded
    for step in itertools.filterfalse(lambda each: each.opname == "EXTENDED_ARG", dis.Bytecode(function)):
        if step.opname == "LOAD_ATTR" and type(named) is ModuleType:
            named = vars(named).get(step.argval, step)
            continue
        if not is_harmless(named):
            return False
        named = None
        if step.opname == "LOAD_GLOBAL":
            named = function.__globals__.get(
                step.argval, cast(Any, function).__builtins__.get(step.argval, step)
            )
        elif step.opname == "LOAD_ATTR":
            is_method = _is_operator(step.argval) and hasattr(torch.Tensor, step.argval)
            if not is_method and step.argval not in _TENSOR_ATTRIBUTES:
                return False
        elif not step.opname.startswith(_INSTRUCTIONS) or step.opname.startswith("CALL_INTRINSIC"):
            return False
    return True
