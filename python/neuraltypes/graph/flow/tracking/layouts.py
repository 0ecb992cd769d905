"""The rules for operations that move, add, drop, repeat or join axes, and leave the elements as they are."""

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from neuraltypes.graph.flow.tracking.elementwise import aligned_axes, shared_meaning
from neuraltypes.graph.flow.tracking.flows import LEARNED
from neuraltypes.graph.flow.tracking.known_types import (
    ADDED,
    COPIES,
    FEATURES,
    Axis,
    Known,
    Origin,
    as_steps,
    computed,
    has_a_rate,
    merged,
    new_axis,
)
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.types.axes import AxisKind


def _reordered(known: Known, order: Iterable[int]) -> Known:
    return known.with_axes([known.axes[at] for at in order])


def without(known: Known, dropped: Sequence[int]) -> Known:
    return known.with_axes([axis for at, axis in enumerate(known.axes) if at not in dropped])


def _replaced(known: Known, at: int, axis: Axis) -> Known:
    """Return `known` with one axis replaced. If that is the time axis, a sample rate no longer holds."""
    axes = (*known.axes[:at], axis, *known.axes[at + 1 :])
    return Known(axes) if is_sampled(known, at) else known.with_axes(axes)


def is_sampled(known: Known, at: int) -> bool:
    """Tell whether the elements have a rate, and this axis may be their time axis."""
    return has_a_rate(known.elements) and at in (known.axes_of(AxisKind.Time) or [at])


def transpose(known: Known, operation: Operation) -> Known:
    axes = [*known.axes]
    if axes:
        first, second = operation.argument(1, "dim0", "axis0"), operation.argument(2, "dim1", "axis1")
        axes[first], axes[second] = axes[second], axes[first]
    return known.with_axes(axes)


def transpose_matrices(known: Known, operation: Operation) -> Known:
    return known.with_axes(known.axes[:-2] + known.axes[-2:][::-1])


def reverse(known: Known, operation: Operation) -> Known:
    return known.with_axes(known.axes[::-1])


def permute(known: Known, operation: Operation) -> Known:
    spread = len(operation.args) > 2
    return _reordered(known, operation.args[1:] if spread else operation.dims(1, "dims"))


def move(known: Known, operation: Operation) -> Known:
    moves = dict(zip(operation.dims(2, "destination"), operation.dims(1, "source"), strict=True))
    others = (at for at in range(len(known.axes)) if at not in moves.values())
    return _reordered(known, (moves[at] if at in moves else next(others) for at in range(len(known.axes))))


def squeeze(known: Known, operation: Operation) -> Known:
    shape, spread = operation.shape, operation.args[1:] if len(operation.args) > 2 else ()
    named = [dim % len(shape) for dim in spread] or operation.dims(1, "dim", "axis") or range(len(shape))
    return without(known, [at for at, size in enumerate(shape) if size == 1 and at in named])


def unsqueeze(known: Known, operation: Operation) -> Known:
    at = operation.argument(1, "dim", "axis") % len(operation.result_shape)
    return known.with_axes((*known.axes[:at], ADDED, *known.axes[at:]))


def view_pairs(known: Known, operation: Operation) -> Known:
    """The rule for complex numbers that are viewed as pairs of real ones, or the other way."""
    return computed((*known.axes, Axis(origin=Origin.PART))[: len(operation.result_shape)])


def unfold(known: Known, operation: Operation) -> Known:
    """`Tensor.unfold` cuts windows out of one axis. The function of that name keeps only the batch."""
    if len(operation.result_shape) <= len(known.axes):
        return computed((*known.axes[:-3], FEATURES, new_axis()))
    return computed((*known.axes, new_axis(Origin.PART)))


def select(known: Known, operation: Operation) -> Known:
    return without(known, operation.dims(1, "dim", "axis") or [0])


def look_up(known: Known, operation: Operation) -> Known:
    """The rule for `gather` and the like. The axis that is indexed becomes a new one."""
    named = operation.dims(2 if operation.name == "take_along_dim" else 1, "dim")
    return _replaced(known, named[0], new_axis()) if named and known.axes else known.with_axes(())


def pick(known: Known, operation: Operation) -> Known:
    return Known((new_axis(),)) if has_a_rate(known.elements) else known.with_axes([new_axis()])


def _stretched(axis: Axis) -> Axis:
    return Axis(axis.label, axis.kind, origin=Origin.COPIES)


def expand(known: Known, operation: Operation) -> Known:
    flow = operation.operands[operation.position]  # `broadcast_tensors` gives a result for each.
    more = len(operation.result_shape) - len(flow.shape)
    sizes = zip(flow.known.axes, flow.shape, operation.result_shape[more:], strict=True)
    axes = [axis if old == new else _stretched(axis) for axis, old, new in sizes]
    return flow.known.with_axes([COPIES] * more + axes)


