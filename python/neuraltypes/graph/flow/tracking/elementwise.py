"""The rules for operations that work element by element: they keep the axes, and may change the meaning."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn

from neuraltypes.graph.flow.tracking.flows import LOGARITHM, Flow, overwritten
from neuraltypes.graph.flow.tracking.known_types import (
    RANGE,
    Axis,
    Known,
    LogWeights,
    Origin,
    Shape,
    as_steps,
    computed,
    covers,
    has_a_rate,
)
from neuraltypes.graph.flow.tracking.operations import Operation, Rule
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.elements import (
    AudioSignal,
    ElementType,
    LogitsType,
    LogprobsType,
    MaskType,
    ProbsType,
    SpectrogramType,
    VideoSignal,
)

SCORES = (LogitsType, ProbsType, LogprobsType)
SIGNALS = (AudioSignal, VideoSignal, SpectrogramType)
"""These keep their meaning through any elementwise function, as a spectrogram does through `log`."""
_NO_AXIS = Axis()
_EPSILON = 1e-2
"""A number below this is added to probabilities only to keep their logarithm finite."""
_SPECIFICITY = {Origin.ADDED: 0, Origin.COPIES: 1, Origin.UNKNOWN: 2, Origin.RANGE: 3, Origin.FEATURES: 4}
"""How much each origin says about an axis. Where operands differ, the higher one wins."""


def keep(known: Known, operation: Operation) -> Known:
    """The rule for an operation that changes neither the axes nor the meaning.

    Args:
        known: What is known about the operation's first tensor.
        operation: The call.

    Returns:
        `known`, as it is.

    Examples:
        >>> from neuraltypes.graph.flow import RULES, keep
        >>> RULES["clone"] is keep
        True
    """
    return known


# Axes


def aligned_axes(flows: Sequence[Flow], shape: Shape, joined: int | None = None) -> tuple[Axis, ...]:
    """Return the axes of the result when tensors are broadcast to `shape`, or joined along one axis."""
    first = flows[0]
    is_whole = first.shape == shape
    if is_whole and (len(flows) == 1 or (len(flows) == 2 and flows[1].known.axes == first.known.axes)):
        return first.known.axes
    axes = [*first.known.axes] if is_whole else [_NO_AXIS] * len(shape)
    for flow in flows[is_whole:]:
        sizes = flow.shape
        for at, axis in enumerate(flow.known.axes, -len(sizes)):
            if axes[at] is not axis and (sizes[at] == shape[at] or at + len(shape) == joined):
                axes[at] = axis if axes[at] is _NO_AXIS else _combined(axes[at], axis)
    return tuple(axes)


def _combined(ours: Axis, theirs: Axis) -> Axis:
    if _SPECIFICITY.get(theirs.origin, 5) > _SPECIFICITY.get(ours.origin, 5):
        ours, theirs = theirs, ours
    if theirs.normalised and not ours.normalised:
        ours = ours._replace(normalised=True)
    if not theirs.label or theirs.label == ours.label:
        return ours
    if not ours.label or (ours.kind is AxisKind.Any and theirs.kind is not AxisKind.Any):
        return Axis(theirs.label, theirs.kind, *ours[2:])
    agree = theirs.kind is ours.kind or theirs.kind is AxisKind.Any
    return ours if agree else Axis("", AxisKind.Any, *ours[2:])


def _axes(operation: Operation) -> tuple[Axis, ...]:
    return aligned_axes(operation.operands, operation.result_shape)


def normalised_over(axes: Sequence[Axis], over: Sequence[int]) -> list[Axis]:
    return [
        axis if axis.normalised == (at in over) else axis._replace(normalised=at in over)
        for at, axis in enumerate(axes)
    ]


# Meanings


def shared_meaning(flows: Sequence[Flow], axes: Sequence[Axis]) -> Known:
    """Return the type of a tensor that is put together from these. Constant padding is ignored."""
    knowns = [flow.known for flow in flows if not _is_constant(flow)] or [flows[0].known]
    first = knowns[0]
    if first.elements is None or not all(covers(first.elements, known.elements) for known in knowns):
        return computed(axes)
    return Known(tuple(axes), first.elements, any(known.inferred for known in knowns), True)


def _is_constant(flow: Flow) -> bool:
    return flow.known.elements is None and all(axis.origin is Origin.COPIES for axis in flow.known.axes)


def only_axes(known: Known, operation: Operation) -> Known:
    """The rule for an operation that keeps the axes, and gives elements of no known meaning."""
    return computed(_axes(operation))


def function(known: Known, operation: Operation) -> Known:
    """The rule for a function such as `tanh`, through which only a signal keeps its meaning."""
    stays = known.elements is not None and (isinstance(known.elements, SIGNALS) or has_a_rate(known.elements))
    return computed(_axes(operation), known.elements if stays else None)


def cast(known: Known, operation: Operation) -> Known:
    """A cast to `bool` may make a mask, as in `tokens.bool()`, so the meaning is then only inferred."""
    may_be_a_mask = operation.result.dtype is torch.bool and not isinstance(known.elements, MaskType)
    return known._replace(inferred=True) if may_be_a_mask else known


def copy(known: Known, operation: Operation) -> Known:
    source = operation.operands[-1]
    return source.known if source.shape == operation.result_shape else overwritten(known)


def fill(known: Known, operation: Operation) -> Known:
    """The rule for padding and for masking with a number. That may turn tokens into labels."""
    inferred = known.inferred or not operation.result.is_floating_point()
    return Known(known.axes, known.elements, inferred, True)


def assign(known: Known, operation: Operation) -> Known:
    """The rule for `x[index] = value`, which masks with a number or fills a buffer step by step."""
    source = operation.flow_of(operation.argument(2))
    elements = shared_meaning([operation.operands[0], source], ()).elements if source else known.elements
    return overwritten(known)._replace(elements=elements, inferred=True)


def choose(known: Known, operation: Operation) -> Known | None:
    """The rule for `where`. With only a condition, it gives indices."""
    options = [
        flow
        for tensor, flow in zip(operation.tensors, operation.operands, strict=True)
        if tensor.dtype is not torch.bool
    ]
    if len(operation.args) + len(operation.kwargs) < 3:
        return None
    axes = _axes(operation)
    return fill(shared_meaning(options, axes), operation) if options else computed(axes)


def clamp(known: Known, operation: Operation) -> Known:
    """Logits that are cut off at 0 may be meant as probabilities or as log-probabilities."""
    bounds = operation.argument(1, "min"), operation.argument(2, "max")
    at_zero = any(isinstance(bound, int | float) and abs(bound) < _EPSILON for bound in bounds)
    if isinstance(known.elements, LogitsType) and not isinstance(known.elements, LogprobsType) and at_zero:
        return computed(known.axes)
    return fill(known, operation)


def _is_factor(value: Any) -> bool:
    """Tell whether multiplying by `value` scales a tensor. A negative factor changes its meaning."""
    if isinstance(value, Tensor):
        return value.ndim == 0 or (isinstance(value, nn.Parameter) and value.numel() == 1)
    return isinstance(value, int | float) and value > 0


def is_statistic(flow: Flow | None) -> bool:
    """Tell whether a tensor is a mean, a deviation or the like, by which another is normalised."""
    return flow is not None and (
        not flow.shape or any(axis.origin is Origin.KEPT for axis in flow.known.axes)
    )


def _typed_operand(operation: Operation, commutes: bool) -> tuple[Known | None, Any]:
    """Return the type of the operand that has a meaning and the result's shape, and the other operand."""
    flows = operation.operands
    if flows[0].known.elements is None and flows[-1].known.elements is None:
        return None, None
    first, second = operation.argument(0), operation.argument(1, "other")
    for value, other in ((first, second), (second, first))[: 1 + commutes]:
        flow = operation.flow_of(value)
        if flow and flow.known.elements is not None and flow.shape == operation.result_shape:
            return flow.known, other
    return None, None


