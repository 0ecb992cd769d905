"""The rule "broadcast": `[B, 1]` meets `[B]`, and the two grow to `[B, B]`."""

import math
from dataclasses import dataclass
from itertools import takewhile

import torch

from neuraltypes.graph.flow.detectors.alarms import Conflict, Monitor, Suspicion, shown
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import Flow
from neuraltypes.graph.flow.tracking.known_types import Origin, Shape
from neuraltypes.graph.flow.tracking.operations import Operation

_SAME_VALUES = families.VIEWS | families.CASTS | families.DUPLICATES | {"getitem", None}
_KEEPS = families.POINTWISE | families.VIEWS | families.AVERAGES | families.JOINS | families.PAIR_LOSSES


def at_arithmetic(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect two tensors that differ only by an axis of size 1, and are stretched against each other."""
    is_loss = operation.name in families.PAIR_LOSSES
    flows = operation.operands[:2] if is_loss else operation.operands
    for high in flows:
        for low in flows if 1 in high.shape else ():
            if 0 < len(low.shape) < len(high.shape):
                # The user's own `unsqueeze` asks for all pairs, but a loss has no use for them.
                grown = _grown_shape(high, low, even_if_added=is_loss and not result.shape)
                if grown:
                    return _suspicion(operation, high, low, grown, result, monitor)
    return None


def _grown_shape(high: Flow, low: Flow, even_if_added: bool) -> Shape | None:
    if [size for size in high.shape if size != 1] != [size for size in low.shape if size != 1]:
        return None
    more = len(high.shape) - len(low.shape)
    stretched = [at for at, size in enumerate(low.shape, more) if size != 1 and high.shape[at] == 1]
    if not stretched or _are_the_same_values(high, low):
        return None
    if not even_if_added and high.known.axes[stretched[0]].origin is Origin.ADDED:
        return None
    # A vector of features or of frequencies is as long as the batch only by chance.
    ours = next(axis for axis, size in zip(high.known.axes, high.shape, strict=True) if size != 1)
    theirs = low.known.axes[stretched[0] - more]
    if theirs.origin in (Origin.FEATURES, Origin.RANGE, Origin.COPIES) and theirs.origin is not ours.origin:
        return None
    if ours.label and theirs.label and ours.label != theirs.label:
        return None
    return tuple(torch.broadcast_shapes(high.shape, low.shape))  # type: ignore[no-untyped-call]


def _are_the_same_values(first: Flow, second: Flow) -> bool:
    """A tensor against itself, as in `s - s.squeeze()`, can only be meant to give all pairs."""

    def source(flow: Flow) -> Flow:
        earlier = [*takewhile(_only_moves, flow.history())]
        return earlier[-1].before or earlier[-1] if earlier else flow

    return source(first) is source(second)


def _only_moves(flow: Flow) -> bool:
    before = flow.before
    return (
        flow.operation in _SAME_VALUES
        and before is not None
        and math.prod(before.shape) == math.prod(flow.shape)
    )


def _suspicion(
    operation: Operation, high: Flow, low: Flow, grown: Shape, result: Flow, monitor: Monitor
) -> Suspicion | None:
    units = [at for at, size in enumerate(high.shape) if size == 1]
    conflict = Conflict(
        f"broadcasts {shown(high)} against {shown(low)} to {grown}, so each sample meets every other",
        f"squeeze({units[-1]}) the first, or write [:, None] if all pairs are meant",
        expected=f"two tensors of shape {tuple(low.shape)}",
        rule="broadcast",
    )
    suspicion = _Grown(monitor.alarm(operation, conflict, "", high), math.prod(grown))
    if result.shape:
        return suspicion
    suspicion.confirm(monitor)
    return None


@dataclass(eq=False)
class _Grown(Suspicion):
    """It is a bug if all pairs are averaged alike. It is meant if they meet a matrix, or some are picked."""

    size: int

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        is_elementwise = operation.name in families.EXTREMES and len(operation.operands) == 2
        if operation.name not in _KEEPS and not is_elementwise:
            return None
        for flow in operation.operands:
            if not flow.is_under(_Grown) and math.prod(flow.shape) >= self.size and not _is_constant(flow):
                return None
        if result.shape:
            return self
        self.confirm(monitor)
        return None


def _is_constant(flow: Flow) -> bool:
    """Tell whether a tensor is as `zeros_like` gives it. A triangle of ones is a mask over pairs."""
    made_by = flow.operation in families.CONSTANTS or flow.operation in families.CONSTANTS_LIKE
    return made_by or flow.operation in families.EXPANSIONS
