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
)
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import LOGARITHM, REPORTED, REWEIGHTED, Flow
from neuraltypes.graph.flow.tracking.known_types import Origin, covers
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.torch_internals.autograd_engine import unobserved
from neuraltypes.types.elements import ElementType, LogitsType, LogprobsType, ProbsType

RULE = "loss input"
_TOLERANCE = 0.05
"""How far the logarithm of a row's total probability may be from 0. It allows for bfloat16."""
_ROWS = 256
"""How many rows are enough to judge a tensor by its values."""

_WORDS = {LogprobsType: "log-probabilities", ProbsType: "probabilities", LogitsType: "logits"}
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
"""What each of torch's losses takes, with a hint for each kind of scores that it may get by mistake."""


def at_loss(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Judge the predictions that enter one of `TAKES`: by their meaning if it is known, else by value."""
    scores, flow = operation.tensors[0], operation.operands[0]
    port = "log_probs" if operation.name == "ctc_loss" else "input"
    if _is_contrastive(flow):
        return None
    conflict = _by_meaning(operation, flow) or _by_class_axis(operation, flow) or _one_class(operation, flow)
    may_be_normalised_later = isinstance(flow.known.elements, LogitsType)
    if conflict and operation.name == "nll_loss" and (result.shape or may_be_normalised_later):
        return _MayOnlyPick(monitor.alarm(operation, conflict, port, flow)).of(result, monitor)
    if conflict:
        monitor.report_at(operation, conflict, port, flow)
    elif has_values(scores) and flow.shape and not flow.traits & REPORTED:
        with unobserved():
            if operation.name == "cross_entropy":
                _look_for_probabilities(operation, monitor)
            elif isinstance(TAKES[operation.name][0], LogprobsType):
                return _look_for_logprobs(operation, port, result, monitor)
    return None


def _is_contrastive(flow: Flow) -> bool:
    """Tell whether these are log-probabilities of samples against samples, along either axis."""
    if not isinstance(flow.known.elements, LogprobsType) or len(flow.shape) != 2:
        return False
    return flow.shape[0] == flow.shape[1] and all(axis.identity for axis in flow.known.axes)


def _by_meaning(operation: Operation, flow: Flow) -> Conflict | None:
    (wanted, hints), actual = TAKES[operation.name], flow.known.elements
    for mistake, hint in hints.items():
        if isinstance(actual, mistake) and not covers(wanted, actual):
            return Conflict(f"holds {_in_words(actual)}, not {_in_words(wanted)}", hint, rule=RULE)
    return None


def _in_words(scores: ElementType) -> str:
    """Return plain words for a meaning, since an untyped program does not know `ProbsType`."""
    return next(text for sort, text in _WORDS.items() if isinstance(scores, sort))


def _class_axis(operation: Operation) -> int:
    rank = len(operation.shape)
    return min(1, rank - 1) if operation.name in families.CLASS_LOSSES else rank - 1


def _by_class_axis(operation: Operation, flow: Flow) -> Conflict | None:
    name, axes, at = operation.name, flow.known.axes, _class_axis(operation)
    normalised = flow.known.normalised_axes if isinstance(flow.known.elements, LogprobsType) else []
    if name == "kl_div":  # Any axis may hold its distributions, but hardly the samples.
        origins = [axis.origin for axis in axes]
        is_wrong = normalised == [0] and origins == [Origin.LEADING, Origin.FEATURES] and flow.shape[1] > 1
        return normalised_elsewhere(0, 1) if is_wrong else None
    if name not in ("cross_entropy", "nll_loss", "ctc_loss"):
        return None
    if normalised and at not in normalised:
        return normalised_elsewhere(normalised[0], at)
    if len(axes) > 2 and name != "ctc_loss" and axes[-1].origin is Origin.FEATURES and axes[1].is_whole_data:
        ours, theirs = ([axis.identity for axis in each.known.axes] for each in operation.operands[:2])
        has_steps_too = ours[1] in theirs and ours.count(ours[1]) == 1
        if len(theirs) < len(ours) and (has_steps_too or flow.shape[1] == flow.shape[-1] > 2):
            return _classes_last(flow)
    return None


def normalised_elsewhere(normalised: int, classes: int) -> Conflict:
    problem = f"is normalised along axis {normalised}, but the loss takes axis {classes} for the classes"
    return Conflict(problem, "give the softmax the axis of the classes", rule=RULE)


def _one_class(operation: Operation, flow: Flow) -> Conflict | None:
    """A softmax over one output is 1, whatever the model computes."""
    known = flow.known
    over = known.normalised_axes if isinstance(known.elements, (ProbsType, LogprobsType)) else []
    if operation.name == "cross_entropy" and flow.shape:
        over = [_class_axis(operation)]
    if not any(flow.shape[at] == 1 and known.axes[at].origin is Origin.FEATURES for at in over):
        return None
    hint = "use binary_cross_entropy_with_logits on the one output, or give the model one for each class"
    return Conflict("has a softmax over a single class, so the loss is constant", hint, rule=RULE)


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


def share_of_distributions(scores: Tensor, classes: int) -> Tensor:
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
        shares = share_of_distributions(scores, at)[None]
        monitor.judge(
            Reading(shares, lambda share: conflict if share == 1 else None), operation.name, "input", flow
        )
    if target.shape == scores.shape and scores.ndim == 1 and flow.known.axes[0].origin is Origin.LEADING:
        _look_for_binary_labels(operation, monitor)
    if target.shape == scores.shape and scores.ndim > 2 and has_values(target):
        shares = torch.stack([share_of_distributions(target, axis) for axis in (1, -1)])
        reading = Reading(shares, lambda first, last: _classes_last(flow) if first < last == 1 else None)
        monitor.judge(reading, operation.name, "input", flow)


def _look_for_binary_labels(operation: Operation, monitor: Monitor) -> None:
    """Given a vector of scores, the loss treats it as one sample, with a class for each entry."""
    hint = "use binary_cross_entropy_with_logits for one score for each sample"
    conflict = Conflict("has no axis of classes, so the softmax runs over the samples", hint, rule=RULE)
    if has_values(target := operation.tensors[1]):
        reading = Reading(target.sum()[None], lambda total: conflict if total > 1.5 else None)
        monitor.judge(reading, operation.name, "input", operation.operands[0])


def _computes(name: str | None) -> bool:
    return name is not None and name not in families.MOVES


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

    if name == "nll_loss":
        alarm = monitor.alarm(operation, NO_CONFLICT, port, flow)
        return _MayOnlyPick(alarm, reading=Reading(numbers, verdict)).of(result, monitor)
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
            conflict = Conflict(f"holds {_in_words(actual)}, not {_in_words(wanted)}", hint, rule=RULE)
            monitor.report_at(operation, conflict, "target", flow)
    elif has_values(target):

        def verdict(least: float, most: float, zeros: float) -> Conflict | None:
            # One-hot labels times an advantage may be negative, and are mostly zeros.
            fits = not most > _TOLERANCE if wants_logs else not least < -_TOLERANCE or zeros >= 0.5
            got = f"{shown(flow)}, with values from {least:.3g} to {most:.3g}"
            return None if fits else Conflict(f"does not hold {_in_words(wanted)}", hint, got=got, rule=RULE)

        with unobserved():
            numbers = torch.stack([*target.aminmax(), 1 - target.count_nonzero() / target.numel()])
            monitor.judge(Reading(numbers, verdict), name, "target", flow)


@dataclass(eq=False)
class _MayOnlyPick(Suspicion):
    """Follows the result of an `nll_loss` whose input is not log-probabilities.

    That is sound if the call only picks one entry of each row. The entries are then negated and used in a
    formula, or a `logsumexp` is added, which makes a cross entropy.
    """

    def of(self, loss: Flow, monitor: Monitor) -> Suspicion:
        """Put `loss` under this suspicion. Once it is a scalar, only a `logsumexp` can clear it."""
        if not loss.shape:
            monitor.unless_cleared.append(self)
        return self

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        if self in monitor.unless_cleared:
            if operation.name in families.SUMS and any(map(_is_logsumexp, operation.operands)):
                self.alarm = None
            return self
        factor = operation.argument(1) if operation.name in families.SCALINGS else None
        if operation.name not in _WEIGHTING or (isinstance(factor, int | float) and factor < 0):
            return None
        return self.of(result, monitor)


def _is_logsumexp(flow: Flow) -> bool:
    """Tell whether a tensor is a mean of `logsumexp`, which may be written out. A z-loss is not."""
    made_by = (each.operation for each in flow.history() if each.operation not in _BETWEEN)
    first, second = next(made_by, None), next(made_by, None)
    return first == "logsumexp" or (first, second) == ("log", "exp")


_WEIGHTING = families.MOVES | families.SCALINGS | families.AVERAGES | families.CHOICES | families.LOOKUPS
_BETWEEN = _WEIGHTING | families.SUMS | {None}
