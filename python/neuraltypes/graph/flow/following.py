"""The torch function mode that sees each operation, tracks its result and runs the detectors on it."""

import functools
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from neuraltypes.graph.flow.detectors import not_finite
from neuraltypes.graph.flow.detectors.alarms import Detector, Guard, Monitor, Suspicion
from neuraltypes.graph.flow.detectors.registry import DETECTORS, GUARDS
from neuraltypes.graph.flow.listeners import Listener
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import LEARNED, LOGARITHM, REWEIGHTED, Flow, Flows, sizes_of
from neuraltypes.graph.flow.tracking.known_types import Known, Origin, unknown
from neuraltypes.graph.flow.tracking.operations import Operation, name_of
from neuraltypes.graph.flow.tracking.rules import BUILT_IN, RULES
from neuraltypes.running.nests import tensors_in

UNUSUAL_CALL: tuple[type[Exception], ...] = (
    LookupError,
    AttributeError,
    ArithmeticError,
    TypeError,
    ValueError,
    RuntimeError,
)
"""What a built-in rule raises on a call that it was not written for, as with named or ragged axes.

Torch has hundreds of overloads. The result of such a call is unknown, and the program goes on.
"""
_PLAIN = frozenset({int, float, bool, str, type(None), slice, torch.dtype, torch.Size})
_NOTHING = Known(())
_MOST_SUSPICIONS = 4
_HANDLES_NAN = families.named("nan_to_num isnan isinf isfinite")
"""With these, a program cleans a loss or skips it in an evaluation. In training it may be about to abort."""
_ADDED_TRAITS = {
    **dict.fromkeys(families.LOGARITHMS, LOGARITHM),
    # Terms of a loss, such as `log(1 - p)`, are not meant to sum to 1.
    **dict.fromkeys(["log1p", "digamma"], LOGARITHM | REWEIGHTED),
}
unfollowed = torch._C.DisableTorchFunction
"""Hides the engine's own calls of torch from every mode and subclass."""


type OnOperation = Callable[[Callable[..., Any], Sequence[Any]], None]


@dataclass(frozen=True, slots=True)
class _Handling:
    """How one torch function is followed. It is worked out once for each function."""

    name: str
    is_query: bool
    """Whether it is passed on with no tracking."""
    reads: int | None
    """The number of leading arguments whose values reach the result, or `None` for all of them."""
    is_probed: bool
    is_in_place: bool
    is_loss: bool
    keeps_traits: int
    adds_traits: int
    reweights: bool
    """Whether it is arithmetic, after which a logarithm may be a term of a weighted loss."""
    guard: Guard | None
    detectors: tuple[Detector, ...]


@functools.lru_cache(maxsize=4096)
def _handling(function: Callable[..., Any]) -> _Handling:
    name, spelling = name_of(function), getattr(function, "__name__", "")
    # Kernels over lists of tensors belong to optimizers and scalers.
    is_query = name in families.QUERIES or name.startswith(("is_", "set_", "foreach_", "amp_", "fused_"))
    adds_traits = _ADDED_TRAITS.get(name, 0)
    return _Handling(
        name,
        is_query,
        reads=0 if name in families.FACTORIES else 1 if name in families.FIRST_ONLY else None,
        is_probed=name not in not_finite.UNPROBED and name not in families.FACTORIES,
        is_in_place=name == "setitem" or (spelling.endswith("_") and not spelling.endswith("__")),
        is_loss=name in families.LOSSES,
        keeps_traits=LEARNED if adds_traits or name in families.LAYERS | families.SOFTMAXES else ~0,
        adds_traits=adds_traits,
        reweights=name in families.ARITHMETIC | families.CHOICES | {"sum"},
        guard=GUARDS.get(name),
        detectors=tuple(detector for names, detector in DETECTORS if name in names),
    )


