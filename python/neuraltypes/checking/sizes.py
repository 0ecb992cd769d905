"""Binds and compares the named sizes of one call, for the Python walk. Its twin is `csrc/sizes.cpp`."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Number
from typing import Any

import torch

from neuraltypes.checking.arrays import record_part
from neuraltypes.checking.faults import Bound, Fault, Place, Problem
from neuraltypes.checking.plan import ABSENT, Leaf, Port
from neuraltypes.types.formulas import Lookup, evaluate
from neuraltypes.types.shapes import Dim

MAX_OPTIONS = 64
"""How many ways of binding a call's names are followed at once."""

type Bindings = dict[Any, Any]
"""The `Bound` of each name, under `Scope.key(name)`. Each `_Waiting` axis is stored as a key too."""


@dataclass(eq=False, repr=False, slots=True)
class Scope:
    """The names of one record value, or of the call itself if it has no `outer` scope."""

    outer: Scope | None = None
    record: Any = None
    shared: frozenset[str] = frozenset()
    """The names that belong to the outer scope."""

    def key(self, name: str) -> Any:
        """Return the name itself if it belongs to the call, or else a pair of its scope and the name."""
        if self.outer is None:
            return name
        return self.outer.key(name) if name in self.shared else (self, name)


_CALL = Scope()


@dataclass(eq=False, repr=False, slots=True)
class _Waiting:
    """An axis whose formula needs a name that is not bound yet."""

    leaf: Leaf
    value: Any
    place: Place
    scope: Scope
    dim: Dim
    size: Any


class _Unbound(Exception):
    """A name in a formula has no size yet."""


class _Unreadable(Exception):
    """A `{...}` in a formula has no value that can be read."""


