"""Binds and compares the named sizes of one call, for the Python walk. Its twin is `csrc/sizes.cpp`."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from numbers import Number
from typing import Any, NamedTuple

import torch

from neuraltypes.checking.faults import Fault, Problem
from neuraltypes.checking.plan import Leaf
from neuraltypes.types.formulas import Lookup, evaluate
from neuraltypes.types.shapes import Dim


class Bound(NamedTuple):
    size: Any
    """A number, or a tuple of them for a variadic name."""
    port: str
    """The port that bound it."""
    broadcast: bool = False
    """Whether a variadic name may still grow by broadcasting."""


class _Unbound(Exception):
    pass


class Sizes:
    """The sizes that a call has bound so far."""

    def __init__(self, argument: Callable[[str], Any], *, guard: bool = False) -> None:
        self.bound: dict[str, Bound] = {}
        self.postponed = False
        """Whether a formula was passed over because one of its names was not bound yet."""
        self._argument = argument
        self._guard = guard

    def match(self, leaf: Leaf, value: Any, shape: Sequence[Any], port: str) -> Fault | None:
        """Compare a shape of the right rank with `leaf`, binding the names that are new."""
        for dim, axis in leaf.sized:
            size = shape[axis]
            if size is None or (dim.broadcast and not self._differ(size, 1)):
                continue
            if dim.name is not None:
                if dim.name not in self.bound:
                    self.bound[dim.name] = Bound(size, port)
                    continue
                wanted = self.bound[dim.name].size
            else:
                assert dim.formula is not None
                try:
                    wanted = evaluate(dim.formula, self._value_of)
                except _Unbound:
                    self.postponed = True
                    continue
                except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
                    return self._fault(Problem.FORMULA, leaf, value, (dim, repr(error)))
            if self._differ(size, wanted, fixed=isinstance(dim.formula, int | Lookup)):
                return self._fault(Problem.SIZE, leaf, value, (dim, size, wanted))
        if leaf.variadic and leaf.variadic[0].name:
            dim, before, after = leaf.variadic
            run = tuple(shape[before : len(shape) - after])
            if not any(size is None for size in run) and not self._match_run(dim, run, port):
                return self._fault(Problem.SIZE, leaf, value, (dim, run, self.bound[str(dim.name)].size))
        return None

    def _fault(self, problem: Problem, leaf: Leaf, value: Any, detail: Any) -> Fault:
        return Fault(problem, leaf, value, detail, sizes=dict(self.bound))

    def _match_run(self, dim: Dim, run: tuple[Any, ...], port: str) -> bool:
        """Broadcast the two runs together. Each must equal the outcome unless it has a `#`."""
        name = str(dim.name)
        old = self.bound.setdefault(name, Bound(run, port, dim.broadcast))
        merged = []
        for new_size, old_size in zip_longest(reversed(run), reversed(old.size)):
            if new_size is not None and old_size is not None and not self._differ(new_size, old_size):
                merged.append(new_size)
            elif dim.broadcast and old_size is not None and self._stretches(new_size):
                merged.append(old_size)
            elif old.broadcast and new_size is not None and self._stretches(old_size):
                merged.append(new_size)
            else:
                return False
        if old.broadcast:
            self.bound[name] = Bound(tuple(reversed(merged)), old.port, dim.broadcast)
        return True

    def _stretches(self, size: Any) -> bool:
        return size is None or not self._differ(size, 1)

    def _value_of(self, operand: str | Lookup) -> Any:
        if isinstance(operand, str):
            if operand not in self.bound:
                raise _Unbound
            return self.bound[operand].size
        number = operand.function(*map(self._argument, operand.arguments))
        if isinstance(number, int | float | torch.SymInt | torch.SymFloat):
            return number
        if hasattr(number, "shape") and not isinstance(number, Number):
            raise _Unbound  # To read a tensor's value would wait for its device, or break a trace.
        if not hasattr(number, "__index__"):
            raise TypeError(f"{{{operand.text}}} is a {number.__class__.__name__}, not a number")
        return number.__index__()

    def _differ(self, first: Any, second: Any, *, fixed: bool = False) -> bool:
        """Tell whether two sizes are known to differ. A size that depends on data is not known."""
        unequal = first != second
        if not isinstance(unequal, torch.SymBool):
            return bool(unequal)
        from torch.fx.experimental.symbolic_shapes import statically_known_true

        if getattr(unequal.node, "hint", None) is None:
            return statically_known_true(unequal)
        # A compiled graph needs a guard, to be traced again for sizes that break the rule. But a guard
        # would tie together an export's independent dimensions, or pin a dynamic size to a static one.
        both = isinstance(first, torch.SymInt) and isinstance(second, torch.SymInt)
        return bool(unequal if self._guard and (both or fixed) else unequal.node.hint)
