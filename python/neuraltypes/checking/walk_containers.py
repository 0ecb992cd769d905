"""The part of the Python walk that goes through lists, mappings, records and unions.

Its twin is `csrc/walk_containers.cpp`.
"""

from abc import abstractmethod
from collections.abc import Mapping
from types import NoneType
from typing import Any

import torch
from torch import Tensor

from neuraltypes.checking import plan as nodes
from neuraltypes.checking.arrays import BUILTIN_COLLECTIONS, COLLECTIONS, named_part
from neuraltypes.checking.faults import Fault, Place, Problem, Visit
from neuraltypes.checking.plan import ABSENT, MAX_DEPTH, MAX_VALUES, Leaf, leaves
from neuraltypes.checking.sizes import Bindings, Sizes
from neuraltypes.torch_internals.execution_state import is_jit_tracing

MAX_SEARCHES = 256
"""How often one side of a call looks through a container again, for another arm of a union that it fits."""

_FATAL = (Problem.TOO_DEEP, Problem.TOO_MANY)
_LARGE = 10_000
"""After this many values, a walk remembers its verdicts on containers, in case it meets them again."""

type _Outputs = list[tuple[Tensor, Leaf]]


class ContainerWalk:
    """Takes each value to its leaf. In every method, `depth` counts the containers around the value."""

    def __init__(self) -> None:
        self._sizes: Sizes | None = None
        self._passed: _Outputs | None = None
        """The outputs that have passed and wait for their tags. `None` while inputs are checked."""
        self._visits: dict[Place, Visit] | None = None
        """The values that the walk has met. If this is `None`, it stops at the first fault."""
        self._unions = 0
        """How many unions are around the value."""
        self._progress = 0
        """How many arrays have fitted. If a union fails, the error is about the arm that fitted most."""

    @property
    @abstractmethod
    def sizes(self) -> Sizes: ...

    @abstractmethod
    def _leaf(self, leaf: Leaf, value: Any, place: Place, depth: int, level: int = 0) -> Fault | None: ...

    def _begin(self, *, outputs: bool) -> None:
        self._passed = [] if outputs else None
        self._budget = self._plain_budget = MAX_VALUES
        """How many more values may be looked at, in containers that declare arrays and in the others."""
        self._searches = 0
        self._misses: dict[tuple[Any, ...], tuple[Fault, Any]] = {}
        """The faults of unions. Each entry holds its value, so that no other can get that address."""
        self._costs: dict[tuple[int, ...], tuple[int, Any]] | None = None
        """How much of the budget each container that passed has used."""

    def _check(self, node: nodes.Node | None, value: Any, place: Place, depth: int) -> Fault | None:
        if node is None:
            return None
        fault = getattr(self, _CHECKS[type(node)])(node, value, place, depth)
        return fault and self._past(fault)

    def _past(self, fault: Fault) -> Fault | None:
        """Return the fault if it stops the walk, or `None` if the walk goes on past it."""
        if isinstance(fault.value, torch.fx.Proxy):  # fx's placeholder could stand for any value.
            return None
        if self._visits is None or self._unions or fault.problem in _FATAL:
            return fault
        self._note(fault)
        return None

    def _note(self, fault: Fault) -> None:
        assert self._visits is not None
        reached = type(fault.node) is Leaf or fault.problem is Problem.NO_ARM
        declared = leaves(fault.node) if reached and hasattr(fault.value, "shape") else ()
        self._visits[fault.place] = Visit(fault.place, fault.value, tuple(declared), fault)

    # Collections

    def _enter(self, node: nodes.Node, value: Any, length: int, place: Place, depth: int) -> Fault | None:
        self._budget -= length
        if depth >= MAX_DEPTH:
            return Fault(Problem.TOO_DEEP, node, value, place)
        return Fault(Problem.TOO_MANY, node, value, place) if self._budget < 0 else None

    def _enter_plain(self, value: Any, depth: int) -> bool:
        """Tell whether to look into a container for which no array is declared."""
        is_cheap = type(value) in BUILTIN_COLLECTIONS or issubclass(type(value), tuple)
        if not is_cheap or depth >= MAX_DEPTH or len(value) > self._plain_budget:
            return False
        self._plain_budget -= len(value)
        return True

    def _each(self, node: Any, value: Any, place: Place, depth: int, level: int = 0) -> Fault | None:
        """Check all the items of a `Repeated`, or of one level of the lists around a `Leaf`."""
        record = self._sizes and self._sizes.scope.record
        identity, budget = (id(value), id(node), depth, id(record)), self._budget
        if self._costs is not None and identity in self._costs:
            return self._enter(node, value, self._costs[identity][0], place, depth)
        if fault := self._enter(node, value, len(value), place, depth) or self._items(
            node, value, place, depth, level
        ):
            return fault
        if MAX_VALUES - self._budget > _LARGE:
            # A container that passed once passes again, so it is only charged for. A few shared lists can
            # have a billion paths, and this gets them to the limit without walking each path.
            self._costs = self._costs or {}
            self._costs[identity] = budget - self._budget, (value, record)
        return None

    def _items(self, node: Any, value: Any, place: Place, depth: int, level: int = 0) -> Fault | None:
        if level:
            return self._leaves(node, value, place, depth, level)
        keyed = node.keyed
        if not keyed and type(leaf := node.item) is Leaf:
            return self._leaves(leaf, value, place, depth, 0)
        for key, item in [(key, value[key]) for key in tuple(value)] if keyed else enumerate(tuple(value)):
            if keyed and node.key and not self._fits(node.key, key, place, depth + 1):
                return Fault(Problem.KEY, node, value, place, key)
            if fault := self._check(node.item, item, (*place, key), depth + 1):
                return fault
        return None

    def _leaves(self, leaf: Leaf, value: Any, place: Place, depth: int, level: int) -> Fault | None:
        check, depth = self._leaf, depth + 1
        for index, item in enumerate(tuple(value)):
            fault = check(leaf, item, place + (index,), depth, level)  # noqa: RUF005 - Faster.
            if fault and self._past(fault):
                return fault
        return None

    def _fits(self, node: nodes.Node, value: Any, place: Place, depth: int) -> bool:
        self._unions += 1
        fault = self._check(node, value, place, depth)
        self._unions -= 1
        return fault is None

    def _repeated(self, node: nodes.Repeated, value: Any, place: Place, depth: int) -> Fault | None:
        if not isinstance(value, node.cls):
            return Fault(Problem.CLASS, node, value, place)
        if node.plain:
            return self._items(node, value, place, depth) if self._enter_plain(value, depth) else None
        if node.keyed or isinstance(value, COLLECTIONS):
            return self._each(node, value, place, depth)
        return None  # Looking into an iterator would use it up.

    # Tuples and records

    def _positional(self, node: nodes.Positional, value: Any, place: Place, depth: int) -> Fault | None:
        if not isinstance(value, node.cls):
            return Fault(Problem.CLASS, node, value, place)
        if len(value) != len(node.fields):
            return Fault(Problem.LENGTH, node, value, place)
        if node.plain and not self._enter_plain(value, depth):
            return None
        parts = zip(node.fields, value, strict=False)
        steps = ((field.step or index, field, item) for index, (field, item) in enumerate(parts))
        return self._fields(node, value, steps, place, depth)

    def _record(self, node: nodes.Record, value: Any, place: Place, depth: int) -> Fault | None:
        if not isinstance(value, Mapping if node.keyed else node.cls):
            return Fault(Problem.CLASS, node, value, place)
        if node.plain:  # No field holds an array: each refers to the record itself, or is unresolved.
            return None
        if node.keyed:
            steps = ((field.name, field, named_part(value, field.name)) for field in node.fields)
        else:
            steps = ((field.step, field, getattr(value, field.name, ABSENT)) for field in node.fields)
        return self._fields(node, value, steps, place, depth)

    def _fields(
        self, node: nodes.Positional | nodes.Record, value: Any, steps: Any, place: Place, depth: int
    ) -> Fault | None:
        if not node.plain and (fault := self._enter(node, value, len(node.fields), place, depth)):
            return fault
        if scoped := nodes.is_record(node):
            self.sizes.enter(value, node.shared)
        fault = None
        for step, field, item in steps:
            if item is not ABSENT:
                fault = self._check(field.node, item, (*place, step), depth + 1)
            elif field.required:
                fault = self._past(Fault(Problem.MISSING, field.node, item, (*place, step)))
            if fault:
                break
        late = self.sizes.leave() if scoped else None
        return fault or late

    # Unions

    def _choice(self, node: nodes.Choice, value: Any, place: Place, depth: int) -> Fault | None:
        if node.unless_none and self._visits is None:
            return None if value is None else self._check(node.unless_none, value, place, depth)
        spent = 2 * MAX_VALUES - self._budget - self._plain_budget
        if spent <= _LARGE or isinstance(value, Tensor):
            return self._try_arms(node, value, place, depth)
        # Each arm of an outer union may reach this value again, which would double the work at every level.
        key = node, id(value), depth, self.sizes.state()
        if key in self._misses:
            return self._misses[key][0]
        if fault := self._try_arms(node, value, place, depth):
            self._misses[key] = fault, value
        return fault

    def _try_arms(self, node: nodes.Choice, value: Any, place: Place, depth: int) -> Fault | None:
        """Try the arms in turn. After one fits, try the others only if that could change the outcome."""
        sizes, before, passed, visits = self.sizes, self.sizes.options, self._passed, self._visits
        fits: list[tuple[list[Bindings], Any, Any]] = []
        misses: list[tuple[int, Fault]] = []
        self._unions += 1
        for arm in node.arms:
            if fits and type(arm) is not Leaf and type(arm) is not nodes.Instance:
                self._searches += 1
                if self._searches > MAX_SEARCHES:  # Give up, and keep no sizes or tags.
                    fits.append((before, [], {}))
                    break
            sizes.branch(before)
            self._passed, self._visits = None if passed is None else [], None if visits is None else {}
            budget, progress = self._budget, self._progress
            fault = self._check(arm, value, place, depth)
            if fits:
                self._budget = budget
            if fault is None:
                fits.append((sizes.options, self._passed, self._visits))
                if not node.overlaps or (
                    not self._passed and not self._visits and sizes.is_unchanged(before)
                ):
                    break
            elif fault.problem in _FATAL and not fits:
                misses = [(0, fault)]
                break
            else:
                misses.append((self._progress - progress, fault))
            self._costs = None
        self._unions -= 1
        self._passed, self._visits = passed, visits
        if not fits:
            sizes.options = before
            return _nearest(misses, place) or Fault(Problem.NO_ARM, node, value, place)
        self._join(fits)
        return None

    def _join(self, fits: list[tuple[list[Bindings], Any, Any]]) -> None:
        """Take over what the arms that fit have bound, passed and visited."""
        options, passed, visits = zip(*fits, strict=True)
        self.sizes.join([bindings for each in options for bindings in each])
        if self._passed is not None:
            self._passed += _agreed(*passed)
        if self._visits is not None:
            for visit in (visit for each in visits for visit in each.values()):
                earlier = self._visits.get(visit.place)
                self._visits[visit.place] = (
                    visit._replace(leaves=earlier.leaves + visit.leaves) if earlier else visit
                )

    # The rest

    def _instance(self, node: nodes.Instance, value: Any, place: Place, depth: int) -> Fault | None:
        if not isinstance(value, node.classes):
            # Tracers hand out a size as a symbol or, in `torch.jit.trace`, as a tensor.
            traced = isinstance(value, torch.SymInt) or (isinstance(value, Tensor) and is_jit_tracing())
            return None if traced and int in node.classes else Fault(Problem.CLASS, node, value, place)
        if node.values is not None and value not in node.values:
            return Fault(Problem.VALUE, node, value, place)
        if node.bases is not None and type in type(value).__mro__ and not issubclass(value, node.bases):  # type: ignore[arg-type]
            return Fault(Problem.VALUE, node, value, place)
        return None

    def _recursion(self, node: nodes.Recursion, value: Any, place: Place, depth: int) -> Fault | None:
        return self._check(node.target, value, place, depth)

    def _unresolved(self, node: nodes.Unresolved, value: Any, place: Place, depth: int) -> None:
        return None

    def _undeclared(self, node: nodes.Undeclared, value: Any, place: Place, depth: int) -> Fault:
        return Fault(Problem.UNDECLARED, node, value, place)