class Sizes:
    """The sizes that a call has bound so far."""

    def __init__(self, argument: Callable[[str], Any], *, guard: bool = False) -> None:
        self.options: list[Bindings] = [{}]
        """Each way of binding the names that fits the call so far. Only unions lead to more than one."""
        self.scope = _CALL
        self._waits = False
        self._argument = argument
        self._guard = guard

    def known(self) -> dict[str, Any]:
        """Return the size of each of the call's names that every option agrees on."""
        return {name: bound.size for name, bound in _common(self.options).items() if type(name) is str}

    def adopt(self, bound: Mapping[str, tuple[Any, str, bool]]) -> None:
        """Start from what the C++ walk has bound: the size, port and `broadcast` of each name."""
        self.options = [
            {name: Bound(size, (Port(port, None),), grows) for name, (size, port, grows) in bound.items()}
        ]

    def match(self, leaf: Leaf, value: Any, shape: Sequence[Any], place: Place) -> Fault | None:
        """Compare a shape of the right rank with `leaf`, binding the names that are new."""
        if len(self.options) == 1:
            return self._match(self.options[0], leaf, value, shape, place)
        return self._keep_fitting(lambda bindings: self._match(bindings, leaf, value, shape, place))

    def _keep_fitting(self, check: Callable[[Bindings], Fault | None]) -> Fault | None:
        faults = [check(bindings) for bindings in self.options]
        if all(faults):
            return faults[0]
        self.options = [bindings for bindings, fault in zip(self.options, faults, strict=True) if not fault]
        return None

    # Unions

    def branch(self, options: list[Bindings]) -> None:
        """Go on from a copy of `options`, to try one arm of a union."""
        self.options = [dict(bindings) for bindings in options]

    def is_unchanged(self, options: list[Bindings]) -> bool:
        """Tell whether nothing has been bound or ruled out since `branch(options)`."""
        return len(options) == len(self.options) and all(
            len(old) == len(new) and all(new.get(key) is bound for key, bound in old.items())
            for old, new in zip(options, self.options, strict=True)
        )

    def state(self) -> Hashable:
        """Return a key for the scope and all bindings, under which a verdict can be remembered."""
        return self.scope, *(frozenset(map(_identity, bindings.items())) for bindings in self.options)

    def join(self, options: list[Bindings]) -> None:
        """Go on from the options of every arm of a union that fits.

        Past `MAX_OPTIONS`, keep only what they agree on. That bounds the search, and rejects nothing more.
        """
        if len(options) > 1:
            distinct = {frozenset(map(_identity, bindings.items())): bindings for bindings in options}
            options = list(distinct.values())
        self.options = options if len(options) <= MAX_OPTIONS else [_common(options)]

    # Scopes

    def enter(self, record: Any, shared: frozenset[str]) -> None:
        """Open the scope of a record value."""
        self.scope = Scope(self.scope, record, shared)

    def leave(self) -> Fault | None:
        """Close the scope of a record value. Its names are forgotten, unless a formula still needs them."""
        scope, fault = self.scope, self._check_waiting()
        assert scope.outer is not None
        self.scope = scope.outer
        for bindings in self.options:
            if not (self._waits and any(type(key) is _Waiting and key.scope is scope for key in bindings)):
                for key in [key for key in bindings if type(key) is tuple and key[0] is scope]:
                    del bindings[key]
        self.join(self.options)
        return fault

    def finish(self) -> Fault | None:
        """End one side of a call. A formula that still lacks a name, of an absent argument, passes."""
        if not self._waits:
            return None
        fault, self._waits = self._check_waiting(), False
        self.options = [{key: each[key] for key in each if type(key) is str} for each in self.options]
        return fault

    def _check_waiting(self) -> Fault | None:
        def check(bindings: Bindings) -> Fault | None:
            for axis in [key for key in bindings if type(key) is _Waiting]:
                del bindings[axis]
                if fault := self._match_formula(bindings, axis):
                    return fault
            return None

        return self._keep_fitting(check) if self._waits else None

    # One shape

    def _match(
        self, bindings: Bindings, leaf: Leaf, value: Any, shape: Sequence[Any], place: Place
    ) -> Fault | None:
        scope = self.scope
        for dim, axis in leaf.sized:
            size = shape[axis]
            if size is None or (dim.broadcast and not self._differ(size, 1)):
                continue
            if dim.name is None:
                if fault := self._match_formula(bindings, _Waiting(leaf, value, place, scope, dim, size)):
                    return fault
                continue
            key = dim.name if scope.outer is None else scope.key(dim.name)
            if (bound := bindings.get(key)) is None:
                bindings[key] = tuple.__new__(Bound, (size, place, False))  # Faster than `Bound(...)`.
            elif size is not bound.size and self._differ(size, bound.size):
                detail = dim, size, bound.size
                return Fault(Problem.SIZE, leaf, value, place, detail, _visible(bindings, scope))
        if leaf.variadic and leaf.variadic[0].name:
            dim, before, after = leaf.variadic
            run, key = tuple(shape[before : len(shape) - after]), scope.key(str(dim.name))
            if not any(size is None for size in run) and not self._match_run(bindings, key, dim, run, place):
                detail = dim, run, bindings[key].size
                return Fault(Problem.SIZE, leaf, value, place, detail, _visible(bindings, scope))
        return None

    def _match_formula(self, bindings: Bindings, axis: _Waiting) -> Fault | None:
        dim = axis.dim
        assert dim.formula is not None
        detail: tuple[Any, ...]
        try:
            wanted = evaluate(dim.formula, lambda operand: self._value_of(operand, bindings, axis.scope))
        except _Unreadable:
            return None
        except _Unbound:
            bindings[axis], self._waits = Bound(axis.size, axis.place), True
            return None
        except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
            problem, detail = Problem.FORMULA, (dim, repr(error))
        else:
            if not self._differ(axis.size, wanted):
                return None
            problem, detail = Problem.SIZE, (dim, axis.size, wanted)
        return Fault(problem, axis.leaf, axis.value, axis.place, detail, _visible(bindings, axis.scope))

    def _match_run(self, bindings: Bindings, key: Any, dim: Dim, run: tuple[Any, ...], place: Place) -> bool:
        """Compare a run of axes with the one that its name has. Only a run with a `#` may be broadcast."""
        old = bindings.setdefault(key, Bound(run, place, dim.broadcast))
        merged = []
        for new_size, old_size in zip_longest(reversed(run), reversed(old.size)):
            if new_size is not None and old_size is not None and not self._differ(new_size, old_size):
                merged.append(new_size)
            elif dim.broadcast and old_size is not None and self._broadcasts(new_size):
                merged.append(old_size)
            elif old.broadcast and new_size is not None and self._broadcasts(old_size):
                merged.append(new_size)
            else:
                return False
        if old.broadcast:
            bindings[key] = Bound(tuple(reversed(merged)), old.place, dim.broadcast)
        return True

    def _broadcasts(self, size: Any) -> bool:
        return size is None or not self._differ(size, 1)

    def _value_of(self, operand: str | Lookup, bindings: Bindings, scope: Scope) -> Any:
        if isinstance(operand, str):
            if (bound := bindings.get(scope.key(operand))) is None:
                raise _Unbound
            return bound.size
        number = operand.function(*(self._looked_up(name, scope) for name in operand.arguments))
        if isinstance(number, int | float | torch.SymInt | torch.SymFloat):
            return number
        if hasattr(number, "shape") and not isinstance(number, Number):
            raise _Unreadable  # To read a tensor's value would wait for its device, or break a trace.
        if not hasattr(number, "__index__"):
            raise TypeError(f"{{{operand.text}}} is a {number.__class__.__name__}, not a number")
        return number.__index__()

    def _looked_up(self, name: str, scope: Scope) -> Any:
        """In a record, a `{...}` reads the record's own field, as it does when the record is built."""
        if scope.outer is not None and (part := record_part(scope.record, name)) is not ABSENT:
            return part
        if (argument := self._argument(name)) is not ABSENT:
            return argument
        raise _Unreadable if scope.outer else LookupError(f"{name!r} is not an argument of this call")

    def _differ(self, first: Any, second: Any) -> bool:
        """Tell whether two sizes are known to differ. A size that depends on data is not known."""
        unequal = first != second
        if not isinstance(unequal, torch.SymBool):
            return bool(unequal)
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        if getattr(unequal.node, "hint", None) is None:
            return statically_known_true(unequal)
        if not self._guard:  # A guard would tie together an export's independent dimensions.
            return bool(unequal.node.hint)
        from neuraltypes.torch_internals.dynamo_variables import decide

        return decide(unequal)


def _visible(bindings: Bindings, scope: Scope) -> dict[str, Bound]:
    """Return the bindings that apply to a value in `scope`, by name."""
    names = {key: key[1] if type(key) is tuple else key for key in bindings if type(key) is not _Waiting}
    return {name: bindings[key] for key, name in names.items() if scope.key(name) == key}


def _identity(binding: tuple[Any, Bound]) -> Any:
    """Return something to compare a binding by. To compare a symbolic size itself would add a guard."""
    key, (size, _, broadcast) = binding
    return key, str(size), broadcast


def _common(options: list[Bindings]) -> Bindings:
    first, *others = options
    return {
        key: bound
        for key, bound in first.items()
        if all(key in other and _identity((key, other[key])) == _identity((key, bound)) for other in others)
    }