def _adjusted(known: Known, other: Flow | None, axes: tuple[Axis, ...]) -> Known:
    """Return the type of anything but scores after arithmetic with `other`."""
    assert known.elements is not None
    if is_statistic(other):
        return Known(axes, known.elements, known.inferred, True)
    theirs = other.known.elements if other else None
    is_mixture = (
        theirs is not None and not covers(known.elements, theirs) and not isinstance(theirs, MaskType)
    )
    return computed(axes, None if is_mixture and not has_a_rate(known.elements) else known.elements)


def scale(known: Known, operation: Operation) -> Known:
    axes, divides = _axes(operation), "div" in operation.name
    if divides and (over := _axes_of_written_softmax(operation)):
        return computed(normalised_over(axes, over), ProbsType())
    carrier, other = _typed_operand(operation, commutes=not divides)
    if carrier is None:
        return computed(axes)
    elements = carrier.elements
    if not _is_factor(other):
        keeps = isinstance(other, Tensor) and not isinstance(elements, SCORES)
        return _adjusted(carrier, operation.flow_of(other), axes) if keeps else function(carrier, operation)
    if isinstance(elements, LogprobsType):
        return carrier._replace(elements=LogWeights())
    # A sigmoid times a constant is a usual way to bound logits.
    is_sigmoid = isinstance(elements, ProbsType) and carrier.inferred and not carrier.normalised_axes
    return computed(axes) if is_sigmoid else carrier


