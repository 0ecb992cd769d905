"""Carries types through the torch functions that a forward pass calls."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from neuraltypes.checking.arrays import shape_of
from neuraltypes.graph.flow import conflicts
from neuraltypes.graph.flow.flows import Flow, Join
from neuraltypes.graph.flow.knowledge import Known, covers, unknown
from neuraltypes.graph.flow.operations import Operation, name_of
from neuraltypes.graph.flow.recording import Arrival, Recording
from neuraltypes.graph.flow.rules import RULES, is_factor, normalised_axis
from neuraltypes.graph.flow.steps import End

# No value of the tensor reaches the results of these, or that of any but the first tensor of the others.
_NO_DATA = (
    frozenset(
        ["shape", "size", "dim", "ndim", "numel", "dtype", "device", "is_nested", "requires_grad"]
        + [f"new_{fill}" for fill in ("empty", "zeros", "ones", "full", "tensor")]
        + [f"{fill}_like" for fill in ("empty", "zeros", "ones", "full", "rand", "randn")]
    )
    - RULES.keys()
)
_FIRST_ONLY = frozenset({"to", "type_as", "view_as", "reshape_as", "expand_as"})
_SOFTMAXES = frozenset({"softmax", "log_softmax"})


class Following(TorchFunctionMode):
    """Gives the results of each operation their flows, and reports the misuse of a softmax or a loss."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._flows = recording.flows

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = name_of(function)
        if name in _NO_DATA:
            return function(*args, **kwargs)
        tensors = _tensors_among((*args, *kwargs.values()) if kwargs else args)
        flows = [*filter(None, map(self._flows.get, tensors[:1] if name in _FIRST_ONLY else tensors))]
        if not flows and name not in _SOFTMAXES:
            return function(*args, **kwargs)

        rule, origin = RULES.get(name), flows[0].origin if flows else None
        if len(flows) > 1:
            origins = [*dict.fromkeys(flow.origin for flow in flows if flow.origin)]
            origin = Join(name, origins) if len(origins) > 1 else origins[0] if origins else None
        if name in conflicts.LOSSES:
            origin = self._check_loss(name, args, kwargs)
        if rule is None:
            result = function(*args, **kwargs)
            lost = Flow(None, origin, flows[0] if flows else None, name)
            for tensor in args[:1] if name == "setitem" else _tensors_among((result,)):
                self._flows.set(tensor, lost)
            return result

        ordered = _subject_first(name, args, kwargs)
        subject = ordered[0] if ordered and isinstance(ordered[0], Tensor) else None
        before = None if subject is None else self._flows.get(subject)
        shape = () if subject is None else shape_of(subject) or ()
        result = function(*args, **kwargs)
        known = (before and before.known) or unknown(len(shape))
        for tensor in _tensors_among((result,)):
            operation = Operation(ordered, kwargs, shape, tensor)
            if name in _SOFTMAXES and before and conflicts.over_batch(known, normalised_axis(operation)):
                arrival = Arrival("input", before, shape, "meaning", conflicts.OVER_BATCH)
                origin = self._recording.operation(name, [arrival])
            after = None if subject is None else _fitted(rule(known, operation), tensor.ndim)
            self._flows.set(tensor, Flow(after, origin, before or next(iter(flows), None), name))
        return result

    def _check_loss(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> End:
        ports = ("log_probs", "targets") if name == "ctc_loss" else ("input", "target")
        given = {**kwargs, **dict(zip(ports, args, strict=False))}
        predictions, targets = (
            Arrival(port, self._flows.get(given[port]), shape_of(given[port]) or ()) for port in ports
        )
        if predictions.known and (elements := predictions.known.elements):
            conflict = conflicts.at_loss(name, elements)
            if conflict or covers(conflicts.LOSSES[name][0], elements):
                predictions.checked, predictions.conflict = "meaning", conflict
        return self._recording.operation(name, [predictions, targets])


def _tensors_among(values: Sequence[Any]) -> list[Tensor]:
    """Torch's functions take and give tensors bare, or in one list or tuple."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += [item for item in value if isinstance(item, Tensor)]
    return tensors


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
