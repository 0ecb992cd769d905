"""The Python walk: the reference for what passes. Its twin, `csrc/walk.cpp`, must never pass more."""

import sys
import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from neuraltypes.checking import switches
from neuraltypes.checking.arrays import named_part, shape_of
from neuraltypes.checking.checksums import Checksum, checksum_of
from neuraltypes.checking.faults import Fault, Place, Problem, Visit
from neuraltypes.checking.plan import ABSENT, Leaf, Node, Plan, Port
from neuraltypes.checking.sizes import Sizes
from neuraltypes.checking.tags import KEY, Tag, clock, rejected_type, tag_outputs
from neuraltypes.checking.walk_containers import ContainerWalk
from neuraltypes.torch_internals.version_counters import UNKNOWN, stamp


class Walk(ContainerWalk):
    """The check of one call.

    `check_inputs` and `check_outputs` return the first fault, or `None`. `visit_inputs` and `visit_outputs`
    carry on past a fault, and list every value that reaches a leaf.

    Args:
        plan: What is declared about the call.
        args: Its positional arguments, the instance included.
        kwargs: Its keyword arguments.
        guard: Whether comparing symbolic sizes may add guards.
    """

    # A walk under `torch.compile` replaces these three.
    semantic_checks = switches.semantic_checks
    """The switch for comparing tags. Traced code changes the real one only after its graph has run."""
    before_input: Callable[[Tensor, Leaf], None] | None = None
    """Called with an input tensor and its leaf, just before the tensor's tag is compared."""
    after_output: Callable[[Tensor, Leaf], None] | None = None
    """Called with an output tensor and its leaf, once all the outputs have their tags."""

    def __init__(
        self, plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any], *, guard: bool = False
    ) -> None:
        super().__init__()
        self.plan = plan
        self.args = args
        self.kwargs = kwargs
        self.guard = guard
        self.seen: dict[int, int] = {}
        """The stamp of each tensor that came in, by address. Holding the tensors would keep them alive."""
        self.started = clock[0]
        """The tags' clock when the call began."""
        self._uses_tags = True
        self._weak_references: list[Any] = []
        self._input_checksums: dict[int, Checksum | None] = {}

    @property
    def sizes(self) -> Sizes:
        if self._sizes is None:
            self._sizes = Sizes(partial(_argument, self.plan, self.args, self.kwargs), guard=self.guard)
        return self._sizes

    def check_inputs(self) -> Fault | None:
        """Check the arguments, and bind their sizes."""
        self._begin(outputs=False)
        return self._end(self._inputs(), self.plan)

    def check_outputs(self, result: Any) -> Fault | None:
        """Check the result, and tag the outputs if all of them pass."""
        self._begin(outputs=True)
        fault = self._end(self._outputs(result), self.plan)
        if fault and fault.problem is Problem.SIZE:
            self._locate_binders(fault)
        return fault

    def check_value(self, extra: Plan, value: Any) -> Fault | None:
        """Check one more value against the call's sizes. `extra` comes from `value_plan`.

        If it is an input and passes, the names that it binds stay bound. If it is an output, it is tagged.
        """
        before = self.sizes.options
        self.sizes.branch(before)
        self._begin(outputs=not extra.inputs)
        (port,) = extra.outputs or extra.inputs
        seen, self.seen = self.seen, dict(self.seen)
        fault = self._end(self._port(port, value), extra)
        self.seen = seen
        if fault and fault.problem is Problem.SIZE:
            self._locate_binders(fault)
        if fault or extra.outputs:
            self.sizes.options = before
        return fault

    def suspend(self) -> None:
        """Say that other code will run before the result, so that no tag counts as made by this call."""
        self.started = sys.maxsize

    def visit_inputs(self) -> list[Visit]:
        """Return a visit for each value in the arguments, whether or not it fits."""
        return self._visit(self.check_inputs)

    def visit_outputs(self, result: Any) -> list[Visit]:
        """Return a visit for each value in the result, and tag the outputs that fit."""
        return [] if self.plan.outputs is None else self._visit(partial(self.check_outputs, result))

    def _visit(self, check: Callable[[], Fault | None]) -> list[Visit]:
        visits = self._visits = {}
        if fault := check():
            self._note(fault)
        self._visits = None
        return list(visits.values())

    # Ports

    def _end(self, fault: Fault | None, plan: Plan) -> Fault | None:
        """Finish one side of the call: check the formulas that waited for a name, and tag the outputs."""
        if self._sizes is not None and (late := self._sizes.finish()):
            fault = fault or self._past(late)
        passed, self._passed = self._passed, None
        if passed is not None and fault is None and plan.output_tags:
            outputs = [(tensor, stamp(tensor), leaf.type) for tensor, leaf in passed]
            tag_outputs(outputs, self.seen, self.started, plan.allowance, self._input_checksums)
            if self.after_output is not None:
                for tensor, leaf in passed:
                    self.after_output(tensor, leaf)
        return fault

    def _inputs(self) -> Fault | None:
        plan, args, kwargs = self.plan, self.args, self.kwargs
        for port in plan.inputs:
            value = args[port.position] if port.position < len(args) else kwargs.get(port.name, ABSENT)
            if value is not ABSENT:
                if value is not port.default and (fault := self._port(port, value)):
                    return fault
            elif port.required and (fault := self._past(Fault(Problem.MISSING, port.node, value, (port,)))):
                return fault
        if more := plan.more_positional:
            for index, value in enumerate(args[more.position :]):
                if fault := self._port(more, value, index):
                    return fault
        if more := plan.more_keywords:
            for name, value in kwargs.items():
                if name not in plan.by_name and (fault := self._port(Port(name, more.node), value)):
                    return fault
        return None

    def _outputs(self, result: Any) -> Fault | None:
        plan = self.plan
        ports, values = plan.outputs or (), _output_values(plan, result)
        if values is None:
            return None
        if not plan.required_outputs <= len(values) <= len(ports):
            return Fault(Problem.OUTPUT_COUNT, None, result, (), len(values))
        for port, value in zip(ports, values, strict=False):
            if value is not ABSENT and (fault := self._port(port, value)):
                return fault
        return None

    def _port(self, port: Port, value: Any, *steps: int) -> Fault | None:
        if type(port.node) is Leaf:
            fault = self._leaf(port.node, value, (port, *steps) if steps else (port,), 0)
            return fault and self._past(fault)
        if port.node is not None:
            return self._check(port.node, value, (port, *steps), 0)
        if self._passed is None and isinstance(value, Tensor):
            self.seen[id(value)] = stamp(value)
        return None

    def _locate_binders(self, fault: Fault) -> None:
        """The C++ walk records only the port that bound a name. Walk the inputs again to find the field."""
        again = Walk(self.plan, self.args, self.kwargs)
        again._uses_tags = False
        if any(bound.place[0].node is None for bound in fault.sizes.values()) and not again.check_inputs():
            for name, found in again.sizes.options[0].items():
                if (bound := fault.sizes.get(name)) and bound.place[0].name == found.place[0].name:
                    fault.sizes[name] = bound._replace(place=found.place)

    # Arrays

    def _leaf(self, leaf: Leaf, value: Any, place: Place, depth: int, level: int = 0) -> Fault | None:
        """`depth` counts all the containers around `value`, and `level` those that belong to `leaf`."""
        declared, is_exact = leaf.type, type(value) is Tensor
        if not is_exact:
            if value is None and declared.optional and (level == 0 or declared.strict):
                return None
            if isinstance(value, (list, tuple)) and (
                level < leaf.depth or leaf.any_depth or not declared.strict
            ):
                return self._each(leaf, value, place, depth, level + 1)
        if level != leaf.depth and not leaf.any_depth and (level or declared.strict):
            return Fault(Problem.DEPTH, leaf, value, place, level)
        if leaf.cls is not None and not isinstance(value, leaf.cls):
            return Fault(Problem.CLASS, leaf, value, place)
        if self._visits is not None:
            self._visits[place] = Visit(place, value, (leaf,))

        if declared.dims is None:
            pass
        elif is_exact and not (declared.strict or leaf.sized):
            if leaf.rank is not None and value.ndim != leaf.rank:
                return Fault(Problem.RANK, leaf, value, place)
        elif not is_exact and is_lazy(value):
            return None
        elif fault := self._shape_and_dtype(leaf, value, place):
            return fault
        self._progress += 1
        if not (self._uses_tags and (is_exact or isinstance(value, Tensor))):
            return None
        if self._passed is not None:
            if leaf.tags:
                self._passed.append((value, leaf))
            return None
        if self.plan.output_tags:
            self._remember(value, depth)
        if is_exact and self.before_input is None:  # The commonest cases need no further call.
            tag = getattr(value, KEY, None)
            if type(tag) is not Tag or tag[0] is declared:
                return None
        return self._input_tag(leaf, value, place) if leaf.tags else None

    def _shape_and_dtype(self, leaf: Leaf, value: Any, place: Place) -> Fault | None:
        declared, shape = leaf.type, shape_of(value)
        if shape is None or (type(value) is not Tensor and declared.strict and not hasattr(value, "dtype")):
            return Fault(Problem.CLASS, leaf, value, place) if declared.strict else None
        if len(shape) != leaf.rank and (leaf.rank is not None or len(shape) < len(leaf.axes)):
            return Fault(Problem.RANK, leaf, value, place)
        if declared.dtypes is not None and not _has_dtype(leaf, value.dtype):
            return Fault(Problem.DTYPE, leaf, value, place)
        if leaf.sized or leaf.variadic:
            return (self._sizes or self.sizes).match(leaf, value, shape, place)
        return None

    def _remember(self, tensor: Tensor, depth: int) -> None:
        """Note the state of an argument, to know later whether it is returned unchanged."""
        now = self.seen[id(tensor)] = stamp(tensor)
        if depth:  # If the function drops it from its container, an output may be allocated at its address.
            self._weak_references.append(weakref.ref(tensor, partial(self.seen.pop, id(tensor))))
        if now == UNKNOWN and self.plan.outputs is not None and self.plan.allowance.calls > 0:
            self._input_checksums[id(tensor)] = checksum_of(tensor)

    def _input_tag(self, leaf: Leaf, tensor: Tensor, place: Place) -> Fault | None:
        if self.before_input is not None:
            self.before_input(tensor, leaf)
        if self.semantic_checks.on and (actual := rejected_type(tensor, leaf.type)):
            return Fault(Problem.TAG, leaf, tensor, place, actual)
        return None


