"""The rule "loss input": a loss is given another sort of scores than it takes."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from neuraltypes.graph.flow.detectors.alarms import (
    NO_CONFLICT,
    Conflict,
    Monitor,
    Reading,
    Suspicion,
    has_values,
    shown,
    unseen,
)
from neuraltypes.graph.flow.places import user_location
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import LOGARITHM, REPORTED, REWEIGHTED, Flow
from neuraltypes.graph.flow.tracking.known_types import Origin, covers
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.types.elements import ElementType, LogitsType, LogprobsType, ProbsType

RULE = "loss input"
_TOLERANCE = 0.05
"""How far the logarithm of a row's total probability may be from 0. It allows for bfloat16."""
_ROWS = 256
"""How many rows are enough to judge a tensor by its values."""

_NO_SOFTMAX = "pass the logits: this loss normalises them itself"
_LOG_SOFTMAX = "input.log_softmax(dim) over the classes"
_TO_LOGPROBS = {LogitsType: _LOG_SOFTMAX, ProbsType: "use log_softmax, not softmax"}

TAKES: dict[str, tuple[ElementType, dict[type[ElementType], str]]] = {
    **dict.fromkeys(
        ["cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"],
        (LogitsType(), {ProbsType: _NO_SOFTMAX}),
    ),
    "binary_cross_entropy": (ProbsType(), {LogitsType: "use binary_cross_entropy_with_logits"}),
    **dict.fromkeys(["nll_loss", "ctc_loss", "kl_div"], (LogprobsType(), _TO_LOGPROBS)),
}
"""What each of torch's losses takes, with the hint for each thing that it is given by mistake."""


