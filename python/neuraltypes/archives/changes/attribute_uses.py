"""Guesses from a class's bytecode how its methods use its attributes.

That tells the tensors that are part of a model from those left over from a batch, such as an attention map
kept for a plot, which no archive may hold.
"""

import dis
import inspect
import re
from collections.abc import Iterable, Iterator
from functools import cached_property
from types import CodeType, FunctionType

from torch import nn

_FORWARD = frozenset({"forward", "__call__"})
_STEP = re.compile(r"\w+_step|on_\w+_batch_\w+|set_input")
"""The usual names of the methods that are given a batch, besides `forward`."""
_PLACEHOLDERS = {"LOAD_CONST", "LOAD_COMMON_CONSTANT", "LOAD_SMALL_INT", "BUILD_LIST", "BUILD_MAP"}
"""The instructions that end a literal, such as `None` or `[]`."""
_SHUFFLES = {"COPY", "SWAP", "UNPACK_SEQUENCE", "EXTENDED_ARG", "STORE_ATTR"}
"""What stands between a value and its assignment in `a.x = a.y = None` or `a.x, a.y = None, None`."""


class Uses:
    """Sets of attribute names. `forward` and the constructor include the methods that they call."""

    def __init__(self, cls: type) -> None:
        self._cls = cls

    @cached_property
    def read_by_forward(self) -> set[str]:
        return _names(self._forward, "LOAD_ATTR", "LOAD_CONST")  # a constant may be for `getattr`

    @cached_property
    def assigned_by_forward(self) -> set[str]:
        return _names(self._forward, "STORE_ATTR")

    @cached_property
    def assigned_by_train(self) -> set[str]:
        return _names(_reachable(self._cls, {"train"}), "STORE_ATTR")

    @cached_property
    def assigned_after_init(self) -> set[str]:
        return _names(self._methods_except({"__init__"}), "STORE_ATTR")

    def is_model_tensor(self, name: str, enclosing: Iterable[Uses]) -> bool:
        """Whether a tensor in this attribute is saved. docs/models.md has the rule as a table.

        `enclosing` is for the classes of the modules that contain this one, which may hand it a batch.
        """
        if name in self._computed:
            return name in self.read_by_forward or name not in self._written_later
        return name in self.read_by_forward and not any(
            name in _names([*each._per_batch, *self._called_by(each._per_batch)], "STORE_ATTR")
            for each in (self, *enclosing)
        )

    def may_affect_forward(self, name: str) -> bool:
        """False for what only other methods use, such as a loss that `training_step` calls."""
        return name in self.read_by_forward or not self._forward

    @cached_property
    def _forward(self) -> list[CodeType]:
        return _reachable(self._cls, _FORWARD)

    @cached_property
    def _per_batch(self) -> list[CodeType]:
        return _reachable(self._cls, {*_FORWARD, *filter(_STEP.fullmatch, dir(self._cls))})

    @cached_property
    def _computed(self) -> set[str]:
        return {name for code in _constructor(self._cls) for name in _computed_in(code)}

    @cached_property
    def _written_later(self) -> set[str]:
        # An override of `to` or `_apply` assigns a tensor only to convert it.
        later = self._methods_except({*vars(nn.Module), *(code.co_name for code in _constructor(self._cls))})
        return self.assigned_by_forward.union(*map(_written, later))

    def _called_by(self, codes: list[CodeType]) -> list[CodeType]:
        return _reachable(self._cls, {name for code in codes for name in code.co_names})

    def _methods_except(self, skipped: set[str]) -> list[CodeType]:
        codes = [code for name in set(dir(self._cls)) - skipped for code in _methods(self._cls, name)]
        for code in codes:
            codes += _inner(code)
        return codes


def _names(codes: Iterable[CodeType], *opnames: str) -> set[str]:
    steps = (step for code in codes for step in dis.get_instructions(code))
    return {step.argval for step in steps if step.opname in opnames and isinstance(step.argval, str)}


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


def _reachable(cls: type, names: Iterable[str]) -> list[CodeType]:
    """The code of these methods, of the methods and properties that they name, and of inner functions."""
    seen = set(names)
    codes = [code for name in seen for code in _methods(cls, name)]
    for code in codes:
        codes += _inner(code)
        codes += (method for name in set(code.co_names) - seen for method in _methods(cls, name))
        seen.update(code.co_names)
    return codes


def _inner(code: CodeType) -> list[CodeType]:
    return [each for each in code.co_consts if isinstance(each, CodeType)]


def _written(code: CodeType) -> set[str]:
    """The attributes that this method assigns, or changes as in `a.x[i] = y` and `a.x.copy_(y)`."""
    steps = list(dis.get_instructions(code))
    # In the source, `a.x`, `a.x[i]` and `a.x.copy_` all start at the same line and column.
    starts = {
        _start(step)
        for step in steps
        if step.opname in ("STORE_SUBSCR", "STORE_SLICE")
        or (step.opname == "LOAD_ATTR" and step.argval.endswith("_"))
    }
    return {
        step.argval
        for step in steps
        if step.opname == "STORE_ATTR" or (step.opname == "LOAD_ATTR" and _start(step) in starts)
    }


def _start(step: dis.Instruction) -> object:
    return step.positions and (step.positions.lineno, step.positions.col_offset)


def _computed_in(code: CodeType) -> Iterator[str]:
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