_CHECKS = {
    nodes.Leaf: "_leaf",
    nodes.Repeated: "_repeated",
    nodes.Positional: "_positional",
    nodes.Record: "_record",
    nodes.Choice: "_choice",
    nodes.Instance: "_instance",
    nodes.Recursion: "_recursion",
    nodes.Unresolved: "_unresolved",
    nodes.Undeclared: "_undeclared",
}


def _agreed(first: _Outputs, *others: _Outputs) -> _Outputs:
    """Return the outputs of the first arm that fits, less those that another arm would tag otherwise."""
    for outputs in others:
        rivals = {id(tensor): leaf.type for tensor, leaf in outputs}
        first = [
            (tensor, leaf)
            for tensor, leaf in first
            if (rival := rivals.get(id(tensor))) is not None
            and rival.elements_type == leaf.type.elements_type
            and rival.accepts(leaf.type)
        ]
    return first


def _nearest(misses: list[tuple[int, Fault]], place: Place) -> Fault | None:
    """Return the fault of the arm that came nearest to fitting, unless none stands out."""

    def nearness(miss: tuple[int, Fault]) -> tuple[bool, int, int, bool]:
        progress, fault = miss
        is_none = isinstance(fault.node, nodes.Instance) and fault.node.classes == (NoneType,)
        return len(fault.place) > len(place), progress, fault.problem.value, not is_none

    best = max(map(nearness, misses))
    nearest = [fault for progress, fault in misses if nearness((progress, fault)) == best]
    return nearest[0] if len(nearest) == 1 or best[0] else None
