"""The rule for `view` and `reshape`, which works out from the sizes which axes are split and merged."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from neuraltypes.graph.flow.tracking.known_types import (
    ADDED,
    Axis,
    Known,
    Origin,
    Shape,
    Sized,
    has_a_rate,
    merged,
    new_axis,
)
from neuraltypes.graph.flow.tracking.layouts import is_sampled
from neuraltypes.graph.flow.tracking.operations import Operation

type Positions = tuple[int, ...]


@functools.lru_cache(maxsize=4096)
def runs(old: Shape, new: Shape) -> tuple[tuple[Positions, Positions], ...]:
    """Pair the shortest runs of axes that hold the same elements in both shapes. Sizes of 1 are left out."""
    ours, theirs = ([at for at, size in enumerate(shape) if size != 1] for shape in (old, new))
    pairs = []
    while ours:
        left, right = [ours.pop(0)], [theirs.pop(0)]
        left_size, right_size = old[left[0]], new[right[0]]
        while left_size != right_size:
            if left_size < right_size:
                left.append(ours.pop(0))
                left_size *= old[left[-1]]
            else:
                right.append(theirs.pop(0))
                right_size *= new[right[-1]]
        pairs.append((tuple(left), tuple(right)))
    return tuple(pairs)


class Regrouping(NamedTuple):
    """Some pieces of the old axes, and the new axes that hold their elements."""

    pieces: list[Sized]
    positions: list[int]
    old: Positions
    """The run of old axes that the pieces belong to."""
    new: Positions

    @property
    def is_tangled(self) -> bool:
        return len(self.pieces) > 1 and len(self.positions) > 1


def regroupings(known: Known, old: Shape, new: Shape) -> Iterator[Regrouping]:
    """Yield what a reshape does with each axis that it changes. A merged axis may be split up again."""
    for left, right in runs(old, new):
        if len(left) > 1 or len(right) > 1:
            pieces = [piece for at in left for piece in known.axes[at].pieces(old[at])]
            for ours, theirs in runs(tuple([size for _, size in pieces]), tuple([new[at] for at in right])):
                yield Regrouping([pieces[at] for at in ours], [right[at] for at in theirs], left, right)


def reshape(known: Known, operation: Operation) -> Known | None:
    old, new = operation.shape, operation.result_shape
    if isinstance(operation.argument(1, "dtype"), torch.dtype):  # `view(dtype)` changes the values.
        return None
    if old == new:
        return known
    if 0 in old:
        return known.with_axes(())
    axes = [ADDED] * len(new)
    for left, right in runs(old, new):
        axes[right[0]] = known.axes[left[0]]
    if old.count(1) == 1:  # Among several, sizes cannot tell which is which.
        _keep_unit_axis(known, old, new, axes)
    elif new[-1:] == (1,) and old[-1:] == (1,) and ADDED not in known.axes:
        axes[-1] = new_axis()
    elements = known.elements
    for regrouping in regroupings(known, old, new):
        for position in regrouping.positions:
            axes[position] = _regrouped(regrouping)
        if has_a_rate(elements) and any(is_sampled(known, at) for at in regrouping.old):
            elements = None
    return Known(tuple(axes), elements, known.inferred, True)


def _keep_unit_axis(known: Known, old: Shape, new: Shape, axes: list[Axis]) -> None:
    """An axis of size 1 keeps its identity if it is still the first, or still the last."""
    for end in 0, -1:
        if new and old[end] == new[end] == 1:
            axes[end] = known.axes[end]


def _regrouped(regrouping: Regrouping) -> Axis:
    pieces = regrouping.pieces
    whole = pieces[0][0] if len(pieces) == 1 else merged(pieces)
    if len(regrouping.positions) == 1:
        return whole
    if whole.origin is Origin.COPIES:
        return Axis(origin=Origin.COPIES)
    if regrouping.is_tangled and whole.identity:
        return new_axis(Origin.TANGLED)._replace(normalised=whole.normalised)
    return Axis(normalised=whole.normalised, origin=Origin.PART, identity=whole.identity)
