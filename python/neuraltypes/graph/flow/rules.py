"""The table of what each operation does to the type of its first tensor."""

from collections.abc import Callable, Iterable
from numbers import Integral
from typing import Any

import torch
from torch import Tensor, nn

from neuraltypes.graph.flow.known_types import Axis, Known, LogWeights
from neuraltypes.graph.flow.operations import Operation
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.elements import ElementType, LogitsType, LogprobsType, MaskType, ProbsType

type Rule = Callable[[Known, Operation], Known | None]
"""Takes what is known about an operation's first tensor, and returns what is known about its result."""


def keep(known: Known, operation: Operation) -> Known:
    """The rule for an operation that changes neither the axes nor the meaning."""
    return known


# Meanings


def _cast(known: Known, operation: Operation) -> Known:
    """A cast to `bool` asks a question, as in `tokens.bool()`, so the answer may go by another name."""
    asks = operation.result.dtype is torch.bool and not isinstance(known.elements, MaskType)
    return known._replace(inferred=True) if asks else known


def is_factor(value: Any) -> bool:
    """Tell whether multiplying by `value` scales a tensor. A negative number makes something else of it."""
    if isinstance(value, Tensor):
        return value.ndim == 0 or (isinstance(value, nn.Parameter) and value.numel() == 1)
    return isinstance(value, int | float) and value > 0


def _scale(known: Known, operation: Operation) -> Known | None:
    if not is_factor(operation.argument(1, "other")):
        return None
    return known._replace(elements=LogWeights()) if isinstance(known.elements, LogprobsType) else known


def normalised_axis(operation: Operation) -> int | None:
    """Return the axis of a softmax. Without a `dim`, torch picks one by the rank."""
    rank = len(operation.shape)
    [axis] = operation.dims(1, "dim", "axis") or [0 if rank in (1, 3) else 1]
    return axis if rank else None


def _normalise(gives: ElementType) -> Rule:
    def rule(known: Known, operation: Operation) -> Known:
        over = normalised_axis(operation)
        axes = (
            Axis(normalised=True) if at == over and not axis.label else axis
            for at, axis in enumerate(known.axes)
        )
        return Known(tuple(axes), gives, inferred=True)

    return rule


def _convert(takes: type[ElementType], gives: ElementType) -> Rule:
    def rule(known: Known, operation: Operation) -> Known:
        return Known(known.axes, gives if isinstance(known.elements, takes) else None, inferred=True)

    return rule


# Axes


def _reordered(known: Known, order: Iterable[int]) -> Known:
    return known._replace(axes=tuple(known.axes[at] for at in order))


def _without(known: Known, dropped: Iterable[int]) -> Known:
    return _reordered(known, sorted(set(range(len(known.axes))).difference(dropped)))


def _transpose(known: Known, operation: Operation) -> Known:
    [first], [second] = operation.dims(1, "dim0", "axis0"), operation.dims(2, "dim1", "axis1")
    return _reordered(known, ({first: second, second: first}.get(at, at) for at in range(len(known.axes))))


def _transpose_matrices(known: Known, operation: Operation) -> Known:
    return known._replace(axes=known.axes[:-2] + known.axes[-2:][::-1])


def _reverse(known: Known, operation: Operation) -> Known:
    return known._replace(axes=known.axes[::-1])


def _permute(known: Known, operation: Operation) -> Known:
    spread = len(operation.args) > 2
    return _reordered(known, operation.args[1:] if spread else operation.dims(1, "dims"))


def _move(known: Known, operation: Operation) -> Known:
    moves = dict(zip(operation.dims(2, "destination"), operation.dims(1, "source"), strict=True))
    others = (at for at in range(len(known.axes)) if at not in moves.values())
    return _reordered(known, (moves[at] if at in moves else next(others) for at in range(len(known.axes))))


def _squeeze(known: Known, operation: Operation) -> Known:
    shape, spread = operation.shape, operation.args[1:] if len(operation.args) > 2 else ()
    named = [dim % len(shape) for dim in spread] or operation.dims(1, "dim", "axis") or range(len(shape))
    return _without(known, (at for at, size in enumerate(shape) if size == 1 and at in named))


def _unsqueeze(known: Known, operation: Operation) -> Known:
    at = operation.argument(1, "dim", "axis") % operation.result.ndim
    return known._replace(axes=(*known.axes[:at], Axis(), *known.axes[at:]))


def _select(known: Known, operation: Operation) -> Known:
    return _without(known, operation.dims(1, "dim", "axis") or [0])


def _look_up(known: Known, operation: Operation) -> Known:
    """The axis that is looked up becomes whatever the axis of the indices is."""
    named = operation.dims(1, "dim")
    return known._replace(axes=tuple(Axis() if at in named else axis for at, axis in enumerate(known.axes)))


