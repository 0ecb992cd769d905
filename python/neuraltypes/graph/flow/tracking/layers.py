"""The rules for layers, products, reductions and losses."""

import functools

import torch
from torch import Tensor

from neuraltypes.graph.flow.tracking.elementwise import SCORES, aligned_axes, only_axes
from neuraltypes.graph.flow.tracking.flows import Flow
from neuraltypes.graph.flow.tracking.known_types import (
    COPIES,
    FEATURES,
    RANGE,
    Axis,
    Known,
    Origin,
    computed,
    new_axis,
)
from neuraltypes.graph.flow.tracking.layouts import without
from neuraltypes.graph.flow.tracking.operations import Operation, Rule
from neuraltypes.types.elements import ElementType


def constant(known: Known, operation: Operation) -> Known:
    return Known((COPIES,) * len(operation.result_shape))


def counting(known: Known, operation: Operation) -> Known:
    return Known((RANGE,))


def linear(known: Known, operation: Operation) -> Known:
    return computed((*known.axes[: len(operation.result_shape) - 1], FEATURES))


def same_axes(known: Known, operation: Operation) -> Known:
    """The rule for an operation such as `cumsum` or `scatter`, whose result has its first tensor's axes."""
    return computed([new_axis() if axis.origin is Origin.COPIES else axis for axis in known.axes])


def sort(known: Known, operation: Operation) -> Known:
    [at] = operation.dims(2 if operation.name == "topk" else 1, "dim") or [len(known.axes) - 1]
    return computed([new_axis() if each == at else axis for each, axis in enumerate(known.axes)])


def norm(known: Known, operation: Operation) -> Known:
    """The rule for a normalisation layer, which keeps any meaning except that of scores."""
    return computed(known.axes, None if isinstance(known.elements, SCORES) else known.elements)


def pool(known: Known, operation: Operation) -> Known:
    """Scores stay scores when they are resized. A signal does not keep its rate."""
    stays = isinstance(known.elements, SCORES) and not operation.position
    return computed(known.axes, known.elements if stays else None)


def channel_axis(operation: Operation) -> int:
    """Return the axis of a convolution's channels, which is the first where there is no batch."""
    return 1 + len(operation.shape) - len(operation.operands[1].shape)


def convolve(known: Known, operation: Operation) -> Known:
    at = channel_axis(operation)
    return computed((*known.axes[:at], FEATURES, *known.axes[at + 1 :]))


def sequence_axis(operation: Operation) -> int | None:
    """Return the axis that an RNN or a `MultiheadAttention` runs along, if its input has a batch."""
    if len(operation.shape) != 3:  # A packed sequence has two axes.
        return None
    return (
        0 if operation.name == "multi_head_attention_forward" else int(operation.argument(8, "batch_first"))
    )


def recur(known: Known, operation: Operation) -> Known | None:
    if not operation.position:
        return linear(known, operation)
    at = sequence_axis(operation)
    return None if at is None else computed((FEATURES, known.axes[1 - at], FEATURES))


def attend(known: Known, operation: Operation) -> Known | None:
    if operation.position:  # These are the weights.
        return None
    if operation.name == "multi_head_attention_forward":
        return linear(known, operation)
    return computed((*known.axes[:-1], operation.operands[2].known.axes[-1]))


def factors(operation: Operation) -> list[Flow]:
    """Return the two tensors that a product multiplies. `addmm` and `baddbmm` take a bias before them."""
    return operation.operands[1:3] if "add" in operation.name else operation.operands[:2]


def stacks(operation: Operation) -> list[Flow]:
    """Return the axes that the two tensors of a product have in front of their matrices."""
    return [Flow(Known(flow.known.axes[:-2]), flow.shape[:-2]) for flow in factors(operation)]


def multiply(known: Known, operation: Operation) -> Known:
    left, right = (flow.known.axes for flow in factors(operation))
    matrix = left[-2:-1] + (right[-1:] if len(right) > 1 else ())
    if len(right) <= 2:
        return computed(left[:-2] + matrix)
    shape = operation.result_shape
    return computed(aligned_axes(stacks(operation), shape[: len(shape) - len(matrix)]) + matrix)


