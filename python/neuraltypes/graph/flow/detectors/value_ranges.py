"""The rule "values": values that contradict a declared meaning, or that an operation cannot take."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

from neuraltypes.graph.flow.detectors.alarms import Conflict, Monitor, Reading, has_values, shown
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import LEARNED, REPORTED, Flow
from neuraltypes.graph.flow.tracking.known_types import Known
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.running.roles import INTEGERS, LENGTHS, is_named_for, stem_of
from neuraltypes.torch_internals.autograd_engine import unobserved
from neuraltypes.types.axes import AxisKind
from neuraltypes.types.elements import LogprobsType, ProbsType

RULE = "values"
_ROUNDING = 0.02
"""How far a value may be outside its range. It allows for sums in bfloat16."""
_ANY = float("inf")
_ANY_SEQUENCE = families.named("x input seq sequence valid src source frame feat feature enc encoded encoder")


class Declared(NamedTuple):
    """A tensor at a port, with what the port says about it."""

    port: str
    tensor: Tensor
    stated: Known
    flow: Flow


def _range(tensor: Tensor, least: float, most: float, conflict: Conflict) -> Reading:
    """Return a reading that gives `conflict` if a value is out of the range. NaN has a rule of its own."""

    def verdict(low: float, high: float) -> Conflict | None:
        if low < least or high > most:
            return conflict._replace(got=f"values from {low:.6g} to {high:.6g}", rule=RULE)
        return None

    with unobserved():
        return Reading(torch.stack(tensor.aminmax()), verdict)


# Declared meanings


def at_ports(function: str, side: str, ports: Sequence[Declared], monitor: Monitor) -> None:
    """Compare the tensors on one side of a call with the ranges of their declared meanings."""
    for each in ports:
        elements = each.stated.elements
        if not isinstance(elements, (ProbsType, LogprobsType, *LENGTHS)) or not has_values(each.tensor):
            continue
        if each.flow.traits & REPORTED:
            continue
        if isinstance(elements, LENGTHS):
            reading = _lengths(each, ports, side)
        elif not each.tensor.is_floating_point() or _needs_no_check(each):
            continue
        elif isinstance(elements, ProbsType):
            hint = "apply softmax or sigmoid, or correct the declaration"
            conflict = Conflict("is declared to hold probabilities, but does not", hint, "values from 0 to 1")
            reading = _range(each.tensor, -_ROUNDING, 1 + _ROUNDING, conflict)
        else:
            hint = "apply log_softmax, or correct the declaration"
            conflict = Conflict(
                "is declared to hold log-probabilities, but does not", hint, "no value above 0"
            )
            reading = _range(each.tensor, -_ANY, _ROUNDING, conflict)
        if reading:
            monitor.judge(reading, function, f"{side} {each.port!r}", each.flow)


def _needs_no_check(port: Declared) -> bool:
    """Tell whether the last port has checked the same values, or dropout has rightly scaled them up."""
    recent = [flow.operation for flow in islice(port.flow.history(), 8)]
    is_unchanged = recent[0] is None and port.flow.before is not None and port.flow.origin is not None
    return (
        is_unchanged and port.flow.known.elements is port.stated.elements
    ) or not families.DROPOUTS.isdisjoint(recent)


def _lengths(lengths: Declared, ports: Sequence[Declared], side: str) -> Reading | None:
    """Compare lengths with the sequence they are named after, or else with the longest that has none."""
    others = [
        each.port for each in ports if each is not lengths and isinstance(each.stated.elements, LENGTHS)
    ]
    sequences = [
        (each.flow.shape[at], each.port)
        for each in ports
        if each is not lengths and not any(is_named_for(other, each.port) for other in others)
        for at in each.stated.axes_of(AxisKind.Time) or each.flow.known.axes_of(AxisKind.Time)
    ]
    namesakes = [each for each in sequences if is_named_for(lengths.port, each[1])]
    # An argument such as `target_lengths` may describe a sequence that the function has yet to make.
    may_be_others = side == "input" and not namesakes and not stem_of(lengths.port) <= _ANY_SEQUENCE
    if not sequences or may_be_others or lengths.tensor.dtype not in INTEGERS:
        return None
    size, name = max(namesakes or sequences)
    hint = "shorten the lengths wherever the sequence is cut or subsampled"
    return _range(
        lengths.tensor, -_ANY, size, Conflict(f"goes past the time axis of {name!r}", hint, f"at most {size}")
    )


# Torch's functions


def at_binary_loss(operation: Operation, result: Flow, monitor: Monitor) -> None:
    """With logits, torch takes any target, and one outside 0 to 1 gives a loss with no lower bound."""
    if not result.shape and operation.argument(2, "weight") is None and has_values(operation.tensors[1]):
        conflict = Conflict(
            "is not a probability", "scale or map the labels to 0 and 1", "values from 0 to 1"
        )
        reading = _range(operation.tensors[1], -_ROUNDING, 1 + _ROUNDING, conflict)
        monitor.judge(reading, operation.name, "target", operation.operands[1])


def at_packing(operation: Operation, result: Flow, monitor: Monitor) -> None:
    """Torch does not compare the lengths with the time axis."""
    size = operation.shape[int(operation.argument(2, "batch_first"))]
    if not operation.position and has_values(operation.tensors[1]):
        hint = "shorten the lengths wherever the sequence is cut or subsampled"
        reading = _range(
            operation.tensors[1], 0, size, Conflict("goes past the time axis", hint, f"at most {size}")
        )
        monitor.judge(reading, operation.name, "lengths", operation.operands[1])


def at_ctc(operation: Operation, result: Flow, monitor: Monitor) -> None:
    """A target that holds the blank, or a label past the classes, gives a wrong loss and no error."""
    targets, lengths = operation.tensors[1], operation.argument(3, "target_lengths")
    if not has_values(targets) or (not isinstance(lengths, tuple | list) and not has_values(lengths)):
        return
    blank, classes = operation.argument(4, "blank", default=0), operation.shape[-1]
    with unobserved():
        wrong = torch.stack([targets == blank, (targets < 0) | (targets >= classes)])
        if targets.ndim == 2:
            lengths = torch.as_tensor(lengths).to(targets.device, non_blocking=targets.is_cuda).view(-1, 1)
            wrong &= torch.arange(targets.shape[1], device=targets.device) < lengths
        elif len(operation.shape) == 2:
            return
        numbers = wrong.flatten(1).sum(1)

    def verdict(blanks: int, others: int) -> Conflict | None:
        problem = f"holds the blank, {blank}" if blanks else f"holds labels outside the {classes} classes"
        hint = "give the blank a class of its own, which no label has"
        return (
            Conflict(problem, hint, got=f"{blanks or others} such labels", rule=RULE)
            if blanks or others
            else None
        )

    monitor.judge(Reading(numbers, verdict), operation.name, "targets", operation.operands[1])


INDEXING = families.CLASS_LOSSES | families.named(
    "embedding embedding_bag one_hot gather index_select scatter scatter_add index_add getitem setitem"
)


def before_indexing(operation: Operation, monitor: Monitor) -> None:
    """Name an index that is out of range. This waits for the device, whose kernel would only assert."""
    for indices, size, what in _indices(operation):
        flow = operation.flow_of(indices)
        if flow is None or indices.dtype not in (torch.int64, torch.int32) or not has_values(indices):
            continue
        if flow.traits & LEARNED and what == "entries":
            continue  # It comes from `argmax` or `topk`, as for each expert of each layer.
        with unobserved():
            if operation.name in families.CLASS_LOSSES:
                indices = indices.masked_fill(
                    indices == operation.argument(4, "ignore_index", default=-100), 0
                )
            low, high = torch.stack(indices.aminmax()).tolist()
        least = -size if operation.name in ("getitem", "setitem") else 0
        if low < least or high >= size:
            conflict = Conflict(
                f"holds {high if high >= size else low}, but there are only {size} {what}",
                _HINTS[what],
                f"values from 0 to {size - 1}",
                f"{shown(flow)}, with values from {low} to {high}",
                RULE,
            )
            monitor.report_at(operation, conflict, "target" if what == "classes" else "index", flow)


def before_binary_loss(operation: Operation, monitor: Monitor) -> None:
    """Name a value that `binary_cross_entropy` refuses. Its kernel, too, would only assert."""
    hints = "use binary_cross_entropy_with_logits", "scale or map the labels to 0 and 1"
    for at, port in enumerate(["input", "target"]):
        flow, tensor = operation.operands[at], operation.tensors[at]
        if has_values(tensor):
            reading = _range(tensor, 0, 1, Conflict("is not a probability", hints[at], "values from 0 to 1"))
            if conflict := reading.verdict(*reading.numbers.tolist()):
                monitor.report_at(operation, conflict, port, flow)


_HINTS = {
    "rows": "make the embedding as large as the vocabulary or the longest sequence, and never look up -100",
    "classes": "number the labels from 0, give the model an output for each, and set ignore_index",
    "entries": "clamp or mask the indices, such as those of padding, before they are used",
}


def _indices(operation: Operation) -> Iterator[tuple[Tensor, int, str]]:
    """Yield each tensor of indices, with the size that it must stay below and a word for what it counts."""
    name, tensors, shape = operation.name, operation.tensors, operation.shape
    if name == "one_hot":
        if (classes := operation.argument(1, "num_classes", default=-1)) > 0:
            yield tensors[0], classes, "classes"
    elif len(tensors) < 2 or (not shape and name != "embedding"):
        return
    elif name.startswith("embedding"):
        at = int(tensors[0].is_floating_point())  # `torch.embedding` takes the table first.
        yield tensors[at], operation.operands[1 - at].shape[0], "rows"
    elif name in families.CLASS_LOSSES:
        yield tensors[1], shape[min(1, len(shape) - 1)], "classes"
    elif name in ("getitem", "setitem"):
        given = operation.args[1]
        for size, part in zip(shape, given if isinstance(given, tuple) else (given,), strict=False):
            if part is None or part is ... or getattr(part, "dtype", None) is torch.bool:
                break
            if isinstance(part, Tensor):
                yield part, size, "entries"
    else:
        yield tensors[1], shape[operation.argument(1, "dim")], "entries"
