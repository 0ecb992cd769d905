"""The rule "meaning": what is known about a tensor contradicts the port or the layer that it enters."""

import functools
from collections.abc import Iterable

from neuraltypes.graph.flow.detectors.alarms import Conflict, Monitor
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.elementwise import SCORES, SIGNALS, is_statistic, normalised_axis
from neuraltypes.graph.flow.tracking.flows import Flow
from neuraltypes.graph.flow.tracking.known_types import Axis, Known, Origin, covers
from neuraltypes.graph.flow.tracking.layers import channel_axis, sequence_axis
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.types import elements
from neuraltypes.types.axes import AxisKind, AxisKindAbstract
from neuraltypes.types.comparison import NeuralTypeComparisonResult as Result
from neuraltypes.types.elements import ElementType, conflicting_parameters
from neuraltypes.types.mismatches import explain_mismatch
from neuraltypes.types.neural_type import compare_kinds

_DTYPES = (elements.BoolType, elements.IntType, elements.FloatType)
_MISTAKEN = (SCORES, SIGNALS, (elements.MelSpectrogramType, elements.MFCCSpectrogramType))
"""Within each group, one meaning is easily passed for another, and plain arithmetic does not convert them."""
_REORDERED = "has its axes in another order"

type _Names = tuple[tuple[str, AxisKindAbstract], ...]


def at_input(stated: Known, found: Known, name: str) -> Conflict | None:
    """Judge a tensor as the checker would if it still had its tag, but let unknown parts pass."""
    if conflict := _about_axes(stated, found, name, may_rename=found.computed):
        return conflict
    wanted, actual = stated.elements, found.elements
    if wanted is None or actual is None or covers(wanted, actual):
        differ = False
    elif found.inferred or type(wanted) in _DTYPES or type(actual) in _DTYPES:
        is_mistaken = any(_differ(wanted, actual, group) for group in _MISTAKEN)
        differ = _has_other_parameters(wanted, actual) or (
            is_mistaken and not _serve_as_logits(wanted, actual)
        )
    else:
        differ = wanted.compare(actual) is not Result.LESS
    return _about_elements(stated, found, name) if differ else _late_softmax(stated, found)


def at_output(stated: Known, found: Known, name: str) -> Conflict | None:
    """A function may rename what it returns, but not reorder its axes or mistake one score for another."""
    if conflict := _about_axes(stated, found, name, may_rename=True):
        return conflict
    wanted, actual = stated.elements, found.elements
    if wanted is not actual and _differ(wanted, actual, SCORES) and not _serve_as_logits(wanted, actual):
        return _about_elements(stated, found, name)
    return _late_softmax(stated, found)


def lost_batch(stated: Known, found: Flow, inputs: Iterable[Flow]) -> Conflict | None:
    """Find a result that has the time axis in place of the batch. Its shape fits if both are as long."""
    batch = stated.axes_of(AxisKind.Batch)
    if len(batch) != 1 or batch[0] not in found.known.axes_of(AxisKind.Time):
        return None
    sizes = [flow.shape[at] for flow in inputs for at in flow.known.axes_of(AxisKind.Batch)]
    if found.shape[batch[0]] not in sizes or found.known.axes_of(AxisKind.Batch):
        return None
    return Conflict(
        "has the time axis in the place of the batch", "reduce or index the time axis, not the batch"
    )


def _serve_as_logits(wanted: ElementType | None, actual: ElementType | None) -> bool:
    return isinstance(actual, elements.LogprobsType) and isinstance(wanted, elements.LogitsType)


def _differ(wanted: ElementType | None, actual: ElementType | None, group: tuple[type, ...]) -> bool:
    """Tell whether they are two different members of the group."""
    ours, theirs = ({sort for sort in group if isinstance(each, sort)} for each in (wanted, actual))
    return bool(ours and theirs and not ours & theirs)


def _has_other_parameters(wanted: ElementType, actual: ElementType) -> bool:
    are_related = isinstance(actual, type(wanted)) or isinstance(wanted, type(actual))
    return are_related and bool(conflicting_parameters(wanted, actual))


def _about_axes(stated: Known, found: Known, name: str, may_rename: bool) -> Conflict | None:
    ours, theirs = stated.names, found.names
    if ours == theirs:
        return None
    for at in stated.axes_of(AxisKind.Batch):
        if found.axes[at].origin is Origin.ADDED and stated.axes[at].kind is AxisKind.Any:
            return None  # The samples were made the steps of one sequence on purpose.
    features = tuple([at for at, axis in enumerate(found.axes) if axis.origin is Origin.FEATURES])
    return _about_names(ours, theirs, features, name, may_rename)


