"""The rule "scrambled axes": a reshape in place of a transpose, or axes flattened in two orders."""

import ast
import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from neuraltypes.graph.flow.detectors.alarms import Conflict, Monitor, Suspicion, shown
from neuraltypes.graph.flow.places import user_call, user_location
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import LEARNED, Flow
from neuraltypes.graph.flow.tracking.known_types import RANGE, Axis, Known, Origin, Shape, Sized
from neuraltypes.graph.flow.tracking.layers import sequence_axis, stacks
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.graph.flow.tracking.reshapes import Regrouping, regroupings
from neuraltypes.types.axes import AxisKind

RULE = "scrambled axes"
HEADS_LAST = Conflict(
    "has its heads in the place of the sequence, so no step attends to another",
    "view the queries, keys and values as (B, T, heads, -1), and then transpose(1, 2) them",
    rule=RULE,
)
_TRANSPOSE = "use transpose or permute to move axes, and view or reshape only to split or merge neighbours"
_RELIES_ON_AXES = families.LAYERS | families.SOFTMAXES | families.CLASS_LOSSES | families.POOLS | {"ctc_loss"}
_NORMS = families.named("layer_norm batch_norm")
_SHIFTS_AXES = families.PRODUCTS | families.ATTENTION | families.CLASS_LOSSES | {"getitem"}
_REGRESSIONS = families.named("mse_loss l1_loss smooth_l1_loss huber_loss")
_TELLS_AXES_APART = families.AVERAGES | families.EXTREMES | families.SLICES | {"argmax"}

# A reshape in place of a transpose


