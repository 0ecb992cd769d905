"""Guesses from a class's bytecode which of its plain tensor attributes are part of the model.

The others are left over from a batch, such as an attention map kept for a plot. No archive may hold those.
"""

import dis
import inspect
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn

_FORWARD = frozenset({"forward", "__call__"})
_PLACEHOLDERS = {"LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_SMALL_INT", "BUILD_LIST", "BUILD_MAP"}
"""The instructions that end a literal, such as `None` or `[]`."""
_SHUFFLES = {"COPY", "SWAP", "UNPACK_SEQUENCE", "EXTENDED_ARG", "STORE_ATTR"}
"""What stands between a value and its assignment in `a.x = a.y = None` or `a.x, a.y = None, None`."""


def model_attributes(cls: type) -> set[str]:
    """The names that the constructor computes or `forward` reads, or both if `forward` assigns them."""
    computed = {name for code in _constructor(cls) for name in _computed(code)}
    steps = [step for code in _forward(cls) for step in dis.get_instructions(code)]
    assigned = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    loads = (step.argval for step in steps if step.opname in ("LOAD_ATTR", "LOAD_CONST"))
    read = {name for name in loads if isinstance(name, str)}  # a constant may be for `getattr`
    return ((computed | read) - assigned) | (computed & read)


def _constructor(cls: type) -> list[CodeType]:
    """The code of `__init__` and of the methods that it calls. A hook that it only registers is left out."""
    codes, seen = list(_methods(cls, "__init__")), {"__init__", *_FORWARD}
    for code in codes:
        for step in dis.get_instructions(code):
            is_call = step.opname in ("LOAD_ATTR", "LOAD_SUPER_ATTR") and (step.arg or 0) & 1
            if is_call and step.argval not in seen:
                seen.add(step.argval)
                codes += _methods(cls, step.argval)
    return codes


def _forward(cls: type) -> list[CodeType]:
    """The code of `forward`, of the methods and properties that it names, and of their inner functions."""
    codes, seen = [code for name in _FORWARD for code in _methods(cls, name)], set(_FORWARD)
    for code in codes:
        codes += (inner for inner in code.co_consts if isinstance(inner, CodeType))
        codes += (method for name in set(code.co_names) - seen for method in _methods(cls, name))
        seen.update(code.co_names)
    return codes


def _computed(code: CodeType) -> Iterator[str]:
    """The attributes to which this method assigns more than a literal."""
    is_literal = False
    for step in dis.get_instructions(code):
        if step.opname == "STORE_ATTR" and not is_literal:
            yield step.argval
        is_self = (
            step.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) and (step.argval,) == code.co_varnames[:1]
        )
        if not is_self and step.opname not in _SHUFFLES:
            is_literal = step.opname in _PLACEHOLDERS


def _methods(cls: type, name: str) -> Iterator[CodeType]:
    """Each definition of a method or a property, since one may call the next through `super`."""
    for base in cls.__mro__:
        found = None if base is nn.Module else vars(base).get(name)
        found = found.fget if isinstance(found, property) else found
        if callable(found) and isinstance(function := inspect.unwrap(found), FunctionType):
            yield function.__code__