@functools.lru_cache(maxsize=1024)
def _subscripts(equation: str, ranks: tuple[int, ...]) -> tuple[list[list[str]], list[str]]:
    """Return a name for each axis of each operand, and of the result. `...` is numbered from its end."""
    inputs, arrow, output = equation.replace(" ", "").replace("...", ".").partition("->")

    def spelled(term: str, count: int) -> list[str]:
        before, dots, after = term.partition(".")
        return [*before, *(map(str, range(count, 0, -1)) if dots else ()), *after]

    terms = inputs.split(",")
    counts = [rank - len(term) + 1 if "." in term else 0 for term, rank in zip(terms, ranks, strict=True)]
    if not arrow:
        output = "." + "".join(sorted(name for name in inputs if name.isalpha() and inputs.count(name) == 1))
    return [*map(spelled, terms, counts)], spelled(output, max(counts))


def summed_axes(operation: Operation, flow: Flow) -> list[int]:
    """Return the axes of one factor that a product sums over."""
    rank = len(flow.shape)
    if operation.name != "einsum":
        return [rank - 1 if flow is factors(operation)[0] else max(rank - 2, 0)]
    flows = operation.operands
    inputs, output = _subscripts(operation.args[0], tuple([len(each.shape) for each in flows]))
    return [at for at, name in enumerate(inputs[flows.index(flow)]) if name not in output]


def einsum(known: Known, operation: Operation) -> Known:
    flows = operation.operands
    inputs, output = _subscripts(operation.args[0], tuple([len(flow.shape) for flow in flows]))
    sizes = dict(zip(output, operation.result_shape, strict=True))
    axes: dict[str, Axis] = {}
    for names, flow in zip(inputs, flows, strict=True):
        for name, axis, size in zip(names, flow.known.axes, flow.shape, strict=True):
            if sizes.get(name) == size and not (name in axes and axes[name].identity):
                axes[name] = axis
    result = [axes[name] for name in output]
    return known.with_axes(result) if len(flows) == 1 and len(result) == len(known.axes) else computed(result)


def similarity(known: Known, operation: Operation) -> Known:
    first, second = operation.operands
    shape = torch.broadcast_shapes(first.shape, second.shape)  # type: ignore[no-untyped-call]
    axes = aligned_axes(operation.operands, shape)
    return without(computed(axes), [operation.argument(2, "dim", default=1) % len(shape)])


def all_pairs(known: Known, operation: Operation) -> Known:
    """The rule for `outer` and `cdist`, which pair each row of one tensor with each of the other."""
    left, right = (flow.known.axes[: -1 if operation.name == "cdist" else 1] for flow in operation.operands)
    return computed((*left, right[-1]))


def reduce(position: int = 1, keeps: tuple[type[ElementType], ...] = ()) -> Rule:
    """Return the rule for a reduction with its `dim` at `position`, which keeps the meanings in `keeps`."""

    def rule(known: Known, operation: Operation) -> Known | None:
        if isinstance(operation.argument(position, "dim", "axis", "other"), Tensor):
            return only_axes(known, operation)  # As in `torch.max(x, y)`.
        shape = operation.result_shape
        if not shape:
            axes: tuple[Axis, ...] = ()
        elif len(shape) < len(known.axes):
            axes = without(known, operation.dims(position, "dim", "axis")).axes
        else:
            sizes = zip(known.axes, operation.shape, shape, strict=True)
            axes = tuple(
                [a if old == new else Axis(a.label, a.kind, origin=Origin.KEPT) for a, old, new in sizes]
            )
        holds = isinstance(known.elements, keeps) and operation.result.is_floating_point()  # Not indices.
        return Known(axes, known.elements if holds else None, True, known.computed)

    return rule


def class_loss(known: Known, operation: Operation) -> Known:
    return computed(without(known, [1]).axes if operation.result_shape else ())


def pair_loss(known: Known, operation: Operation) -> Known:
    shape = operation.result_shape
    return computed(aligned_axes(operation.operands[:2], shape) if shape else ())
