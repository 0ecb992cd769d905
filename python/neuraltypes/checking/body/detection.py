"""Finds out whether a function's body uses the sizes of its call, so that no other pays for keeping them."""

import contextlib
import dis
import sys
from enum import IntFlag
from types import CodeType, FunctionType, ModuleType
from typing import Any

from neuraltypes.checking.body import assertions
from neuraltypes.checking.body.expectations import jaxtyping_parts

_ISINSTANCE = "__neuraltypes_isinstance__"
"""The global through which a body reaches `assertions.is_instance`."""


class Uses(IntFlag):
    NOTHING = 0
    CHECK = 1
    SIZES = 2
    VARIABLES = 4


_ATTRIBUTES = frozenset(("check", "sizes", "variable"))
_USES = {
    id(assertions.check): Uses.CHECK,
    id(assertions.sizes): Uses.SIZES,
    id(assertions.is_instance): Uses.SIZES,
    id(assertions.check_variable): Uses.VARIABLES,
}


def prepare_body(function: Any) -> Uses:
    """Return what a function uses. If that is jaxtyping's `isinstance`, point the name at ours.

    jaxtyping keeps sizes on a stack of its own, where a caller's may lie, and Dynamo cannot trace it.
    """
    if type(function) is not FunctionType:
        return Uses.NOTHING
    names, scope = _names_in(function.__code__), function.__globals__
    values = [scope[name] for name in names if name in scope]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is still empty.
            values.append(cell.cell_contents)
    if "neuraltypes" in names:  # The body imports it.
        values.append(sys.modules["neuraltypes"])
    if attributes := names & _ATTRIBUTES:
        values += [vars(each).get(name) for each in values if type(each) is ModuleType for name in attributes]

    uses = Uses.NOTHING
    for identity in _USES.keys() & map(id, values):
        uses |= _USES[identity]
    if "isinstance" in names and "isinstance" not in scope and _tests_shapes(names, values):
        scope[_ISINSTANCE] = assertions.is_instance
        function.__code__ = _redirected(function.__code__)
        uses |= Uses.SIZES
    return uses


def _names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that the code, or any code inside it, mentions."""
    names = set(code.co_names)
    for constant in code.co_consts:
        if type(constant) is CodeType and constant.co_name != "__annotate__":
            names |= _names_in(constant)
    return names


def _tests_shapes(names: set[str], values: list[Any]) -> bool:
    """Guess whether a body that calls `isinstance` gives it jaxtyping's annotations."""
    if "jaxtyped" in names:  # It opens contexts of its own.
        return False
    if "jaxtyping" in names:
        return True
    # Names count too, since many packages have a `Float` of their own that fills in the array class.
    exported = getattr(sys.modules.get("jaxtyping"), "__dict__", None)
    return bool(exported) and any(map(jaxtyping_parts, [*values, *map(exported.get, names)]))  # type: ignore[union-attr]


def _redirected(code: CodeType) -> CodeType:
    """Return the code with our `isinstance` in place of the builtin one."""
    names = code.co_names
    # One name may also serve as an attribute, as in `torch.jit.isinstance`.
    if "isinstance" in names and not any(
        each.opcode in dis.hasname and each.argval == "isinstance" and each.opname != "LOAD_GLOBAL"
        for each in dis.get_instructions(code)
    ):
        names = tuple(_ISINSTANCE if name == "isinstance" else name for name in names)
    constants = tuple(_redirected(each) if type(each) is CodeType else each for each in code.co_consts)
    return code.replace(co_names=names, co_consts=constants)
