"""Finds out whether a function's body uses the sizes of its call. Only then does a call keep them."""

import builtins
import contextlib
import dis
import functools
import sys
from collections.abc import Callable
from enum import Enum, auto
from types import CodeType, FunctionType, ModuleType
from typing import Any

from neuraltypes.checking.body import assertions
from neuraltypes.checking.body.expectations import jaxtyping_parts

_ISINSTANCE = "__neuraltypes_isinstance__"
"""The global through which a body reaches `assertions.is_instance`."""


class Use(Enum):
    """What a body does with the sizes of its call."""

    CHECK = auto()
    SIZES = auto()
    VARIABLES = auto()
    PERHAPS = auto()
    """It names a `check` that is not imported yet, or gives `isinstance` a class that is not known yet."""


_NO_CLASS = ("BUILD_TUPLE", "LOAD_CONST", "LOAD_COMMON_CONSTANT")  # Python 3.15 loads `None` with the last.
_FUNCTIONS = ("check", "sizes")
_ATTRIBUTES = frozenset((*_FUNCTIONS, "variable"))
_USES = {
    id(assertions.check): Use.CHECK,
    id(assertions.sizes): Use.SIZES,
    id(assertions.is_instance): Use.SIZES,
    id(assertions.check_variable): Use.VARIABLES,
}


def prepare_body(function: Any, declares_arrays: Callable[[], bool]) -> list[Use]:
    """Return what a function uses. If that may be jaxtyping's `isinstance`, point the name at ours.

    A name that cannot be resolved yet counts only in a function that `declares_arrays`.
    """
    if type(function) is not FunctionType:
        return []
    code, scope = function.__code__, function.__globals__
    names = _names_in(code)
    values = _values_of(names, function)
    uses = [_USES[address] for address in _USES.keys() & map(id, values)]
    if _calls_isinstance(names, scope):
        if _mentions_jaxtyping(names, values):
            _redirect(function)
            uses.append(Use.SIZES)
        elif declares_arrays() and not all(_is_ordinary(path, function) for path in _tested(code)):
            _redirect(function)
            uses.append(Use.PERHAPS)
    for name in _FUNCTIONS:
        if name in names and name not in scope and declares_arrays() and name in _globals_in(code):
            uses.append(Use.PERHAPS)
    return uses


def _values_of(names: set[str], function: FunctionType) -> list[Any]:
    """Return what the names in a body stand for, as far as that is known before it runs."""
    scope = function.__globals__
    values = [*map(scope.get, names)]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):  # It is still empty.
            values.append(cell.cell_contents)
    if "neuraltypes" in names:  # The body imports it.
        values.append(sys.modules["neuraltypes"])
    if attributes := names & _ATTRIBUTES:
        values += [vars(each).get(name) for each in values if type(each) is ModuleType for name in attributes]
    return values


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if type(each) is CodeType and each.co_name != "__annotate__"]


def _names_in(code: CodeType) -> set[str]:
    """Return the globals and attributes that the code, or any code inside it, mentions."""
    names = set(code.co_names)
    if CodeType in map(type, code.co_consts):
        names.update(*map(_names_in, _inner(code)))
    return names


# Disassembling is slow, and an inner function is decorated each time that its `def` runs.
@functools.lru_cache(maxsize=256)
def _globals_in(code: CodeType) -> frozenset[str]:
    own = (each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return frozenset(own).union(*map(_globals_in, _inner(code)))


# `isinstance(x, Float[...])` is redirected to our checker. jaxtyping's own would read the sizes from its own
# stack, where it might find those of another call, and Dynamo cannot trace it.


def _calls_isinstance(names: set[str], scope: dict[str, Any]) -> bool:
    """Tell whether a body may pass jaxtyping's types to `isinstance`, and does not use `jaxtyped` itself."""
    has_jaxtyping = "jaxtyping" in names or "jaxtyping" in sys.modules
    return "isinstance" in names and has_jaxtyping and "isinstance" not in scope and "jaxtyped" not in names


def _mentions_jaxtyping(names: set[str], values: list[Any]) -> bool:
    # Names count too, since many packages have a `Float` of their own that fills in the array class.
    exported = getattr(sys.modules.get("jaxtyping"), "__dict__", {})
    return "jaxtyping" in names or any(map(jaxtyping_parts, [*values, *map(exported.get, names)]))


@functools.lru_cache(maxsize=256)
def _tested(code: CodeType) -> list[list[str]]:
    """Return the dotted name of each class that `isinstance` is given, or `[[]]` if one is computed."""
    paths = [path for inner in _inner(code) for path in _tested(inner)]
    instructions = list(dis.get_instructions(code))
    for at, instruction in enumerate(instructions):
        if instruction.opname == "LOAD_GLOBAL" and instruction.argval == "isinstance":
            for each in _second_argument(instructions[at + 1 :]):
                if each.opname == "LOAD_GLOBAL":
                    paths.append([each.argval])
                elif each.opname == "LOAD_ATTR" and paths:
                    paths[-1].append(each.argval)
                elif each.opname not in _NO_CLASS and each.argrepr != "|":
                    return [[]]
    return paths


def _second_argument(instructions: list[dis.Instruction]) -> list[dis.Instruction]:
    """Return the instructions for the last argument of the call whose function has just been loaded."""
    depth = start = 0
    for at, each in enumerate(instructions):
        if depth <= 1:
            start = at
        elif depth == 2 and each.opname == "CALL" and each.arg == 2:
            return instructions[start:at]
        depth += dis.stack_effect(each.opcode, each.arg, jump=False)
    return instructions


def _is_ordinary(path: list[str], function: FunctionType) -> bool:
    """Tell whether a dotted name stands for something already, and that is not jaxtyping's."""
    value: Any = None
    for at, name in enumerate(path):
        places = [getattr(value, "__dict__", {})] if at else [function.__globals__, vars(builtins)]
        value = next((place[name] for place in places if name in place), None)
    return value is not None and not jaxtyping_parts(value)


def _redirect(function: FunctionType) -> None:
    function.__globals__[_ISINSTANCE] = assertions.is_instance
    function.__code__ = _redirected(function.__code__, function.__code__.co_filename)


@functools.lru_cache(maxsize=256)
def _redirected(code: CodeType, file: str) -> CodeType:
    """Return the code with our `isinstance` in place of the builtin one. Code of two files may be equal."""
    names = code.co_names
    # One name may also serve as an attribute, as in `torch.jit.isinstance`.
    if "isinstance" in names and not any(
        each.opcode in dis.hasname and each.argval == "isinstance" and each.opname != "LOAD_GLOBAL"
        for each in dis.get_instructions(code)
    ):
        names = tuple(_ISINSTANCE if name == "isinstance" else name for name in names)
    constants = tuple(_redirected(each, file) if type(each) is CodeType else each for each in code.co_consts)
    return code.replace(co_names=names, co_consts=constants)