def at_loss(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Judge the predictions that enter one of `TAKES`: by their meaning if it is known, else by value."""
    scores, flow = operation.tensors[0], operation.operands[0]
    port = "log_probs" if operation.name == "ctc_loss" else "input"
    conflict = _by_meaning(operation, flow) or _by_class_axis(operation, flow)
    if conflict and operation.name == "nll_loss" and result.shape:
        return _Picked(monitor.alarm(operation, conflict, port, flow))
    if conflict:
        monitor.object_to(operation, conflict, port, flow)
    elif has_values(scores) and flow.shape and not flow.traits & REPORTED:
        with unseen():
            if operation.name == "cross_entropy":
                _look_for_probabilities(operation, monitor)
            elif isinstance(TAKES[operation.name][0], LogprobsType):
                return _look_for_logprobs(operation, port, result, monitor)
    return None


def _by_meaning(operation: Operation, flow: Flow) -> Conflict | None:
    (wanted, hints), actual = TAKES[operation.name], flow.known.elements
    for mistake, hint in hints.items():
        if isinstance(actual, mistake) and not covers(wanted, actual):
            return Conflict(f"holds {actual!r}, not {wanted!r}", hint, rule=RULE)
    return None


def _class_axis(operation: Operation) -> int:
    rank = len(operation.shape)
    return min(1, rank - 1) if operation.name in families.CLASS_LOSSES else rank - 1


def _by_class_axis(operation: Operation, flow: Flow) -> Conflict | None:
    axes, at = flow.known.axes, _class_axis(operation)
    if operation.name not in ("cross_entropy", "nll_loss", "ctc_loss") or not axes:
        return None
    normalised = [each for each, axis in enumerate(axes) if axis.normalised]
    if isinstance(flow.known.elements, LogprobsType) and normalised and at not in normalised:
        problem = f"is normalised along axis {normalised[0]}, but the loss takes axis {at} for the classes"
        return Conflict(problem, "give log_softmax the axis of the classes", rule=RULE)
    if len(axes) > 2 and operation.name != "ctc_loss" and axes[-1].origin is Origin.FEATURES:
        target = operation.operands[1]
        ours, theirs = ([axis.identity for axis in each.known.axes] for each in (flow, target))
        if (
            len(theirs) < len(ours)
            and axes[1].is_whole_data
            and ours[1] in theirs
            and ours.count(ours[1]) == 1
        ):
            return _classes_last(flow)
    return None


def _classes_last(flow: Flow) -> Conflict:
    problem = "has its classes last, but the loss takes axis 1 for them"
    return Conflict(problem, "input.movedim(-1, 1), or flatten the other axes", got=shown(flow), rule=RULE)


def _rows(scores: Tensor, *classes: int) -> Tensor:
    """Return a matrix of some rows from all over `scores`, with the classes as its columns."""
    rows = scores.detach().movedim(classes, tuple(range(-len(classes), 0)))
    others, room = rows.ndim - len(classes), _ROWS
    steps = []
    for size in rows.shape[:others]:
        steps.append(slice(None, None, -(-size // room)))
        room = max(room // min(size, room), 1)
    return rows[tuple(steps)].flatten(others).reshape(-1, rows.shape[others:].numel()).float()


def _share_of_distributions(scores: Tensor, classes: int) -> Tensor:
    """Return the share of the rows that are not negative and sum to 1."""
    rows = _rows(scores, classes)
    return (((rows.sum(1) - 1).abs() < 0.01) & (rows.amin(1) >= 0)).float().mean()


def _look_for_probabilities(operation: Operation, monitor: Monitor) -> None:
    """Find a softmax that was written out, and soft targets that show the classes to be elsewhere."""
    (scores, target, *_), flow, at = operation.tensors, operation.operands[0], _class_axis(operation)
    maker = next((each.operation for each in flow.history() if _computes(each.operation)), None)
    if maker not in families.LAYERS and flow.known.elements is None and flow.shape[at] > 1:
        conflict = Conflict(
            "holds probabilities, not logits",
            _NO_SOFTMAX,
            got=f"{shown(flow)}, whose rows are not negative and sum to 1",
            rule=RULE,
        )
        shares = _share_of_distributions(scores, at)[None]
        monitor.judge(
            Reading(shares, lambda share: conflict if share == 1 else None), operation.name, "input", flow
        )
    if target.shape == scores.shape and scores.ndim > 2 and has_values(target):
        shares = torch.stack([_share_of_distributions(target, axis) for axis in (1, -1)])
        reading = Reading(shares, lambda first, last: _classes_last(flow) if first < last == 1 else None)
        monitor.judge(reading, operation.name, "input", flow)


def _computes(name: str | None) -> bool:
    return name is not None and name not in _MOVES


_MOVES = families.VIEWS | families.SLICES | families.CASTS | families.DUPLICATES


def _look_for_logprobs(operation: Operation, port: str, result: Flow, monitor: Monitor) -> Suspicion | None:
    scores, flow, name = operation.tensors[0], operation.operands[0], operation.name
    rank, at, axes = scores.ndim, _class_axis(operation), flow.known.axes
    if flow.traits & REWEIGHTED or (name == "kl_div" and flow.traits & LOGARITHM):
        return None  # A focal or weighted loss, or a divergence that is summed from its terms.
    if isinstance(flow.known.elements, LogprobsType) and axes[at].normalised and not axes[at].parts:
        return None
    # `kl_div` works element by element, so a distribution may lie along any axis or over a whole map.
    options = [(at,)]
    if name == "kl_div":
        options = [(each,) for each in range(rank)] + [(*range(each, rank),) for each in range(rank - 1)]
    totals = [_rows(scores, *classes).logsumexp(1) for classes in options]
    share = torch.stack([(total.abs() < _TOLERANCE).float().mean() for total in totals]).amax()
    numbers = torch.stack([share, totals[at if name == "kl_div" else 0][0].exp()])

    def verdict(share: float, total: float) -> Conflict | None:
        if share > 0.25 or math.isnan(total):  # Rows of padding may be anything. NaN has a rule of its own.
            return None
        got = f"{shown(flow)}; the probabilities of its first row would sum to {total:.3g}, not 1"
        return Conflict(f"does not hold log-probabilities along axis {at}", _LOG_SOFTMAX, got=got, rule=RULE)

    if name == "nll_loss" and result.shape:
        return _Picked(monitor.alarm(operation, NO_CONFLICT, port, flow), reading=Reading(numbers, verdict))
    monitor.judge(Reading(numbers, verdict), name, port, flow)
    return None


def at_target(operation: Operation, result: Flow, monitor: Monitor) -> None:
    """Judge the distribution that `kl_div` or `cross_entropy` is given as its target."""
    target, flow, name = operation.tensors[1], operation.operands[1], operation.name
    if not target.is_floating_point():
        return
    wants_logs = name == "kl_div" and operation.argument(5, "log_target")
    wanted, actual = LogprobsType() if wants_logs else ProbsType(), flow.known.elements
    hint = "target.log_softmax(dim) of the logits" if wants_logs else "target.softmax(dim) of the logits"
    if name == "kl_div" and isinstance(actual, ProbsType if wants_logs else LogprobsType):
        hint = f"pass log_target={not wants_logs}"
    if isinstance(actual, (LogitsType, ProbsType, LogprobsType)):
        if not covers(wanted, actual):
            conflict = Conflict(f"holds {actual!r}, not {wanted!r}", hint, rule=RULE)
            monitor.object_to(operation, conflict, "target", flow)
    elif has_values(target):

        def verdict(least: float, most: float) -> Conflict | None:
            fits = not most > _TOLERANCE if wants_logs else not least < -_TOLERANCE
            got = f"{shown(flow)}, with values from {least:.3g} to {most:.3g}"
            return None if fits else Conflict(f"does not hold {wanted!r}", hint, got=got, rule=RULE)

        with unseen():
            monitor.judge(Reading(torch.stack(target.aminmax()), verdict), name, "target", flow)


@dataclass(eq=False)
class _Picked(Suspicion):
    """`nll_loss` without a reduction also serves to pick one entry of each row, which is then negated."""

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        factor = operation.argument(1) if operation.name in families.SCALINGS else None
        if operation.name not in _WEIGHTING or (isinstance(factor, int | float) and factor < 0):
            return None
        if result.shape:
            return self
        self.confirm(monitor)
        return None


_WEIGHTING = _MOVES | families.SCALINGS | families.AVERAGES | families.CHOICES | families.LOOKUPS


def at_normalisation(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect a softmax or a sigmoid of probabilities."""
    if operation.name != "logsumexp":
        result.location = user_location()
    flow = operation.operands[0]
    if not isinstance(flow.known.elements, ProbsType) or not operation.result.requires_grad:
        return None
    conflict = Conflict(
        "holds ProbsType, not LogitsType, so the loss gets scores that were normalised twice",
        "pass the logits, and remove the earlier softmax or sigmoid",
        rule=RULE,
    )
    was_softmax = any(axis.normalised for axis in flow.known.axes)
    is_repeated = was_softmax != (operation.name in families.SIGMOIDS)
    return _NormalisedTwice(monitor.alarm(operation, conflict, "input", flow), is_repeated)


@dataclass(eq=False)
class _NormalisedTwice(Suspicion):
    """It is a bug on the way to a loss. As the weights of attention or of experts, it may be meant."""

    is_repeated: bool
    """Whether it is the same function twice. A softmax of sigmoids is only a bug in a likelihood."""

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        name = operation.name
        if name in families.LAYERS or not operation.result.requires_grad:
            return None
        for tensor, flow in zip(operation.tensors, operation.operands, strict=True):
            is_other = self not in flow.suspicions and not isinstance(flow.known.elements, ProbsType)
            if is_other and tensor.requires_grad and flow.shape:
                return None
        if name in families.LOSSES or not result.shape:
            if self.is_repeated or name in TAKES or result.traits & LOGARITHM:
                self.confirm(monitor)
            return None
        return self