def _broadcast(known: Known, operation: Operation) -> Known:
    return known._replace(axes=(Axis(),) * (operation.result.ndim - len(known.axes)) + known.axes)


def _reshape(known: Known, operation: Operation) -> Known | None:
    """Sizes cannot tell where the axes went. A view under another dtype has other values."""
    return None if isinstance(operation.argument(1, "dtype"), torch.dtype) else known._replace(axes=())


def _index(known: Known, operation: Operation) -> Known:
    index = operation.args[1]
    parts = index if isinstance(index, tuple) else (index,)
    lookups = [part for part in parts if not (part is None or part is ... or isinstance(part, slice))]
    arrays = [part for part in lookups if not _is_position(part)]
    # Beside other indices, an array may move to the front, and a mask may stand for several axes.
    if arrays and (len(lookups) > 1 or getattr(arrays[0], "ndim", None) != 1):
        return known._replace(axes=())
    remaining, axes = list(known.axes), []
    for position, part in enumerate(parts):
        if part is None:
            axes.append(Axis())
        elif part is ...:
            later = sum(other is not None for other in parts[position + 1 :])
            axes += [remaining.pop(0) for _ in range(len(remaining) - later)]
        elif isinstance(part, slice):
            axes.append(remaining.pop(0))
            if axes[-1].kind is AxisKind.Time and part.step not in (None, 1) and _has_a_rate(known):
                known = Known(known.axes)
        else:
            remaining.pop(0)
            axes += [Axis()] * len(arrays)
    return known._replace(axes=(*axes, *remaining))


def _is_position(index: Any) -> bool:
    if isinstance(index, Tensor):
        return index.ndim == 0 and index.dtype is not torch.bool
    return isinstance(index, Integral) and not isinstance(index, bool)


def _has_a_rate(known: Known) -> bool:
    return known.elements is not None and any(known.elements.type_parameters.values())


def _reduce(position: int = 1, keeps: tuple[type[ElementType], ...] = ()) -> Rule:
    """Return the rule for a reduction with its `dim` at `position`, which leaves the meanings in `keeps`."""

    def rule(known: Known, operation: Operation) -> Known | None:
        given, result = operation.argument(position, "dim", "axis", "other"), operation.result
        if isinstance(given, Tensor) and given.ndim:  # As in `torch.max(x, y)`.
            return None
        if result.ndim < len(known.axes):
            known = _without(known, operation.dims(position, "dim", "axis")) if result.ndim else known
        holds = isinstance(known.elements, keeps) and result.is_floating_point()  # The others are indices.
        return Known(known.axes, known.elements if holds else None, inferred=True)

    return rule


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, Rule] = {
    **_each("to type type_as as_tensor asarray tensor", _cast),
    **_each("float double half bfloat16 long int short char byte bool", _cast),
    **_each("clone copy deepcopy contiguous cpu cuda xpu pin_memory detach data requires_grad", keep),
    **_each("dropout dropout1d dropout2d dropout3d feature_dropout", keep),
    **_each("alpha_dropout feature_alpha_dropout", keep),
    **_each("mul multiply rmul div divide true_divide floor_divide floordiv", _scale),
    **_each("narrow chunk split split_with_sizes tensor_split", keep),
    **_each("transpose swapaxes swapdims", _transpose),
    **_each("mT", _transpose_matrices),
    **_each("T t", _reverse),
    **_each("permute", _permute),
    **_each("movedim moveaxis", _move),
    **_each("squeeze", _squeeze),
    **_each("unsqueeze", _unsqueeze),
    **_each("getitem", _index),
    **_each("select unbind", _select),
    **_each("index_select gather", _look_up),
    **_each("expand expand_as broadcast_to repeat", _broadcast),
    **_each("view view_as reshape reshape_as flatten unflatten", _reshape),
    **_each("mean nanmean median max min amax amin", _reduce(keeps=(ElementType,))),
    **_each("sum nansum", _reduce(keeps=(LogitsType,))),
    **_each("prod logsumexp std var argmax argmin any all count_nonzero", _reduce()),
    **_each("norm linalg_norm linalg_vector_norm", _reduce(position=2)),
    **_each("softmax", _normalise(ProbsType())),
    **_each("log_softmax", _normalise(LogprobsType())),
    **_each("log", _convert(ProbsType, LogWeights())),
    **_each("exp", _convert(LogprobsType, ProbsType())),
}
"""The rule for each operation, by its name without underscores around it. Any other loses the type.

Where a rule's `axes` are not as many as those of the result, they count as unknown.
"""
BUILT_IN = frozenset(RULES.values())