def at_reshape(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    axes, flow = result.known.axes, operation.operands[0]
    if Origin.TANGLED not in [axis.origin for axis in axes]:
        return _heads_merged_in_place(operation, result, monitor)
    if flow.is_under(_Scrambled):
        return None
    line, is_sound = (RULE, user_location()), False
    for regrouping in regroupings(flow.known, flow.shape, result.shape):
        if not regrouping.is_tangled or axes[regrouping.positions[0]].origin is not Origin.TANGLED:
            continue
        if any(axis.origin is Origin.TANGLED for axis, _ in regrouping.pieces):
            continue  # It may undo an earlier reshape.
        moved = _moved(regrouping, result.shape)
        if (
            moved
            and line not in monitor.sound_lines
            and not _is_meant_to_restack(regrouping, moved, result.shape)
        ):
            problem = "which gives the sizes of a transpose, but moves no element"
        elif _is_mangled(regrouping, flow.shape, result.shape) and not _is_a_token_stream(operation):
            problem, moved = "which puts pieces of several axes into one", regrouping.positions
        else:
            is_sound = True
            continue
        conflict = Conflict(
            f"turns {shown(flow)} into {tuple(result.shape)}, {problem}",
            _TRANSPOSE,
            got=_flattening(regrouping.pieces)
            + f" read as {' x '.join(str(result.shape[at]) for at in regrouping.positions)}",
            rule=RULE,
        )
        marks = frozenset((axes[at].identity, result.shape[at]) for at in moved)
        sizes = sorted(size for _, size in regrouping.pieces)
        is_transpose = sizes == sorted(result.shape[at] for at in regrouping.positions)
        return _Scrambled(monitor.alarm(operation, conflict, "", flow), marks, is_transpose)
    if is_sound:
        monitor.sound_lines.add(line)
    return None


def _heads_merged_in_place(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """With as many heads as steps, `(B, H, T, E)` fits `(B, T, H * E)` with no axis cut."""
    flow, shape = operation.operands[0], operation.shape
    if len(shape) != 4 or shape[1] != shape[2] or result.shape != (*shape[:2], shape[2] * shape[3]):
        return None
    batch, heads, steps, features = flow.known.axes
    if not has_heads_last((batch, steps, heads, features)):
        return None
    problem = f"turns {shown(flow)} into {tuple(result.shape)}, which merges the steps, and not the heads"
    alarm = monitor.alarm(operation, Conflict(problem, _TRANSPOSE, rule=RULE), "", flow)
    return _Scrambled(alarm, frozenset({(steps.identity, shape[2])}), is_transpose=False)


def _moved(regrouping: Regrouping, shape: Shape) -> list[int]:
    """Return the new axes that have the size of an old one, which was at another place."""
    sizes, new = [size for _, size in regrouping.pieces], [shape[at] for at in regrouping.positions]
    if len(regrouping.old) == 1 or len(regrouping.new) == 1:
        # An axis that was merged is being split another way. Patches of an upsampled image do that, too.
        origins = [axis.origin for axis, _ in regrouping.pieces]
        if sorted(sizes) != sorted(new) or (Origin.PART in origins and Origin.LEADING not in origins):
            return []
    moved = [at for at in regrouping.positions if shape[at] in sizes]
    if moved == regrouping.positions[-1:] and not _cuts_across(sizes, new):
        # The end of the last axis is split off, as for patches, and is as long as the batch by chance.
        alike = [axis for axis, size in regrouping.pieces if size == new[-1]]
        return moved if any(axis.origin is Origin.FEATURES for axis in alike) else []
    if moved == [0] and sizes[-1] == new[0] and not _cuts_across(sizes, new):
        return []  # Heads are folded into the batch, which is then as long as the features by chance.
    return moved


def _is_a_token_stream(operation: Operation) -> bool:
    """Rows of tokens that were cut from one text may be cut again at any other length."""
    return (
        len(operation.shape) == len(operation.result_shape) == 2 and not operation.result.is_floating_point()
    )


def _is_mangled(regrouping: Regrouping, old: Shape, new: Shape) -> bool:
    """Tell whether a reshape cuts across axes, both as they are and with merged ones split up again."""
    coarse = [old[at] for at in regrouping.old], [new[at] for at in regrouping.new]
    fine = [size for _, size in regrouping.pieces], [new[at] for at in regrouping.positions]
    return _cuts_across(*coarse) and _cuts_across(*fine)


def _cuts_across(old: list[int], new: list[int]) -> bool:
    """Tell whether a new axis takes uneven pieces of the old ones, or pieces of two of them.

    Stacking frames does not: it joins a piece of one axis to the whole of the next.
    """
    ours, theirs = ([1, *itertools.accumulate(sizes, operator.mul)] for sizes in (old, new))
    if any(later % earlier for earlier, later in itertools.pairwise(sorted(ours + theirs))):
        return True
    return any(
        start not in ours and end not in ours and any(start < cut < end for cut in ours)
        for start, end in itertools.pairwise(theirs)
    )


def _is_meant_to_restack(regrouping: Regrouping, moved: list[int], shape: Shape) -> bool:
    """Tell from the source of the running call whether its sizes are those of a transpose only by chance.

    Stacking the frames of `(16, 8)` in pairs gives `(8, 16)`. The source then spells a size as a product or
    a quotient, such as `T // 2`. Or it has `-1` and a constant, which would hardly be the length of the data.
    """
    call = user_call()
    sizes = call.args if call else []
    if sizes and isinstance(sizes[-1], ast.Tuple | ast.List):
        sizes = sizes[-1].elts
    spelled = dict(zip(range(len(shape) - 1, -1, -1), reversed(sizes), strict=False))
    is_inferred = has_a_constant = False
    for at in moved:
        match spelled.get(at):
            case ast.BinOp(op=ast.Mult() | ast.FloorDiv()):
                return True
            case ast.UnaryOp():
                is_inferred = True
            case ast.Constant() | ast.Attribute():
                has_a_constant = any(axis.identity and size == shape[at] for axis, size in regrouping.pieces)
    old, new = [size for _, size in regrouping.pieces], [shape[at] for at in regrouping.positions]
    return is_inferred and has_a_constant and len(new) == 2 and not _cuts_across(old, new)


@dataclass(eq=False)
class _Scrambled(Suspicion):
    """It is a bug once a layer relies on the new axes. The shift of relative attention slices them first."""

    marks: frozenset[tuple[int, int]]
    """The identity and size of each scrambled axis."""
    is_transpose: bool
    """Whether the sizes are exactly those of a transpose, in which case more uses count as a bug."""

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        if operation.name in families.PRODUCTS and self._has_weights_for_each_entry(operation):
            return None
        # A group norm that is written out may have as many groups as the image has rows.
        relies = operation.name in _RELIES_ON_AXES or (operation.name in _NORMS and self.is_transpose)
        if relies or self._meets_an_ordered_tensor(operation):
            self.confirm(monitor)
            return None
        axes = zip(result.known.axes, result.shape, strict=True)
        pieces = [axis.pieces(size) for axis, size in axes]
        if operation.name in families.RESHAPES and any(self._count(each) > 1 for each in pieces):
            return None  # Flattening them again undoes it.
        left = sum(map(self._count, pieces))
        if operation.name in families.POINTWISE or left == len(self.marks):
            return self
        drops_an_axis = len(result.shape) < len(operation.shape) or len(self.marks) > 2
        if self.is_transpose and left and drops_an_axis and operation.name in _TELLS_AXES_APART:
            self.confirm(monitor)
        return None

    def _count(self, pieces: Sequence[Sized]) -> int:
        return sum((axis.identity, size) in self.marks for axis, size in pieces)

    def _has_weights_for_each_entry(self, operation: Operation) -> bool:
        """Tell whether each position has its own matrix, as in a capsule network. Any layout is learnable."""
        sizes, of_weights = Counter[int](), Counter[int]()
        for flow in operation.operands:
            axes = [*zip(flow.known.axes, flow.shape, strict=True)]
            if self in flow.suspicions:
                sizes = Counter(size for axis, size in axes if axis.origin is Origin.TANGLED)
            elif len(axes) > 2:
                of_weights.update(size for axis, size in axes if axis.origin is Origin.FEATURES)
        return sizes.total() > 1 and sizes <= of_weights

    def _meets_an_ordered_tensor(self, operation: Operation) -> bool:
        """Tell whether it is compared with, or added to, data of its shape that was not reshaped alike."""
        if operation.name not in families.PAIR_LOSSES and operation.name not in families.SUMS:
            return False
        flows = operation.operands[:2]
        others = [flow for flow in flows if not flow.is_under(_Scrambled)]
        if len(others) != 1 or flows[0].shape != flows[1].shape:
            return False
        is_error = operation.name in families.PAIR_LOSSES or (self.is_transpose and operation.name == "sub")
        return is_error or bool(others[0].traits & LEARNED)

    def at_port(self, monitor: Monitor) -> None:
        self.confirm(monitor)


# Two tensors in different orders


def at_pairing(operation: Operation, result: Flow, monitor: Monitor) -> None:
    """Compare the axes that an operation lines up: those of a sum, of a loss, of a stack of products."""
    name, flows = operation.name, operation.operands
    if len(flows) < 2 or (name not in _SHIFTS_AXES and _cannot_clash(flows[0].known, flows[1].known)):
        return
    is_loss = name in families.LOSSES or name in families.LOOKUPS or name == "getitem"
    for ours, theirs in _lined_up(operation):
        for (our, size), (their, other_size) in zip(reversed(ours), reversed(theirs), strict=False):
            if size == other_size != 1 and (conflict := _misaligned(our, their, size, is_loss)):
                rule = "broadcast" if not our.parts and len(ours) != len(theirs) else RULE
                got = conflict.got or " and ".join(map(shown, flows[:3]))
                monitor.report_at(operation, conflict._replace(got=got, rule=rule), "", flows[0])
                return


def _cannot_clash(first: Known, second: Known) -> bool:
    """Rule out most operations quickly. Axes that meet from the end can only clash by parts or by kinds."""
    for ours, theirs in zip(first.axes[::-1], second.axes[::-1], strict=False):
        if ours is not theirs and ((ours.parts and theirs.parts) or (ours.label and theirs.label)):
            return False
    return True


def _lined_up(operation: Operation) -> list[tuple[list[Sized], list[Sized]]]:
    """Return pairs of lists of axes that meet, counted from their ends."""
    name = operation.name
    flows = stacks(operation) if name in families.PRODUCTS else operation.operands[:3]
    ours, theirs, *more = ([*zip(flow.known.axes, flow.shape, strict=True)] for flow in flows)
    if name in families.ATTENTION:
        return [(ours[:-2], theirs[:-2]), (ours[:-2], more[0][:-2])]
    if name == "getitem":
        return [_indexed(operation, ours)]
    if name in families.CLASS_LOSSES and len(theirs) < len(ours):
        del ours[1:2]
    elif name in families.LOOKUPS:
        for at in operation.dims(1 if name == "gather" else 2, "dim") if ours else ():
            del ours[at], theirs[at]
    return [(ours, theirs)]


def _indexed(operation: Operation, axes: list[Sized]) -> tuple[list[Sized], list[Sized]]:
    """In `x[mask]` and in `x[arange(n), labels]`, the last index lines up with the rows."""
    given, flows = operation.args[1], operation.operands
    is_mask = given is operation.tensors[1] and given.dtype is torch.bool
    if not (is_mask or picks_from_each_row(operation)) or len(flows[-1].shape) != 1:
        return [], []
    return axes[:1], [(flows[-1].known.axes[0], flows[-1].shape[0])]


def picks_from_each_row(operation: Operation) -> bool:
    """Tell whether an indexing is `x[arange(n), labels]`."""
    given, flows = operation.args[1], operation.operands
    if not isinstance(given, tuple) or len(given) != 2 or len(flows) < 2:
        return False
    rows = operation.flow_of(given[0])
    return rows.known.axes == (RANGE,) if rows else isinstance(given[0], range)


def _misaligned(ours: Axis, theirs: Axis, size: int, by_identity: bool) -> Conflict | None:
    if ours.parts and theirs.parts:
        first, second = ours.pieces(size), theirs.pieces(size)
        if _are_in_other_orders(first, second, by_identity):
            return Conflict(
                "pairs two tensors that were flattened in different orders",
                "transpose one of them before it is flattened, or swap repeat and repeat_interleave",
                got=f"{_flattening(first)} against {_flattening(second)}",
            )
    elif _are_batch_and_time(ours, theirs):
        problem = "lines the batch axis of one tensor up with the time axis of the other"
        return Conflict(problem, "transpose or unsqueeze one of them, so that like axes meet")
    return None


def _are_batch_and_time(ours: Axis, theirs: Axis) -> bool:
    one, other = ours.kind, theirs.kind
    return (one is AxisKind.Batch and other is AxisKind.Time) or (
        one is AxisKind.Time and other is AxisKind.Batch
    )


def _are_in_other_orders(first: Sequence[Sized], second: Sequence[Sized], by_identity: bool) -> bool:
    ours, theirs = [size for _, size in first], [size for _, size in second]
    if sorted(ours) != sorted(theirs) or len(ours) < 2:
        return False
    if ours != theirs:
        places = [
            {(at, size) for at, (axis, size) in enumerate(each) if axis.is_whole_data}
            for each in (first, second)
        ]
        return any(size == other and theirs[at] != size for at, size in places[0] for _, other in places[1])
    # The sizes are the same by chance, so only names and identities tell.
    if any(_are_batch_and_time(our, their) for (our, _), (their, _) in zip(first, second, strict=True)):
        return True
    one, other = ([axis.identity for axis, _ in each] for each in (first, second))
    return by_identity and all(one) and one != other and sorted(one) == sorted(other)


def _flattening(pieces: Sequence[Sized]) -> str:
    return " x ".join(f"{axis.label}={size}" if axis.label else str(size) for axis, size in pieces)


# A layer that runs along the wrong axis


def has_heads_last(axes: Sequence[Axis]) -> bool:
    """Tell whether the axes are a batch, steps, and two that were split off the features."""
    are_split = all(axis.origin is Origin.PART and not axis.identity for axis in axes[2:])
    return len(axes) == 4 and axes[1].is_whole_data and are_split


def at_attention(operation: Operation, result: Flow, monitor: Monitor) -> None:
    """Find heads that were split off, but not moved in front of the sequence."""
    if has_heads_last(operation.operands[0].known.axes):
        monitor.report_at(operation, HEADS_LAST, "query", operation.operands[0])


def at_sequence_layer(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect an RNN or a `MultiheadAttention` that runs along what is usually the batch."""
    flow, at = operation.operands[0], sequence_axis(operation)
    if at is None or operation.position or flow.known.is_named or 1 in flow.shape[:2]:
        return None
    steps, samples = flow.known.axes[at], flow.known.axes[1 - at]
    hint, start = "set batch_first to match the input", f"is run along its axis of {flow.shape[at]}"
    if steps.origin is Origin.LEADING and samples.origin is Origin.STEPS:
        conflict = Conflict(f"{start}, but its tokens follow each other along the other", hint, rule=RULE)
        monitor.report_at(operation, conflict, "input", flow)
    if steps.origin is not Origin.LEADING or samples.origin is not Origin.DATA:
        return None
    conflict = Conflict(f"{start}, but the loss takes that axis for the samples", hint, rule=RULE)
    return _AcrossSamples(monitor.alarm(operation, conflict, "input", flow), steps.identity, samples.identity)


@dataclass(eq=False)
class _AcrossSamples(Suspicion):
    """It is a bug if the loss has an entry for each of the layer's steps, and none for its samples.

    A regression on the mean over the samples is the exception, since it may fit a curve to many runs.
    """

    steps: int
    samples: int
    is_averaged: bool = False

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        is_loss = operation.name in families.LOSSES
        flow = operation.operands[0] if is_loss else result
        axes = zip(flow.known.axes, flow.shape, strict=True)
        present = {piece.identity for axis, size in axes for piece, _ in axis.pieces(size)}
        if self.steps not in present:
            return None
        if self.samples in present:
            return None if is_loss else self
        if not is_loss:
            self.is_averaged |= operation.name in families.AVERAGES
            return self
        if not (self.is_averaged and operation.name in _REGRESSIONS):
            self.confirm(monitor)
        return None
