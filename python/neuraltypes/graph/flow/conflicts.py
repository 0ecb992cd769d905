"""Decides whether what is known about a tensor contradicts a port, or the torch function that it enters."""

from typing import NamedTuple

from neuraltypes.graph.flow.known_types import Known, covers
from neuraltypes.types.comparison import NeuralTypeComparisonResult as Result
from neuraltypes.types.elements import (
    BoolType,
    ElementType,
    FloatType,
    IntType,
    LogitsType,
    LogprobsType,
    ProbsType,
)
from neuraltypes.types.mismatches import explain_mismatch
from neuraltypes.types.neural_type import compare_kinds

_SCORES = (LogitsType, ProbsType, LogprobsType)
_DTYPES = (BoolType, IntType, FloatType)


class Conflict(NamedTuple):
    problem: str
    """A phrase that follows the name of the tensor."""
    hint: str
    expected: str | None = None
    got: str | None = None


def at_input(stated: Known, found: Known, name: str) -> Conflict | None:
    """Judge a tensor as the checker would if it still had its tag, but excuse what is merely vague."""
    if conflict := _about_axes(stated, found, name, (Result.TRANSPOSE_SAME, Result.INCOMPATIBLE)):
        return conflict
    wanted, actual = stated.elements, found.elements
    if wanted is None or actual is None or covers(wanted, actual):
        differ = False
    elif found.inferred or type(wanted) in _DTYPES or type(actual) in _DTYPES:
        differ = _scores_differ(wanted, actual)
    else:
        differ = wanted.compare(actual) is not Result.LESS
    return _about_elements(stated, found, name) if differ else _late_softmax(stated, found)


def at_output(stated: Known, found: Known, name: str) -> Conflict | None:
    """A function may rename what it returns, but not reorder its axes or mistake one score for another."""
    if conflict := _about_axes(stated, found, name, (Result.TRANSPOSE_SAME,)):
        return conflict
    are_logits = isinstance(found.elements, LogprobsType) and isinstance(stated.elements, LogitsType)
    if _scores_differ(stated.elements, found.elements) and not are_logits:
        return _about_elements(stated, found, name)
    return _late_softmax(stated, found)


def _scores_differ(wanted: ElementType | None, actual: ElementType | None) -> bool:
    """Tell whether they are two different ones of logits, probabilities and log-probabilities."""
    ours, theirs = ({sort for sort in _SCORES if isinstance(each, sort)} for each in (wanted, actual))
    return bool(ours and theirs and not ours & theirs)


def _reordered_by_name(stated: Known, found: Known) -> list[int] | None:
    """`B V T` has the kinds of `B T V` wherever both have one, and `b t` has none, so the names tell."""
    ours, theirs = ([axis.label for axis in known.axes] for known in (stated, found))
    if "" in ours or len(set(ours)) < len(ours) or set(ours) != set(theirs):
        return None
    moved = any(our.kind is not their.kind for our, their in zip(stated.axes, found.axes, strict=True))
    moved = moved or stated.batch_axes() != found.batch_axes()
    return [theirs.index(label) for label in ours] if moved else None


def _about_axes(stated: Known, found: Known, name: str, among: tuple[Result, ...]) -> Conflict | None:
    """Return the conflict if comparing the kinds of the axes gives one of `among`."""
    if stated.axes == found.axes:
        return None
    port, tag = Known(stated.axes).as_type(), Known(found.axes).as_type()
    if compare_kinds(port.dims, tag.dims) in among:
        problem, hint = explain_mismatch(port, tag, name)
        return Conflict(problem, hint or "check which axes the operations on the way move or drop")
    if order := _reordered_by_name(stated, found):
        return Conflict("has its axes in another order", f"{name}.permute{tuple(order)}")
    return None


def _about_elements(stated: Known, found: Known, name: str) -> Conflict:
    problem, hint = explain_mismatch(stated.as_type(), found._replace(axes=stated.axes).as_type(), name)
    return Conflict(problem, hint or f"pass {stated.elements!r}, or correct one of the declarations")


def _late_softmax(stated: Known, found: Known) -> Conflict | None:
    """Only now does a port say what the axis of an earlier softmax is."""
    if any(axis.normalised and over_batch(stated, at) for at, axis in enumerate(found.axes)):
        return OVER_BATCH._replace(problem="comes from a softmax over its batch axis")
    return None


def over_batch(known: Known, axis: int | None) -> bool:
    """Tell whether `axis` is the batch. Among two batch axes, as in a contrastive loss, either will do."""
    return known.batch_axes() == [axis]


OVER_BATCH = Conflict(
    "is normalised over its batch axis, which mixes the samples",
    "give the softmax the axis of the classes, such as dim=-1",
)

_NO_SOFTMAX = "pass the logits: this loss normalises them itself"
_TO_LOGPROBS = {
    LogitsType: "input.log_softmax(dim) over the classes",
    ProbsType: "use log_softmax, not softmax",
}

LOSSES: dict[str, tuple[ElementType, dict[type[ElementType], str]]] = {
    "cross_entropy": (LogitsType(), {ProbsType: _NO_SOFTMAX}),
    "binary_cross_entropy_with_logits": (LogitsType(), {ProbsType: _NO_SOFTMAX}),
    "binary_cross_entropy": (ProbsType(), {LogitsType: "use binary_cross_entropy_with_logits"}),
    **dict.fromkeys(["nll_loss", "ctc_loss", "kl_div"], (LogprobsType(), _TO_LOGPROBS)),
}
"""What each of torch's losses takes, with the hint for each thing that it is given by mistake."""


def at_loss(loss: str, actual: ElementType | None) -> Conflict | None:
    """Judge the predictions that enter one of `LOSSES`."""
    wanted, hints = LOSSES[loss]
    for mistake, hint in hints.items():
        if isinstance(actual, mistake) and not covers(wanted, actual):
            return Conflict(f"holds {actual!r}, not {wanted!r}", hint)
    return None
