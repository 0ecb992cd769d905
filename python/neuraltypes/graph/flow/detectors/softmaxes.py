"""Softmaxes and sigmoids that only their later use shows to be wrong, as in a loss that is written out."""

from dataclasses import dataclass

import torch

from neuraltypes.graph.flow.detectors import loss_input, scrambled_axes
from neuraltypes.graph.flow.detectors.alarms import Conflict, Monitor, Reading, Suspicion, has_values
from neuraltypes.graph.flow.places import user_location
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.elementwise import normalised_axis
from neuraltypes.graph.flow.tracking.flows import LEARNED, LOGARITHM, Flow
from neuraltypes.graph.flow.tracking.known_types import Origin
from neuraltypes.graph.flow.tracking.layers import summed_axes
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.torch_internals.autograd_engine import unobserved
from neuraltypes.types.elements import LogprobsType, ProbsType

_SAME_LAYOUT = families.CASTS | families.DUPLICATES | families.DROPOUTS

# Applied twice


def at_normalisation(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect a softmax or a sigmoid of probabilities."""
    if operation.name != "logsumexp":
        result.location = user_location()
    flow = operation.operands[0]
    if not isinstance(flow.known.elements, ProbsType):
        return None
    conflict = Conflict(
        "holds probabilities, not logits, so the loss gets scores that were normalised twice",
        "pass the logits, and remove the earlier softmax or sigmoid",
        rule=loss_input.RULE,
    )
    is_repeated = bool(flow.known.normalised_axes) != (operation.name in families.SIGMOIDS)
    return _NormalisedTwice(monitor.alarm(operation, conflict, "input", flow), is_repeated)


@dataclass(eq=False)
class _NormalisedTwice(Suspicion):
    """It is a bug on the way to a loss. In a target, or as the weights of experts, it may be meant."""

    is_repeated: bool
    """Whether it is the same function twice. A softmax of sigmoids is only a bug in a likelihood."""

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        name, flows = operation.name, operation.operands
        if name in families.LAYERS or name == "detach":
            return None
        if name in loss_input.TAKES:
            if self in flows[0].suspicions:
                self.confirm(monitor)
            return None
        for tensor, flow in zip(operation.tensors, flows, strict=True):
            is_other = self not in flow.suspicions and not isinstance(flow.known.elements, ProbsType)
            is_weighed = name == "mul" and len(flow.shape) > 2 and flows[0].shape != flows[-1].shape
            if is_other and flow.shape and (tensor.requires_grad or is_weighed):
                return None
        is_likelihood = result.traits & LOGARITHM
        if name in families.LOSSES or not result.shape or (name == "gather" and is_likelihood):
            if operation.result.requires_grad and (self.is_repeated or is_likelihood):
                self.confirm(monitor)
            return None
        return self


# Along the wrong axis


def at_scores_of_classes(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect a softmax along the data, of a tensor that has a layer's outputs along another axis."""
    axes, over = result.known.axes, normalised_axis(operation)
    classes = [at for at, axis in enumerate(axes) if axis.origin is Origin.FEATURES and result.shape[at] > 1]
    if over is None or not axes[over].identity or len(classes) != 1 or result.known.is_named:
        return None
    conflict = loss_input.normalised_elsewhere(over, classes[0])
    return _AcrossData(monitor.alarm(operation, conflict, "output", result), over, classes[0])


@dataclass(eq=False)
class _AcrossData(Suspicion):
    """It is a bug if labels pick among the layer's outputs. Pooling and span prediction do not."""

    over: int
    classes: int

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        name, flows = operation.name, operation.operands
        if len(flows) == 1 and name in families.POINTWISE:
            return self
        ours = next(flow for flow in flows if self in flow.suspicions)
        if not isinstance(ours.known.elements, LogprobsType) or flows[-1] is flows[0]:
            return None
        if name in ("gather", "take_along_dim"):
            if operation.dims(1 if name == "gather" else 2, "dim") == [self.classes]:
                self.confirm(monitor)
        elif name == "getitem":
            if self.classes == 1 and scrambled_axes.picks_from_each_row(operation):
                self.confirm(monitor)
        elif name == "mul":
            labels = operation.tensors[flows[0] is ours]
            if labels.shape == ours.shape and has_values(labels) and not labels.requires_grad:
                self.reading = self._are_one_hot(labels)
                self.confirm(monitor)
        return None

    def _are_one_hot(self, labels: torch.Tensor) -> Reading:
        conflict = loss_input.normalised_elsewhere(self.over, self.classes)
        with unobserved():
            shares = [loss_input.share_of_distributions(labels, at) for at in (self.over, self.classes)]
            return Reading(torch.stack(shares), lambda over, own: conflict if over < own == 1 else None)


def at_scores_of_attention(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect the softmax of a product of a sequence with itself, or of each step's heads with themselves."""
    flow = operation.operands[0]
    if len(flow.shape) < 3 or not flow.shape[-2] == flow.shape[-1] > 1:
        return None
    *others, queries, keys = flow.known.axes
    if queries.identity and queries.identity == keys.identity:
        conflict = Conflict(
            "is not normalised along the keys, which the weights are then summed over",
            "give the softmax the axis of the keys, which is usually dim=-1",
        )
        return _Weights(
            monitor.alarm(operation, conflict, "input", flow), keys.identity, is_always_wrong=False
        )
    if flow.traits & LEARNED and scrambled_axes.has_heads_last((*others, queries, keys)):
        alarm = monitor.alarm(operation, scrambled_axes.HEADS_LAST, "input", flow)
        return _Weights(alarm, others[1].identity, is_always_wrong=True)
    return None


@dataclass(eq=False)
class _Weights(Suspicion):
    """Follows attention weights until they multiply the values. Slot attention renormalises them first."""

    steps: int
    """The identity of the sequence's axis."""
    is_always_wrong: bool

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        name = operation.name
        if name in families.PRODUCTS and len(operation.operands) == 2:
            weights, values = operation.operands[:: 1 if self in operation.operands[0].suspicions else -1]
            if not any(axis.identity == self.steps for axis in values.known.axes):
                return None  # Talking heads mix the weights with each other.
            is_summed = set(weights.known.normalised_axes) & set(summed_axes(operation, weights))
            if self.is_always_wrong or not is_summed:
                self.confirm(monitor)
        return self if name in _SAME_LAYOUT else None