@functools.lru_cache(maxsize=1024)
def _about_names(
    ours: _Names, theirs: _Names, features: tuple[int, ...], name: str, may_rename: bool
) -> Conflict | None:
    stated, found = (Known(tuple(Axis(*each) for each in names)) for names in (ours, theirs))
    port, tag = stated.as_type(), found.as_type()
    comparison = compare_kinds(port.dims, tag.dims)
    if comparison is Result.TRANSPOSE_SAME or (comparison is Result.INCOMPATIBLE and not may_rename):
        problem, hint = explain_mismatch(port, tag, name)
        return Conflict(problem, hint or "check which axes the operations on the way move or drop")
    if order := _reordered_by_name(stated, found):
        return Conflict(_REORDERED, f"{name}.permute{tuple(order)}")
    if swap := _swapped_with_features(stated, found, features):
        return Conflict(_REORDERED, f"{name}.transpose{swap}")
    return None


def _reordered_by_name(stated: Known, found: Known) -> list[int] | None:
    """Return the permutation by names, for axes whose kinds cannot show it, as in `B V T` or `t b`."""
    ours, theirs = ([axis.label for axis in known.axes] for known in (stated, found))
    if "" in ours or len(set(ours)) < len(ours) or set(ours) != set(theirs):
        return None
    moved = any(our.kind is not their.kind for our, their in zip(stated.axes, found.axes, strict=True))
    moved = moved or stated.axes_of(AxisKind.Batch) != found.axes_of(AxisKind.Batch)
    return [theirs.index(label) for label in ours] if moved else None


def _swapped_with_features(stated: Known, found: Known, features: tuple[int, ...]) -> tuple[int, int] | None:
    """Return two axes to swap, if the batch is misplaced or a layer's features stand in place of time."""
    for role in AxisKind.Batch, AxisKind.Time:
        ours, theirs = stated.axes_of(role), found.axes_of(role)
        if len(ours) == len(theirs) == 1 and ours != theirs:
            is_the_same_axis = stated.axes[ours[0]].label == found.axes[theirs[0]].label
            if is_the_same_axis and (role is AxisKind.Batch or ours[0] in features):
                return min(*ours, *theirs), max(*ours, *theirs)
    return None


def _about_elements(stated: Known, found: Known, name: str) -> Conflict:
    problem, hint = explain_mismatch(stated.as_type(), found.with_axes(stated.axes).as_type(), name)
    return Conflict(problem, hint or f"pass {stated.elements!r}, or correct one of the declarations")


def _late_softmax(stated: Known, found: Known) -> Conflict | None:
    """Find an earlier softmax over an axis that had no name then, and that this port calls the batch."""
    if isinstance(found.elements, SCORES):
        for at, axis in enumerate(found.axes):
            if axis.normalised and not (axis.label or axis.parts) and _is_the_batch(stated, at):
                return _OVER_BATCH._replace(problem="comes from a softmax over its batch axis")
    return None


def _is_the_batch(known: Known, axis: int | None) -> bool:
    """Among two batch axes, as in a contrastive loss, either may be normalised or summed over."""
    return known.axes_of(AxisKind.Batch) == [axis]


_OVER_BATCH = Conflict(
    "is normalised over its batch axis, which mixes the samples",
    "give the softmax the axis of the classes, such as dim=-1",
)


def at_softmax(operation: Operation, result: Flow, monitor: Monitor) -> None:
    flow = operation.operands[0]
    if flow.known.is_named:
        monitor.on_order_checked()
        if _is_the_batch(flow.known, normalised_axis(operation)):
            monitor.report_at(operation, _OVER_BATCH, "input", flow)


def at_mixture(operation: Operation, result: Flow, monitor: Monitor) -> None:
    """Signals of different rates must not be added, joined or compared."""
    first = operation.operands[0]
    if (ours := first.known.elements) is None or not isinstance(ours, SIGNALS) or is_statistic(first):
        return
    for flow in operation.operands[1:]:
        theirs = flow.known.elements
        if theirs is not None and not is_statistic(flow) and _has_other_parameters(ours, theirs):
            conflict = Conflict(f"mixes {ours!r} with {theirs!r}", "resample one of them first")
            monitor.report_at(operation, conflict, "", flow)
            return


def at_layer(operation: Operation, result: Flow, monitor: Monitor) -> None:
    """Each of torch's layers mixes the entries along one axis, which must not be the batch."""
    flow, name = operation.operands[0], operation.name
    if operation.position or not flow.known.is_named:
        return
    at: int | None = len(flow.shape) - 1
    role, hint = "features", "move the axes into the order that the layer takes"
    if name in families.CONVOLUTIONS or name in families.CHANNEL_NORMS:
        at, role = channel_axis(operation) if name in families.CONVOLUTIONS else 1, "channels"
    elif name == "scaled_dot_product_attention":
        at, role = len(flow.shape) - 2, "sequence"
    elif name == "ctc_loss":
        at, role, hint = 0, "frames", "log_probs.transpose(0, 1)"
    elif name in families.RECURRENT or name in families.ATTENTION:
        at, role, hint = sequence_axis(operation), "sequence", "set batch_first to match the input"
    monitor.on_order_checked()
    if at is not None and _is_the_batch(flow.known, at) and flow.shape[at] > 1:
        problem = f"has its batch axis where the layer takes the {role}, which mixes the samples"
        monitor.report_at(operation, Conflict(problem, hint), "input", flow)