def _has_dtype(leaf: Leaf, dtype: Any) -> bool:
    if type(dtype) is not torch.dtype:
        return dtype in leaf.type.dtypes  # type: ignore[operator]
    if dtype not in leaf.dtype_verdicts:
        leaf.dtype_verdicts[dtype] = dtype in leaf.type.dtypes  # type: ignore[operator]
    return leaf.dtype_verdicts[dtype]


def visit_value(node: Node | None, value: Any) -> list[Visit]:
    """Return the visits of one value on its own, without reading or setting any tag."""
    walk = Walk(Plan((Port("", node, 0),), None), (value,), {})
    walk._uses_tags = False
    return walk.visit_inputs()


def share_result(plan: Plan, result: Any) -> list[tuple[Port | None, Any]]:
    """Return each part of a result with its output port, which is `None` past the last one."""
    ports = plan.outputs or ()
    return [
        (ports[index] if index < len(ports) else None, value)
        for index, value in enumerate(_output_values(plan, result) or ())
        if value is not ABSENT
    ]


def _output_values(plan: Plan, result: Any) -> Sequence[Any] | None:
    """Return the value for each output port in turn, or `None` if there is nothing to check."""
    if result is NotImplemented:  # An operator such as `__eq__` may always return it.
        return None
    if not plan.unpack or isinstance(result, Tensor):
        return (result,)
    if isinstance(result, (tuple, list)):
        # NeMo's spelling lets a function wrap its one list in a tuple, as in `return (items,)`.
        boxed = result.__class__ is tuple and len(result) == 1 and isinstance(result[0], (tuple, list))
        return result if boxed or not plan.lone_container else (result,)
    ports = plan.outputs or ()
    if isinstance(result, torch.fx.Proxy) or (result is None and not ports):
        return None
    # A mapping or record that has the ports' names is matched to them by name.
    values = [named_part(result, port.name) for port in ports]
    missing = [port for port, value in zip(ports, values, strict=True) if value is ABSENT]
    return (result,) if len(missing) == len(ports) or any(port.required for port in missing) else values


def _argument(plan: Plan, args: Sequence[Any], kwargs: Mapping[str, Any], name: str) -> Any:
    if (port := plan.by_name.get(name)) is None:
        return ABSENT
    return args[port.position] if port.position < len(args) else kwargs.get(name, port.default)
