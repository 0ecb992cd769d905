"""Reads `input_types` and `output_types`, and spares the properties that cannot change."""

import builtins
import dis
import inspect
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum
from types import CodeType, ModuleType
from typing import Any

import torch

from neuraltypes.checking.plan import ABSENT, MAX_DEPTH
from neuraltypes.torch_internals.dynamo_frames import never_compiled, not_compiled_itself
from neuraltypes.types.exceptions import NeuralTypeError
from neuraltypes.types.interning import Interned, is_pure
from neuraltypes.types.neural_type import NeuralType
from neuraltypes.types.strict import spec

type Declared = tuple[tuple[str, NeuralType, int], ...]
"""A dict of types, frozen: the name, the type and the depth of lists of each port."""

GETTER = "_neuraltypes_getter"
"""The attribute of a property's function that holds its `Getter`, which so lives exactly as long."""

_PURE = (dict, list, tuple, range, len, zip, enumerate, reversed, str, int, OrderedDict, spec)
_ATOMS = (str, int, float, type(None), Enum, Interned, torch.dtype)
_DICT_METHODS = ("copy", "items", "pop", "update")
_VARIABLE_STEPS = {*dis.haslocal, *dis.hasfree}
_IMPURE_STEPS = ("IMPORT_", "STORE_GLOBAL", "DELETE_GLOBAL", "STORE_ATTR", "LOAD_NAME", "LOAD_BUILD_CLASS")


@dataclass(frozen=True, slots=True, eq=False)
class Getter:
    """What the code of a property proves. `csrc/plans.cpp` reads the first three fields."""

    code: CodeType | None = None
    constant: bool = False
    globals: tuple[tuple[str, Any], ...] = ()
    """The user's globals that it reads. The proof holds while each name has this very value."""
    types: Any = None
    """What it returns, if it is constant. Nobody else has this dict."""

    def __reduce__(self) -> tuple[Any, ...]:
        return Getter, ()  # The proof is about this process.


def freeze(types: Any) -> Declared | None:
    """Return a dict of types in its hashable form, or raise `NeuralTypeError` if it is not one."""
    if types is None:
        return None
    if not isinstance(types, Mapping):
        raise NeuralTypeError(
            f"input_types and output_types must be a dict of ports or None, not a {type(types).__name__}"
        )
    ports = []
    for name, declared in types.items():
        depth = 0
        while isinstance(declared, (list, tuple)) and len(declared) == 1 and depth < MAX_DEPTH:
            declared, depth = declared[0], depth + 1
        if not isinstance(declared, NeuralType) or not isinstance(name, str):
            cls = type(declared)
            raise NeuralTypeError(
                f"port {name!r} must be a NeuralType from neuraltypes, or a list of exactly one, "
                f"not this {cls.__module__}.{cls.__qualname__}"
            )
        ports.append((name, declared, depth))
    return tuple(ports)


def read_declaration(cls: type, name: str, instance: Any, get: Callable[[Any, str], Any] = getattr) -> Any:
    """Return the attribute `name`, or its `Getter` if it is a property whose code proves it constant."""
    descriptor = getattr(cls, name, None)
    if type(descriptor) is not property:
        return get(instance, name)
    function: Any = descriptor.fget
    getter: Getter | None = getattr(function, GETTER, None)
    if (
        getter is None
        or getter.code is not function.__code__
        or (getter.globals and _has_new_globals(getter, function.__globals__))
    ):
        getter = examine(function, instance)
    return getter if getter.constant else get(instance, name)


def _has_new_globals(getter: Getter, scope: dict[str, Any]) -> bool:
    return any(scope.get(name, ABSENT) is not value for name, value in getter.globals)


@never_compiled
def examine(function: Any, instance: Any) -> Getter:
    """Work out the `Getter` of a property's function, and store it there."""
    if not inspect.isfunction(function):
        return Getter()
    not_compiled_itself(function)  # Between two graphs, Dynamo would compile the property as a third.
    code, used = function.__code__, dict[str, Any]()
    # A global that has changed once will change again, and examining costs more than calling.
    changed = getattr(function, GETTER, Getter()).code is code
    plain = code.co_argcount == 1 and not (code.co_kwonlyargcount or code.co_freevars)
    if plain and not changed and _is_constant(code, code.co_varnames[0], function.__globals__, used):
        getter = Getter(code, True, tuple(used.items()), function(instance))
    else:
        getter = Getter(code)
    setattr(function, GETTER, getter)
    return getter


def _is_constant(code: CodeType, receiver: str, scope: dict[str, Any], used: dict[str, Any]) -> bool:
    """Tell whether `code` can reach nothing that changes, except the globals that it adds to `used`."""
    loaded = ABSENT
    for step in dis.get_instructions(code):
        previous, loaded = loaded, ABSENT
        if step.opname == "LOAD_GLOBAL":
            loaded = scope.get(step.argval, vars(builtins).get(step.argval, ABSENT))
            if step.argval in scope and not _is_ours(step.argval, loaded):
                used[step.argval] = loaded
            if not _is_fixed(loaded):
                return False
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and step.argval not in _DICT_METHODS:
            namespace = isinstance(previous, ModuleType | type(Enum))
            loaded = getattr(previous, step.argval, ABSENT) if namespace else ABSENT
            if not _is_fixed(loaded):
                return False
        elif step.opname.startswith(_IMPURE_STEPS) or (
            step.opcode in _VARIABLE_STEPS and receiver in _names(step)
        ):
            return False
    nested = (constant for constant in code.co_consts if isinstance(constant, CodeType))
    return all(_is_constant(inner, receiver, scope, used) for inner in nested)


def _names(step: dis.Instruction) -> tuple[str, ...]:
    return step.argval if isinstance(step.argval, tuple) else (step.argval,)  # Some steps take two.


def _is_ours(name: str, value: Any) -> bool:
    """A name such as `LogitsType` that has its namesake from this package is taken to keep it."""
    return getattr(value, "__name__", None) == name and (
        getattr(value, "__module__", name).partition(".")[0] in ("neuraltypes", "torch")
    )


def _is_fixed(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_fixed, value))
    if isinstance(value, ModuleType):
        return value is torch or value.__name__ == "neuraltypes"
    if isinstance(value, type) and issubclass(value, Interned | Enum):
        return issubclass(value, Enum) or is_pure(value)
    return isinstance(value, _ATOMS) or any(value is pure for pure in _PURE)
