"""The rule "broadcast": `[B, 1]` meets `[B]`, and the two grow to `[B, B]`."""

import math
from dataclasses import dataclass
from itertools import islice, takewhile

import torch

from neuraltypes.graph.flow.detectors.alarms import Conflict, Monitor, Suspicion, shown
from neuraltypes.graph.flow.places import running_modules, user_location
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import LEARNED, Flow
from neuraltypes.graph.flow.tracking.known_types import Axis, Origin, Shape
from neuraltypes.graph.flow.tracking.operations import Operation

RULE = "broadcast"
_ORDERINGS = families.named("lt le gt ge less less_equal greater greater_equal")
_SAME_VALUES = families.VIEWS | families.CASTS | families.DUPLICATES | {"getitem", None}
_KEEPS = families.POINTWISE | families.VIEWS | families.AVERAGES | families.JOINS | families.PAIR_LOSSES
_RANKING_LOSSES = families.CLAMPS | families.SIGMOIDS | families.named("relu softplus exp max maximum")
"""They make a hinge, logistic or exponential loss of the difference between two scores."""
_DISTANCES = families.named("abs square pow")


def at_arithmetic(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect two tensors that differ only by an axis of size 1, and are stretched against each other."""
    is_loss = operation.name in families.PAIR_LOSSES
    flows = operation.operands[:2] if is_loss else operation.operands
    for high in flows:
        for low in flows if 1 in high.shape else ():
            if not 0 < len(low.shape) < len(high.shape):
                continue
            if (at := _stretched_axis(high, low)) is None:
                if len(low.shape) == 1 and high.shape[-1] == 1 < low.shape[0] and high.shape[0] > 1:
                    monitor.sound_lines.add((RULE, user_location()))
                continue
            # The user's own `unsqueeze` asks for all pairs, but a loss has no use for them.
            is_asked_for = high.known.axes[at].origin is Origin.ADDED and not (is_loss and not result.shape)
            if _source(high) is _source(low):  # As in `s - s.squeeze()`.
                monitor.paired_with_itself.add(_source(high))
            elif (
                not is_asked_for
                and _may_both_be_samples(high, low, at)
                and not _is_an_outer_product(operation, monitor)
            ):
                return _suspicion(operation, high, low, result, monitor)
    return None


def _is_an_outer_product(operation: Operation, monitor: Monitor) -> bool:
    """Tell whether it compares positions with lengths, takes a buffer, or has run with unequal sizes."""
    if operation.name in _ORDERINGS and not any(each.is_floating_point() for each in operation.tensors):
        return True
    buffers = {id(each) for module in running_modules() for each in module._buffers.values()}
    return (
        not buffers.isdisjoint(map(id, operation.tensors)) or (RULE, user_location()) in monitor.sound_lines
    )


def _stretched_axis(high: Flow, low: Flow) -> int | None:
    """Return the first axis of size 1 that `low` stretches, if the shapes differ only by such axes."""
    if [size for size in high.shape if size != 1] != [size for size in low.shape if size != 1]:
        return None
    sizes = enumerate(low.shape, len(high.shape) - len(low.shape))
    return next((at for at, size in sizes if size != 1 and high.shape[at] == 1), None)


def _may_both_be_samples(high: Flow, low: Flow, stretched: int) -> bool:
    """Tell whether the two axes may be the batch. A vector of features is as long as that only by chance."""
    ours = next(axis for axis, size in zip(high.known.axes, high.shape, strict=True) if size != 1)
    theirs = low.known.axes[stretched - len(high.shape)]
    if theirs.origin in (Origin.FEATURES, Origin.RANGE, Origin.COPIES) and theirs.origin is not ours.origin:
        return False
    if ours.label and theirs.label and ours.label != theirs.label:
        return False
    return low.before is None or not _has_both(low.before, ours, theirs)


def _has_both(flow: Flow, first: Axis, second: Axis) -> bool:
    """Tell whether they are two different axes of this tensor, as the rows of `x` and `x.std(0)` are."""
    wanted = {first.identity, second.identity} - {0}
    return len(wanted) == 2 and wanted <= {axis.identity for axis in flow.known.axes}


def _source(flow: Flow) -> Flow:
    """Return the tensor that this one is a view, a cast or a copy of."""
    earlier = [*takewhile(_only_moves, flow.history())]
    return earlier[-1].before or earlier[-1] if earlier else flow


def _only_moves(flow: Flow) -> bool:
    before = flow.before
    return (
        flow.operation in _SAME_VALUES
        and before is not None
        and math.prod(before.shape) == math.prod(flow.shape)
    )


def _suspicion(
    operation: Operation, high: Flow, low: Flow, result: Flow, monitor: Monitor
) -> Suspicion | None:
    grown: Shape = tuple(torch.broadcast_shapes(high.shape, low.shape))  # type: ignore[no-untyped-call]
    units = [at for at, size in enumerate(high.shape) if size == 1]
    conflict = Conflict(
        f"broadcasts {shown(high)} against {shown(low)} to {grown}, so each sample meets every other",
        f"squeeze({units[-1]}) the first, or write [:, None] if all pairs are meant",
        expected=f"two tensors of shape {tuple(low.shape)}",
        rule=RULE,
    )
    alarm = monitor.alarm(operation, conflict, "", high)
    suspicion = _Grown(alarm, math.prod(grown), (_source(high), _source(low)), _subtracts_scores(operation))
    if result.shape:
        return suspicion
    suspicion.confirm(monitor)
    return None


def _subtracts_scores(operation: Operation) -> bool:
    """Tell whether it is `a - b` or `1 - a + b`, where both are being trained, so neither is a target."""
    is_negated = any(flow.operation in ("neg", "rsub") for flow in operation.operands)
    subtracts = operation.name == "sub" or (operation.name == "add" and is_negated)
    is_trained = (
        tensor.requires_grad or (flow.traits & LEARNED and not torch.is_grad_enabled())
        for tensor, flow in zip(operation.tensors, operation.operands, strict=True)
    )
    return subtracts and all(is_trained)


@dataclass(eq=False)
class _Grown(Suspicion):
    """It is a bug if all pairs are averaged alike.

    The pairs are meant if they meet a real matrix, if only some are picked, or if they go into a ranking
    loss, a kernel or an energy distance.
    """

    size: int
    sources: tuple[Flow, Flow]
    subtracts_scores: bool

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        name = operation.name
        is_elementwise = name in families.EXTREMES and len(operation.operands) == 2
        if (name not in _KEEPS and not is_elementwise) or self in monitor.unless_cleared:
            return None
        is_kernel = name == "exp" and any(
            each.operation in _DISTANCES for each in islice(result.history(), 5)
        )
        if is_kernel or (self.subtracts_scores and name in _RANKING_LOSSES):
            return None
        for flow in operation.operands:
            if not flow.is_under(_Grown) and math.prod(flow.shape) >= self.size and not _is_constant(flow):
                return None
        if result.shape:
            return self
        if operation.operands[0].operation == "abs":  # An energy distance may have its other term later.
            monitor.unless_cleared.append(self)
        else:
            self.confirm(monitor)
        return None

    def confirm(self, monitor: Monitor) -> None:
        if monitor.paired_with_itself.isdisjoint(self.sources):
            super().confirm(monitor)


def _is_constant(flow: Flow) -> bool:
    """Tell whether a tensor is as `zeros_like` gives it. A triangle of ones is a mask over pairs."""
    made_by = flow.operation in families.CONSTANTS or flow.operation in families.CONSTANTS_LIKE
    return made_by or flow.operation in families.EXPANSIONS