def _axes_of_written_softmax(operation: Operation) -> list[int]:
    """Return the axes over which `x.exp() / x.exp().sum(...)` normalises, or none for any other quotient."""
    if len(operation.operands) != 2 or operation.operands[0].operation != "exp":
        return []
    weights, total = operation.operands
    for flow in islice(total.history(), 2):  # An epsilon may have been added.
        summed = flow.before
        if (
            flow.operation == "sum"
            and summed
            and summed.operation == "exp"
            and summed.before is weights.before
        ):
            return _collapsed(weights.shape, total.shape)
    return []


def _collapsed(shape: Shape, kept: Shape) -> list[int]:
    return [at for at, size in enumerate(kept) if size != shape[at]] if len(shape) == len(kept) else []


def invert(known: Known, operation: Operation) -> Known:
    """The rule for a number divided by a tensor, which finds a sigmoid that is written out."""
    earlier = [flow.operation for flow in islice(operation.operands[0].history(), 2)]
    numerator = operation.argument(1, default=1)
    is_sigmoid = earlier == ["add", "exp"] and not isinstance(numerator, Tensor) and numerator == 1
    return (
        computed(normalised_over(known.axes, ()), ProbsType()) if is_sigmoid else function(known, operation)
    )


def shift(known: Known, operation: Operation) -> Known:
    """The rule for `+` and `-`."""
    axes, adds = _axes(operation), operation.name == "add"
    if not adds and (over := _axes_of_logsumexp(operation)):
        return computed(normalised_over(axes, over), LogprobsType())
    for flow in operation.operands:
        if flow.operation == "embedding" and len(flow.shape) > 1 and flow.known.axes[-2] is RANGE:
            axes = (*axes[:-2], as_steps(axes[-2]), axes[-1])
    carrier, value = _typed_operand(operation, commutes=adds)
    if carrier is None:
        return computed(axes)
    other = operation.flow_of(value)
    if not isinstance(carrier.elements, SCORES):
        return _adjusted(carrier, other, axes)
    return computed(axes, _shifted_scores(carrier.elements, value, other) if adds else None)


def _shifted_scores(scores: ElementType, value: Any, other: Flow | None) -> ElementType | None:
    if isinstance(scores, ProbsType):
        stays = isinstance(other.known.elements, ProbsType) if other else abs(value) < _EPSILON
        return scores if stays else None
    if isinstance(scores, LogprobsType) or (other and other.traits & LOGARITHM):
        return LogWeights()
    return scores


def _axes_of_logsumexp(operation: Operation) -> list[int]:
    """Return the axes over which `x - x.logsumexp(...)` normalises, or none for any other difference."""
    if len(operation.operands) != 2 or not operation.operands[1].traits & LOGARITHM:
        return []
    scores, total = operation.operands
    if any(flow.operation == "logsumexp" and flow.before is scores for flow in islice(total.history(), 2)):
        return _collapsed(scores.shape, total.shape)
    return []


def complement(known: Known, operation: Operation) -> Known:
    """The rule for a number minus a tensor. One minus a probability is a probability."""
    given = operation.argument(1, "other")
    stays = isinstance(known.elements, ProbsType) and not isinstance(given, Tensor) and given == 1
    return computed(_axes(operation), known.elements if stays else None)


def normalised_axis(operation: Operation) -> int | None:
    """Return the axis of a softmax. Without a `dim`, torch picks one by the rank."""
    rank = len(operation.shape)
    [axis] = operation.dims(1, "dim", "axis") or [0 if rank in (1, 3) else 1]
    return axis if rank else None


def softmax(gives: ElementType) -> Rule:
    def rule(known: Known, operation: Operation) -> Known:
        over = normalised_axis(operation)
        axes = normalised_over(known.axes, () if over is None else (over,))
        return Known(tuple(axes), gives, True, known.computed)

    return rule


def sigmoid(gives: ElementType) -> Rule:
    return lambda known, operation: computed(normalised_over(known.axes, ()), gives)


def convert(takes: type[ElementType], gives: ElementType) -> Rule:
    def rule(known: Known, operation: Operation) -> Known:
        if isinstance(known.elements, takes):
            return Known(known.axes, gives, True, known.computed)
        return function(known, operation)

    return rule
