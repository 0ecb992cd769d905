"""The Python walk: the reference for what passes. Its twin, `csrc/walk.cpp`, must never pass more."""

import reprlib
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from types import NoneType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from neuraltypes.checking import plan as nodes
from neuraltypes.checking import switches
from neuraltypes.checking.arrays import COLLECTIONS, holds_array, named_part, shape_of
from neuraltypes.checking.faults import Fault, Problem
from neuraltypes.checking.plan import ABSENT, MAX_DEPTH, MAX_VALUES, Leaf, Plan, Port
from neuraltypes.checking.sizes import Sizes
from neuraltypes.checking.tags import KEY, Tag, accepts, clock, live_type, tag_output
from neuraltypes.torch_internals.version_counters import stamp

_FATAL = (Problem.TOO_DEEP, Problem.TOO_MANY)
_LARGE = 10_000


class Walk:
    """The check of one call. `check_inputs` and `check_outputs` return the first fault, or `None`."""

    guard = False
    """Whether comparing symbolic sizes may add guards."""
    _sizes: Sizes | None = None
    _budget = MAX_VALUES
    _costs: dict[tuple[int, int, int], tuple[int, Any]] | None = None
    _passed: list[tuple[Tensor, Leaf]] | None = None

    def __init__(self, plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        self.plan = plan
        self.args = args
        self.kwargs = kwargs
        self.seen: dict[int, int] = {}
        """The stamp of each tensor that came in, by address. Holding the tensors would keep them alive."""
        self._watched: list[Any] = []
        self.started = clock[0]

    @property
    def sizes(self) -> Sizes:
        if self._sizes is None:
            plan, args, kwargs = self.plan, self.args, self.kwargs
            self._sizes = Sizes(lambda name: _argument(plan.by_name[name], args, kwargs), guard=self.guard)
        return self._sizes

    def check_inputs(self) -> Fault | None:
        fault = self._inputs()
        if fault is None and self._sizes is not None and self._sizes.postponed:
            self._budget, self._costs = MAX_VALUES, None
            fault = self._inputs()
        return fault

    def check_outputs(self, result: Any) -> Fault | None:
        """Also tags the outputs, if all of them pass."""
        if self._sizes is not None:
            self._sizes.postponed = False
        fault = self._outputs(result)
        if fault is None and self._sizes is not None and self._sizes.postponed:
            fault = self._outputs(result)
        if fault is None:
            older = clock[0] == self.started
            for tensor, leaf in self._passed or ():
                tag_output(tensor, stamp(tensor), leaf.type, self.seen, older)
        return fault

    # Ports

    def _inputs(self) -> Fault | None:
        plan, args, kwargs = self.plan, self.args, self.kwargs
        for port in plan.inputs:
            value = args[port.position] if port.position < len(args) else kwargs.get(port.name, ABSENT)
            if value is not ABSENT:
                if value is not port.default and (fault := self._port(port, value)):
                    return fault
            elif port.required:
                return Fault(Problem.MISSING, port.node, value, port=port)
        if more := plan.more_positional:
            for index, value in enumerate(args[more.position :]):
                if fault := self._port(more, value):
                    return fault.inside(f"[{index}]")
        if more := plan.more_keywords:
            for name, value in kwargs.items():
                if name not in plan.by_name and (fault := self._port(more, value)):
                    fault.port = Port(name, more.node)
                    return fault
        return None

    def _outputs(self, result: Any) -> Fault | None:
        self._budget, self._costs, self._passed = MAX_VALUES, None, []
        plan = self.plan
        ports = plan.outputs or ()
        values: Sequence[Any] = (result,)
        if not plan.unpack or isinstance(result, Tensor):
            pass
        elif isinstance(result, (tuple, list)):
            boxed = result.__class__ is tuple and len(result) == 1 and isinstance(result[0], (tuple, list))
            if boxed or not plan.lone_container:
                values = result
        elif isinstance(result, torch.fx.Proxy) or (result is None and not ports):
            return None
        else:
            values = _by_name(ports, result) or values
        if not plan.required_outputs <= len(values) <= len(ports):
            return Fault(Problem.OUTPUT_COUNT, None, result, len(values))
        for port, value in zip(ports, values, strict=False):
            if value is not ABSENT and (fault := self._port(port, value)):
                return fault
        return None

    def _port(self, port: Port, value: Any) -> Fault | None:
        node = port.node
        if node is None:
            if self._passed is None and isinstance(value, Tensor):
                self.seen[id(value)] = stamp(value)
            return None
        self._port_name = port.name
        fault = self._leaf(node, value, 0) if type(node) is Leaf else self._check(node, value, 0)
        if fault is None or isinstance(fault.value, torch.fx.Proxy):  # It could stand for anything.
            return None
        fault.port = port
        return fault

    # Arrays

    def _leaf(self, leaf: Leaf, value: Any, depth: int, level: int = 0) -> Fault | None:
        """`depth` counts all the containers around `value`, and `level` those that belong to `leaf`."""
        declared = leaf.type
        is_tensor = isinstance(value, Tensor)
        if not is_tensor:
            if value is None and declared.optional and (level == 0 or declared.strict):
                return None
            if isinstance(value, (list, tuple)) and (
                level < leaf.depth or leaf.any_depth or not declared.strict
            ):
                return self._each(leaf, value, None, depth, level + 1)
        if level != leaf.depth and not leaf.any_depth and (level or declared.strict):
            return Fault(Problem.DEPTH, leaf, value, level)
        if leaf.cls is not None and not isinstance(value, leaf.cls):
            return Fault(Problem.CLASS, leaf, value)

        if declared.dims is None:
            pass
        elif type(value) is Tensor and not (declared.strict or leaf.sized):
            if leaf.rank is not None and value.ndim != leaf.rank:
                return Fault(Problem.RANK, leaf, value)
        elif is_lazy(value):
            return None
        elif fault := self._shape_and_dtype(leaf, value):
            return fault
        if not is_tensor:
            return None

        if self._passed is not None:
            if leaf.tags and not leaf.ambiguous:
                self._passed.append((value, leaf))
            return None
        if self.plan.output_tags:
            self.seen[id(value)] = stamp(value)
            if depth:  # The function may drop it from its container, and an output then get its address.
                self._watched.append(weakref.ref(value, partial(self.seen.pop, id(value))))
        tag = value.__dict__.get(KEY)
        if type(tag) is Tag and tag.neural_type is not declared and leaf.tags and switches.semantic_checks.on:
            actual = live_type(value)
            if actual is not None and not accepts(declared, actual):
                return Fault(Problem.TAG, leaf, value, actual)
        return None

    def _shape_and_dtype(self, leaf: Leaf, value: Any) -> Fault | None:
        declared, shape = leaf.type, shape_of(value)
        if shape is None or (declared.strict and not hasattr(value, "dtype")):
            return Fault(Problem.CLASS, leaf, value) if declared.strict else None
        if len(shape) < len(leaf.axes) or (leaf.rank is not None and len(shape) != leaf.rank):
            return Fault(Problem.RANK, leaf, value)
        if declared.dtypes is not None and value.dtype not in declared.dtypes:
            return Fault(Problem.DTYPE, leaf, value)
        if leaf.sized or leaf.variadic:
            return self.sizes.match(leaf, value, shape, self._port_name)
        return None

    # Containers

    def _enter(self, node: nodes.Node, value: Any, length: int, depth: int) -> Fault | None:
        self._budget -= length
        if depth >= MAX_DEPTH:
            return Fault(Problem.TOO_DEEP, node, value)
        return Fault(Problem.TOO_MANY, node, value) if self._budget < 0 else None

    def _each(
        self, node: Any, value: Any, keys: Iterable[Any] | None, depth: int, level: int = 0
    ) -> Fault | None:
        """Check all the items of a `Repeated`, or of one level of the lists around a `Leaf`."""
        identity, budget = (id(value), id(node), depth), self._budget
        if self._costs is not None and identity in self._costs:
            return self._enter(node, value, self._costs[identity][0], depth)
        if fault := self._enter(node, value, len(value), depth):
            return fault
        items = enumerate(tuple(value)) if keys is None else [(key, value[key]) for key in keys]
        for key, item in items:
            if level:
                fault = self._leaf(node, item, depth + 1, level)
            else:
                fault = self._check(node.item, item, depth + 1)
            if fault:
                return fault.inside(f"[{_key_text(key)}]")
        if MAX_VALUES - self._budget > _LARGE:
            # A container that passed once passes again. Charging for it without walking it gets a small
            # nest with a billion paths refused at once.
            self._costs = self._costs or {}
            self._costs[identity] = budget - self._budget, value
        return None

    def _check(self, node: nodes.Node | None, value: Any, depth: int) -> Fault | None:
        fault: Fault | None = None if node is None else getattr(self, _CHECKS[type(node)])(node, value, depth)
        return fault

    def _repeated(self, node: nodes.Repeated, value: Any, depth: int) -> Fault | None:
        if not isinstance(value, node.cls):
            return Fault(Problem.CLASS, node, value)
        if node.keyed or isinstance(value, COLLECTIONS):
            return self._each(node, value, value if node.keyed else None, depth)
        return None  # Looking into an iterator would use it up.

    def _positional(self, node: nodes.Positional, value: Any, depth: int) -> Fault | None:
        if not isinstance(value, node.cls):
            return Fault(Problem.CLASS, node, value)
        if len(value) != len(node.fields):
            return Fault(Problem.LENGTH, node, value)
        if fault := self._enter(node, value, len(node.fields), depth):
            return fault
        for index, (field, item) in enumerate(zip(node.fields, value, strict=False)):
            if fault := self._check(field.node, item, depth + 1):
                return fault.inside(f".{field.name}" if field.name else f"[{index}]")
        return None

    def _record(self, node: nodes.Record, value: Any, depth: int) -> Fault | None:
        if not isinstance(value, Mapping if node.keyed else node.cls):
            return Fault(Problem.CLASS, node, value)
        if fault := self._enter(node, value, len(node.fields), depth):
            return fault
        outer = self._port_name
        for field in node.fields:
            self._port_name = f"{outer}.{field.name}"
            item = named_part(value, field.name) if node.keyed else getattr(value, field.name, ABSENT)
            if item is not ABSENT:
                fault = self._check(field.node, item, depth + 1)
            elif field.required:
                fault = Fault(Problem.MISSING, field.node, item)
            if fault:
                fault.inside(f"[{field.name!r}]" if node.keyed else f".{field.name}")
                break
        self._port_name = outer
        return fault

    def _choice(self, node: nodes.Choice, value: Any, depth: int) -> Fault | None:
        bound, passed = self.sizes.bound, len(self._passed or ())
        near_misses, others = [], []
        for arm in node.arms:
            self.sizes.bound = dict(bound)
            fault = self._check(arm, value, depth)
            if fault is None or fault.problem in _FATAL:
                return fault
            self._costs = None
            if self._passed:
                del self._passed[passed:]
            if fault.path or fault.problem is not Problem.CLASS:
                near_misses.append(fault)
            elif not (isinstance(arm, nodes.Instance) and arm.classes == (NoneType,)):
                others.append(fault)
        self.sizes.bound = bound
        likely = near_misses or others
        return likely[0] if len(likely) == 1 else Fault(Problem.NO_ARM, node, value)

    def _instance(self, node: nodes.Instance, value: Any, depth: int) -> Fault | None:
        return None if isinstance(value, node.classes) else Fault(Problem.CLASS, node, value)

    def _recursion(self, node: nodes.Recursion, value: Any, depth: int) -> Fault | None:
        return self._check(node.target, value, depth)

    def _unresolved(self, node: nodes.Unresolved, value: Any, depth: int) -> Fault | None:
        return Fault(Problem.UNRESOLVED, node, value) if holds_array(value) else None

    def _undeclared(self, node: nodes.Undeclared, value: Any, depth: int) -> Fault | None:
        return Fault(Problem.UNDECLARED, node, value)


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


def _key_text(key: Any) -> str:
    """Any other key could be a tensor, or have a `repr` that is slow or fails."""
    return reprlib.repr(key) if isinstance(key, int | str) else f"<{key.__class__.__name__}>"


def _argument(port: Port, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return args[port.position] if port.position < len(args) else kwargs.get(port.name, port.default)


def _by_name(ports: Sequence[Port], result: Any) -> list[Any] | None:
    """Return a value for each port if `result` is a mapping or dataclass that has their names."""
    values = [named_part(result, port.name) for port in ports]
    missing = [port for port, value in zip(ports, values, strict=True) if value is ABSENT]
    return None if len(missing) == len(ports) or any(port.required for port in missing) else values