def _repeated(axis: Axis, old: int, new: int, interleaved: bool = False) -> Axis:
    if old == new or not old:
        return axis
    if old == 1:
        return _stretched(axis)
    pieces, copies = axis.pieces(old), ((COPIES, new // old),)
    return merged(pieces + copies if interleaved else copies + pieces)._replace(
        label=axis.label, kind=axis.kind
    )


def repeat(known: Known, operation: Operation) -> Known:
    more = len(operation.result_shape) - len(known.axes)
    axes = map(_repeated, known.axes, operation.shape, operation.result_shape[more:])
    return known.with_axes([COPIES] * more + [*axes])


def repeat_interleave(known: Known, operation: Operation) -> Known | None:
    named = operation.dims(2, "dim") or ([0] if len(known.axes) == 1 else [])
    times = operation.argument(1, "repeats")
    if not named or times is None:
        return None
    [at] = named
    if not isinstance(times, int):
        return _replaced(known, at, new_axis())
    axis = _repeated(known.axes[at], operation.shape[at], operation.result_shape[at], interleaved=True)
    return _replaced(known, at, axis)


def concatenate(known: Known, operation: Operation) -> Known:
    rank = len(operation.result_shape)
    at = operation.argument(1, "dim", "axis", default=int(operation.name == "hstack")) % rank
    flows = [flow for flow in operation.operands if len(flow.shape) == rank]  # `cat` skips 1-D empty tensors.
    if not flows:  # `vstack` makes rows of vectors.
        return stack(known, operation)
    if len(flows) == 1:
        return flows[0].known
    axes = [*aligned_axes(flows, operation.result_shape, joined=at)]
    first, size = flows[0].known.axes[at], flows[0].shape[at]
    if first.identity and size > 1 and all((f.known.axes[at], f.shape[at]) == (first, size) for f in flows):
        pieces = ((new_axis(Origin.PART), len(flows)), *first.pieces(size))
        axes[at] = merged(pieces)._replace(label=first.label, kind=first.kind)
    elif axes[at].origin in (Origin.ADDED, Origin.KEPT, Origin.COPIES):
        axes[at] = new_axis()
    else:
        axes[at] = axes[at]._replace(parts=())
    return shared_meaning(flows, axes)


def stack(known: Known, operation: Operation) -> Known:
    at = operation.argument(1, "dim", "axis", default=0) % len(operation.result_shape)
    axes = [_as_data(axis) for axis in aligned_axes(operation.operands, operation.shape)]
    stacked = new_axis()
    if at == 0 and not operation.operands[0].traits & LEARNED:  # A loader is making a batch.
        axes = [axis._replace(origin=Origin.DATA) if axis.origin is Origin.LEADING else axis for axis in axes]
        stacked = new_axis(Origin.LEADING)
    return shared_meaning(operation.operands, (*axes[:at], stacked, *axes[at:]))


def pad_sequence(known: Known, operation: Operation) -> Known:
    """The rule for a list of samples that are padded to one length and stacked."""
    steps, *others = map(_as_data, known.axes)
    steps, batch = new_axis()._replace(label=steps.label, kind=steps.kind), new_axis()
    front = (batch, steps) if operation.argument(1, "batch_first") else (steps, batch)
    return shared_meaning(operation.operands, (*front, *others))


def _as_data(axis: Axis) -> Axis:
    """An axis of size 1 that was added before batching is part of the data, and asks for no broadcast."""
    return new_axis() if axis.origin is Origin.ADDED else axis


def index(known: Known, operation: Operation) -> Known:
    given = operation.args[1]
    parts = given if isinstance(given, tuple) else (given,)
    remaining, axes = [*enumerate(known.axes)], []
    arrays: list[tuple[int, Any]] = []
    resampled = False
    for position, part in enumerate(parts):
        if part is None:
            axes.append(ADDED)
        elif part is ...:
            later = sum(map(_axes_taken, parts[position + 1 :]))
            axes += [remaining.pop(0)[1] for _ in range(len(remaining) - later)]
        elif type(part) is slice:
            at, axis = remaining.pop(0)
            shifts_tokens = at and _is_a_shift(part) and operation.result.dtype is torch.int64
            axes.append(as_steps(axis) if shifts_tokens else axis)
            resampled |= part.step not in (None, 1) and is_sampled(known, at)
        elif _is_position(part):
            remaining.pop(0)
        else:
            taken = [remaining.pop(0)[0] for _ in range(_axes_taken(part))]
            resampled |= any(is_sampled(known, at) for at in taken)
            arrays.append((len(axes), part))
    axes += [axis for _, axis in remaining]
    if arrays:
        # As in NumPy, adjacent index arrays put their axes in their own place, and others at the front.
        start = arrays[0][0] if arrays[0][0] == arrays[-1][0] else 0
        looked_up = _axes_of_arrays(
            [part for _, part in arrays], len(operation.result_shape) - len(axes), operation
        )
        axes = [*map(_as_data, (*axes[:start], *looked_up, *axes[start:]))]
        if (
            start == 0
            and len(looked_up) == 1
            and any(axis.origin is Origin.LEADING for axis in known.axes[:1])
        ):
            axes[0] = new_axis(Origin.LEADING)
    elif type(given) is slice and not operation.operands[0].traits & LEARNED:  # A batch of a data set.
        axes = [*map(_as_data, axes)]
    return Known(tuple(axes)) if resampled else known.with_axes(axes)


def _is_a_shift(part: slice) -> bool:
    """Tell whether it is `1:` or `:-1`, which make the inputs and the targets of a language model."""
    ends = part.start, part.stop, part.step
    return not any(isinstance(end, Tensor) for end in ends) and ends in ((1, None, None), (None, -1, None))


def _axes_of_arrays(arrays: list[Any], rank: int, operation: Operation) -> Sequence[Axis]:
    flow = operation.flow_of(arrays[0])
    if len(arrays) == 1 and flow and rank > 1:  # As in `table[ids]`.
        return flow.known.axes
    return [new_axis() for _ in range(rank)]


def _axes_taken(part: Any) -> int:
    if isinstance(part, Tensor) and part.dtype is torch.bool:
        return part.ndim
    return 0 if part is None or isinstance(part, bool) else 1


def _is_position(part: Any) -> bool:
    if isinstance(part, Tensor):
        return part.ndim == 0 and part.dtype is not torch.bool
    return type(part) is int or (isinstance(part, Integral) and not isinstance(part, bool))
