"""Carries types through the torch functions that a forward pass calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from neuraltypes.checking.arrays import shape_of
from neuraltypes.graph.flow import conflicts
from neuraltypes.graph.flow.flows import Flow, Join
from neuraltypes.graph.flow.known_types import Known, covers, unknown
from neuraltypes.graph.flow.operations import Operation, name_of
from neuraltypes.graph.flow.recording import Arrival, Recording
from neuraltypes.graph.flow.rules import BUILT_IN, RULES, Rule, is_factor, normalised_axis
from neuraltypes.graph.flow.steps import End

# No value of any tensor reaches the results of these, and only those of the first tensor reach the next ones.
_NO_DATA = frozenset(
    ["shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_nested"]
    + [f"new_{fill}" for fill in ("empty", "zeros", "ones", "full", "tensor")]
    + [f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn")]
)
_FIRST_ONLY = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_SOFTMAXES = frozenset({"softmax", "log_softmax"})
_NEED_A_TYPE = BUILT_IN - {RULES[name] for name in _SOFTMAXES}
"""These rules make nothing out of nothing, so most tensors inside a module are spared them."""


class Following(TorchFunctionMode):
    """Gives the results of each operation their flows, and reports the misuse of a softmax or a loss."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._flows = recording.flows

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling():  # `torch.cond` compiles its branches, and any mode with them.
            return function(*args, **kwargs)
        name = name_of(function)
        rule = RULES.get(name)
        if rule is None and name in _NO_DATA:
            return function(*args, **kwargs)
        flows = self._flows.among(args[:1] if name in _FIRST_ONLY else (*args, *kwargs.values()))
        if not flows and name not in _SOFTMAXES:
            return function(*args, **kwargs)
        after = Flow(None, _origin(name, flows), flows[0] if flows else None, name)
        if name in conflicts.LOSSES:
            after.origin = self._check_loss(name, args, kwargs) or after.origin
        if rule is not None and (rule not in _NEED_A_TYPE or any(flow.known for flow in flows)):
            return self._follow(rule, after, function, args, kwargs)
        result = function(*args, **kwargs)
        for tensor in _tensors_of(args[0] if name in ("setitem", "set_data") else result):
            self._flows.set_result(tensor, after)
        return result

    def _follow(
        self, rule: Rule, lost: Flow, function: Callable[..., Any], args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        """Make a call that has a rule. `lost` is the flow that its results would have without one."""
        name, origin = str(lost.operation), lost.origin
        ordered = _subject_first(name, args, kwargs)
        subject = ordered[0] if ordered and isinstance(ordered[0], Tensor) else None
        # Both are read first, as the call may change its tensor in place.
        before, shape = (None, ()) if subject is None else (self._flows.get(subject), shape_of(subject) or ())
        result = function(*args, **kwargs)
        known = (before and before.known) or unknown(len(shape))
        for tensor in _tensors_of(result):
            operation = Operation(ordered, kwargs, shape, tensor)
            if name in _SOFTMAXES and conflicts.over_batch(known, normalised_axis(operation)):
                arrival = Arrival("input", before, shape, "meaning", conflicts.OVER_BATCH)
                origin = self._recording.operation(name, [arrival])
            after = None if subject is None else _fitted(rule(known, operation), tensor.ndim)
            self._flows.set_result(tensor, Flow(after, origin, before or lost.before, name))
        return result

    def _check_loss(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> End | None:
        ports = ("log_probs", "targets") if name == "ctc_loss" else ("input", "target")
        given = {**kwargs, **dict(zip(ports, args, strict=False))}
        predictions, targets = (
            Arrival(port, self._flows.get(given[port]), shape_of(given[port]) or ()) for port in ports
        )
        if predictions.known and (elements := predictions.known.elements):
            conflict = conflicts.at_loss(name, elements)
            if conflict or covers(conflicts.LOSSES[name][0], elements):
                predictions.checked, predictions.conflict = "meaning", conflict
        caller = self._recording.running[-1]
        if caller.kind == "typed" and not caller.steps and not predictions.conflict:
            return None  # The ports of a typed loss already show what it gets.
        return self._recording.operation(name, [predictions, targets])


def _origin(name: str, flows: list[Flow]) -> End | Join | None:
    if len(flows) == 1:
        return flows[0].origin
    origins = [*{flow.origin: None for flow in flows if flow.origin}]
    return Join(name, origins) if len(origins) > 1 else origins[0] if origins else None


def _tensors_of(result: Any) -> Sequence[Tensor]:
    if isinstance(result, Tensor):
        return (result,)
    return [item for item in result if isinstance(item, Tensor)] if isinstance(result, (list, tuple)) else ()


def _subject_first(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Sequence[Any]:
    """Return the arguments, starting with the tensor whose type the result takes after."""
    if not args:
        return [kwargs[key] for key in ("input", "self", "data") if key in kwargs]
    if len(args) > 1 and isinstance(args[1], Tensor):
        scaled = name in ("mul", "multiply") and is_factor(args[0]) and not is_factor(args[1])
        if scaled or name == "copy":
            return args[1], args[0], *args[2:]
    return args


def _fitted(known: Known | None, rank: int) -> Known | None:
    if known is not None and len(known.axes) != rank:
        known = known._replace(axes=unknown(rank).axes)
    return None if known is None or (known.elements is None and known.axes == unknown(rank).axes) else known