class Following(TorchFunctionMode):
    """Follows the tensors of one thread while it is on that thread's stack of modes."""

    def __init__(self, listener: Listener, on_operation: OnOperation | None = None) -> None:
        self.listener = listener
        self.monitor = monitor = Monitor(listener.alarm)
        monitor.on_order_checked = listener.order_checked
        self.flows = Flows(lambda tensor: not_finite.probe_of(tensor, None, monitor))
        self.is_active = False
        self._on_operation = on_operation
        self._losses: list[not_finite.Probe] = []

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # `torch.cond` compiles its branches, and Dynamo then traces this method too.
        if is_dynamo_compiling() or (handling := _handling(function)).is_query:
            return function(*args, **kwargs)
        if self.is_active and self._on_operation:
            self._on_operation(function, args)  # It may stop the engine.
        if not self.is_active:
            return function(*args, **kwargs)
        with unfollowed():
            operation = self._before(handling, args, kwargs)
        result = function(*args, **kwargs)
        with unfollowed():
            if isinstance(result, Tensor):
                self._after(handling, operation, result)
            elif isinstance(result, (tuple, list)):
                for position, item in enumerate(result):
                    if not isinstance(item, Tensor):
                        break
                    operation.position = position
                    self._after(handling, operation, item)
            elif handling.name == "setitem":
                self._after(handling, operation, args[0])
        return result

    def _before(self, handling: _Handling, args: Any, kwargs: Any) -> Operation:
        """Read the flows of the operands, which the call may change in place."""
        name = handling.name
        if not args:
            args = [kwargs[key] for key in ("input", "self", "data", "tensors", "query") if key in kwargs]
        tensors: list[Tensor] = []
        if handling.reads is None:
            _collect(args, tensors)
            if kwargs:
                _collect([value for key, value in kwargs.items() if key != "out"], tensors)
        elif handling.reads or name in families.NOISE_LIKE:
            _collect(args[:1], tensors)
        flows = [*map(self.flows.get, tensors)]
        operation = Operation(name, args, kwargs, tensors, flows, flows[0].shape if flows else ())
        if guard := handling.guard:
            with suppress(*UNUSUAL_CALL):  # The call itself will say what is wrong with it.
                guard(operation, self.monitor)
        elif name == "backward":
            self._losses.clear()
            for flow in flows[: 1 if isinstance(args[0], Tensor) else len(args[0])]:
                not_finite.at_loss(_unscaled(flow.probe), self.monitor, math.prod(flow.shape) == 1)
        return operation

    def _after(self, handling: _Handling, operation: Operation, result: Tensor) -> None:
        name, operands = handling.name, operation.operands
        shape = operation.result_shape = sizes_of(result)
        operation.result = result
        known = self._known(operation)
        flow = Flow(known, shape, 0, None, None, None, name)  # Keywords would double the time of this call.
        suspicions: tuple[Suspicion, ...] = ()
        if operands and handling.reads != 0:
            before = operands[0]
            if len(operands) == 1:
                traits, suspicions, flow.origin = before.traits, before.suspicions, before.origin
            else:
                before, traits = _main_operand(operands, known), 0
                for operand in operands:
                    traits |= operand.traits
                    suspicions += operand.suspicions
                flow.origin = self.listener.joined(name, before, operands)
            flow.before, flow.traits = before, traits & handling.keeps_traits | handling.adds_traits
            if traits & LOGARITHM and handling.reweights:
                flow.traits |= REWEIGHTED
        is_unchanged = flow.before and result is operation.tensors[0] and name in families.CASTS
        if handling.is_probed and not is_unchanged:
            flow.probe = not_finite.probe_of(result, operation, self.monitor)
        elif flow.before:
            flow.probe = operands[operation.position if name == "broadcast_tensors" else 0].probe
        if suspicions or handling.detectors:
            self._judge(handling, operation, flow, suspicions)
        if handling.is_loss:
            flow.origin = self.listener.loss(operation, flow) or flow.origin
            if flow.probe and not shape:
                self._losses.append(flow.probe)
        elif name in _HANDLES_NAN and (name == "nan_to_num" or not operation.tensors[0].requires_grad):
            self._losses = [probe for probe in self._losses if probe is not operands[0].probe]
        if (
            handling.is_in_place and operands and known is not operands[0].known
        ) or "out" in operation.kwargs:
            self.flows.note_write(result)
        self.flows.set(result, flow)

    def _known(self, operation: Operation) -> Known:
        rank, operands = len(operation.result_shape), operation.operands
        rule, known = RULES.get(operation.name), None
        if rule is not None and (operands or operation.name in families.FACTORIES):
            try:
                known = rule(operands[0].known if operands else _NOTHING, operation)
            except UNUSUAL_CALL:
                if rule not in BUILT_IN:
                    raise
        if known is None:
            return unknown(rank, Origin.DATA if operands else Origin.LEADING)
        return known if len(known.axes) == rank else known.with_axes(unknown(rank).axes)

    def _judge(
        self, handling: _Handling, operation: Operation, flow: Flow, earlier: Sequence[Suspicion]
    ) -> None:
        monitor = self.monitor
        found: tuple[Suspicion, ...] = ()
        try:
            for each in earlier and dict.fromkeys(earlier):
                if each.alarm and (suspicion := each.follow(operation, flow, monitor)):
                    found += (suspicion,)
            for detector in handling.detectors if operation.operands or operation.name == "rand" else ():
                if suspicion := detector(operation, flow, monitor):
                    found += (suspicion,)
        except UNUSUAL_CALL:
            return
        flow.suspicions = found[:_MOST_SUSPICIONS]  # A recurrence would gather one for each of its steps.

    def settle(self) -> None:
        """Check the losses that had no backward pass, and report the findings that were deferred."""
        losses, self._losses = self._losses, []
        with unfollowed():
            for probe in losses:
                not_finite.at_loss(probe, self.monitor)
            self.monitor.settle()

    def note_result(self, result: Any) -> None:
        """Treat the scalars that a model returns as its losses, in place of any that it computed inside."""
        with unfollowed():
            scalars = [self.flows.get(each) for _, each in tensors_in(result) if each.ndim == 0]
        if scalars:
            self._losses = [flow.probe for flow in scalars if flow.probe]


def _collect(values: Sequence[Any], tensors: list[Tensor]) -> None:
    """Add the tensors among the arguments of a torch function, also those in a list."""
    for value in values:
        if type(value) in _PLAIN:
            continue
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += [item for item in value if type(item) not in _PLAIN and isinstance(item, Tensor)]


def _main_operand(operands: list[Flow], known: Known) -> Flow:
    """Return the operand whose history the result continues, preferably the one with its meaning."""
    if known.elements is not None:
        for flow in operands:
            if flow.known.elements is known.elements:
                return flow
    for flow in operands:
        if flow.traits & LEARNED and flow.before:
            return flow
    return next((flow for flow in operands if flow.origin), operands[0])


def _unscaled(probe: not_finite.Probe | None) -> not_finite.Probe | None:
    """Return the probe of a loss before a gradient scaler multiplied it. The product may overflow."""
    if probe is None or probe.operation != "mul":
        return probe
    return probe.sources[0] if probe.sources else None
