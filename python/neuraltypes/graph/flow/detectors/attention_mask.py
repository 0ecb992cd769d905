"""The rule "attention mask": a mask is applied in a way that masks nothing."""

import weakref
from dataclasses import dataclass, replace
from itertools import islice

import torch
from torch import Tensor

from neuraltypes.graph.flow.detectors.alarms import (
    NO_CONFLICT,
    Conflict,
    Monitor,
    Reading,
    Suspicion,
    has_values,
    is_on_cpu,
    shown,
)
from neuraltypes.graph.flow.tracking import families
from neuraltypes.graph.flow.tracking.flows import LEARNED, Flow
from neuraltypes.graph.flow.tracking.known_types import Shape
from neuraltypes.graph.flow.tracking.operations import Operation
from neuraltypes.torch_internals.autograd_engine import unobserved
from neuraltypes.types.elements import MaskType, ProbsType

RULE = "attention mask"
_MASKS = {
    "scaled_dot_product_attention": {"attn_mask": (3, "True where a position may attend")},
    "multi_head_attention_forward": {
        "key_padding_mask": (14, "True at the padding"),
        "attn_mask": (16, "True where a position may not attend"),
    },
}
"""The position of each mask among the arguments, and what a boolean one means there."""
_CARRIES = (
    families.VIEWS
    | families.CASTS
    | families.DUPLICATES
    | families.DROPOUTS
    | families.SCALINGS
    | families.CLAMPS
)
_MASKS_AGAIN = families.SUMS | families.CHOICES
_INVERTED = "is inverted: it hides the tokens or the past, and leaves the padding or the future"
_ZEROES = "sets scores to 0, and the softmax still gives them weight"
_NEGATE = "negate the mask"
_MASKED_FILL = "scores.masked_fill(mask == 0, -inf)"
_HIDDEN = -1e3
"""Adding less than this to a score hides it."""
_ZEROS = families.named("zeros zeros_like new_zeros")
_NO_MASKS = families.named("eye bernoulli isnan isinf isfinite")
"""These make a bias towards each position itself, drop keys out, or clean the scores."""


def _compact(mask: Tensor) -> Tensor:
    """Return each entry of an expanded mask once."""
    return mask[tuple(slice(None) if stride else slice(1) for stride in mask.stride())]


def _zeros_and_ones(mask: Tensor, conflict: Conflict) -> Reading | None:
    """Return a reading that gives `conflict` if the mask has both zeros and ones, and nothing else."""
    if not has_values(mask) or mask.is_complex():
        return None
    with unobserved():
        mask = _compact(mask)
        least, most = mask.aminmax()
        if is_on_cpu(mask) and (least.item(), most.item()) != (0, 1):
            return None
        numbers = torch.stack([least == 0, most == 1, ((mask == 0) | (mask == 1)).all()])
    return Reading(numbers, lambda *signs: conflict if all(signs) else None)


def _too_small(mask: Tensor, is_known_mask: bool, hint: str, got: str | None) -> Reading | None:
    """Return a reading that gives a conflict if an additive mask has only 0 and one value from -1 to 1.

    A position bias may have such values too, so the tensor must have the pattern of a mask as well.
    """
    with unobserved():
        mask = _compact(mask)
        least, most = (each.float() for each in mask.aminmax())
        if is_on_cpu(mask) and not 0 < most.item() - least.item() <= 1:
            return None
        is_set = mask != 0
        fits = ((mask == least + most) == is_set).all()
        if not is_known_mask:
            fits &= _has_the_pattern_of_a_mask(is_set.squeeze())
        numbers = torch.stack([least, most, fits.float()])

    def verdict(least: float, most: float, fits: float) -> Conflict | None:
        if not (fits and least * most == 0 and 0 < most - least <= 1):
            return None
        values = "zeros and ones" if most == 1 else f"0 and {least + most:.3g}"
        return Conflict(
            f"holds {values}, which are added to the scores and mask nothing", hint, got=got, rule=RULE
        )

    return Reading(numbers, verdict)


def _has_the_pattern_of_a_mask(is_set: Tensor) -> Tensor:
    """Tell whether a bool tensor is a causal mask, a padding mask, or both.

    Neighbourhoods, segments, graphs and global tokens are all in use as biases, so these do not count.
    """
    found = is_set.new_zeros(())
    if is_set.ndim < 2:
        return found
    for rows in is_set[..., 1:], is_set.mT[..., 1:]:  # The first token is often special.
        rises, falls = (rows[..., 1:] > rows[..., :-1]).any(), (rows[..., 1:] < rows[..., :-1]).any()
        found |= (rises ^ falls) & (rows != rows.flatten(0, -2)[0]).any()
    if is_set.shape[-2] == is_set.shape[-1]:  # It may be causal within a window or a document.
        allowed = is_set != is_set[..., :1, -1:]
        found |= ~allowed.triu(1).any() & allowed.diagonal(0, -2, -1).any() & allowed.tril(-1).any()
    return found


def _inverted(mask: Tensor, hides: bool, conflict: Conflict) -> Reading | None:
    """Return a reading that gives `conflict` if a causal or padding mask is inverted.

    Each row of such a mask hides a prefix of the keys, and the last query of some sample has no key left.
    Left padding also hides a prefix, but leaves that query a key. `hides` is the value that hides a key.
    """
    if not has_values(mask) or mask.dtype is not torch.bool or mask.ndim < 2 or mask.shape[-1] < 3:
        return None
    with unobserved():
        mask = _compact(mask)
        hides_first = (mask[..., 0] == hides).all()
        if is_on_cpu(mask) and not hides_first:
            return None
        hidden, last = mask if hides else ~mask, mask[..., -1] == hides
        are_runs = (hidden[..., 1:] <= hidden[..., :-1]).all()
        is_blind = (last if mask.ndim == 2 else last[..., -1]).any()
        numbers = torch.stack([hides_first, are_runs, is_blind, ~last.all()])
    return Reading(numbers, lambda *signs: conflict if all(signs) else None)


def _added(mask: Tensor, is_known_mask: bool, hint: str, got: str | None = None) -> Reading | None:
    """Return a reading of a mask that is added to scores: it may hide nothing, or the wrong positions."""
    if not has_values(mask) or mask.is_complex():
        return None
    idle = _too_small(mask, is_known_mask, hint, got)
    if not mask.is_floating_point():
        return idle
    with unobserved():
        inverted = _inverted(_compact(mask) < _HIDDEN, True, Conflict(_INVERTED, _NEGATE, got=got, rule=RULE))
        if idle is None or inverted is None:
            return idle or inverted
        numbers, cut = torch.cat([idle.numbers, inverted.numbers]), len(idle.numbers)
    return Reading(numbers, lambda *signs: idle.verdict(*signs[:cut]) or inverted.verdict(*signs[cut:]))


def at_attention(operation: Operation, result: Flow, monitor: Monitor) -> None:
    for port, (position, meaning) in _MASKS[operation.name].items():
        mask = operation.argument(position, port)
        flow = operation.flow_of(mask)
        if flow is None or mask.requires_grad or operation.position:
            continue
        hint = f"pass a bool mask that is {meaning}, or a float mask of 0 and -inf"
        if mask.is_floating_point():
            reading = _added(mask, port == "key_padding_mask" or _is_declared(flow), hint)
        else:
            hides = operation.name == "multi_head_attention_forward"
            reading = _inverted(mask, hides, Conflict(_INVERTED, hint, rule=RULE))
        if reading:
            monitor.judge(reading, operation.name, port, flow)


def at_arithmetic(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect a mask of zeros and ones that is added to scores, or that they are multiplied by."""
    name, flows = operation.name, operation.operands
    if len(flows) < 2 or len(result.shape) < 2 or flows[0].traits & flows[1].traits & LEARNED:
        return None
    at = 0 if name == "baddbmm" or flows[1].traits & LEARNED else 1
    if not result.traits & LEARNED and name != "baddbmm":
        at = int(_are_scores(flows[0]))
    mask = flows[at]
    if not mask.shape or not (name == "baddbmm" or _are_scores(flows[1 - at])) or not _may_be_a_mask(mask):
        return None
    if name == "mul":
        reading = _zeros_and_ones(
            operation.tensors[at], Conflict(_ZEROES, _MASKED_FILL, got=shown(mask), rule=RULE)
        )
    else:
        reading = _added(operation.tensors[at], _is_declared(mask), _MASKED_FILL, shown(mask))
    return reading and _Unmasked(
        monitor.alarm(operation, NO_CONFLICT, "mask", mask), name != "mul", mask.shape, reading=reading
    )


def at_filling(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect scores that are masked with a value which hides nothing, or by a mask that is inverted."""
    name, flows, hides = operation.name, operation.operands, True
    if name == "tril":
        scores, mask, value = flows[0], result, 0
    elif name == "where" and len(flows) == 3 and flows[2].operation in _ZEROS:
        mask, scores, value, hides = *flows[:2], 0, False
    elif len(flows) != 2:
        return None
    elif name == "where":
        hides = not isinstance(operation.argument(1, "input"), Tensor)
        (mask, scores), value = flows, operation.argument(1 if hides else 2, "other")
    else:
        (scores, mask), value = flows, operation.argument(2, "value")
    if not isinstance(value, int | float) or len(result.shape) < 2 or not _are_scores(scores):
        return None
    condition = None if name == "tril" else operation.tensors[flows.index(mask)]
    if condition is not None and (condition.dtype is not torch.bool or not _may_be_a_mask(mask)):
        return None
    if condition is None or value >= -1:
        problem = f"sets the masked scores to {value}, and the softmax still gives them weight"
        conflict = Conflict(problem, "fill them with -inf, or with torch.finfo(scores.dtype).min", rule=RULE)
        return _Unmasked(monitor.alarm(operation, conflict), False, mask.shape)
    conflict = Conflict(_INVERTED, _NEGATE, got=shown(mask), rule=RULE)
    reading = _inverted(condition, hides, conflict)
    return reading and _Unmasked(
        monitor.alarm(operation, NO_CONFLICT, "mask", mask), False, mask.shape, reading=reading
    )


def at_copying_fill(operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
    """Suspect a `masked_fill` that was meant to work in place."""
    scores = operation.operands[0]
    if operation.result is operation.tensors[0] or scores.suspicions or not _are_scores(scores):
        return None
    problem = "gives masked scores that are thrown away, and the softmax takes the unmasked ones"
    conflict = Conflict(problem, "assign the result, or use masked_fill_", rule=RULE)
    discarded = _Discarded(monitor.alarm(operation, conflict), weakref.ref(operation.result))
    scores.suspicions = (discarded,)
    return _Used(discarded.alarm, discarded)


@dataclass(eq=False)
class _Discarded(Suspicion):
    """Follows the unmasked scores. It is a bug if they reach a softmax after the masked ones were freed."""

    masked: weakref.ref[Tensor]

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        if operation.name == "softmax" and self.masked() is None:
            self.confirm(monitor)
        return self if operation.name in _CARRIES else None


@dataclass(eq=False)
class _Used(Suspicion):
    """Follows the masked scores. Any use of them clears the `_Discarded` on the unmasked ones."""

    cleared: Suspicion

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> None:
        self.cleared.alarm = None


def _is_declared(flow: Flow) -> bool:
    return isinstance(flow.known.elements, MaskType)


def _may_be_a_mask(flow: Flow) -> bool:
    """A tensor that depends on a parameter is a bias or a threshold, and not a mask."""
    return not flow.traits & LEARNED and _NO_MASKS.isdisjoint(
        each.operation for each in islice(flow.history(), 4)
    )


def _are_scores(flow: Flow) -> bool:
    """Tell whether a tensor may be attention scores. For most arithmetic, this saves reading values."""
    for earlier in islice(flow.history(), 16):
        name = earlier.operation
        if name in families.PRODUCTS or name == "sum":
            return True
        if name == "linear":  # Additive attention gives one score for each position.
            return earlier.shape[-1:] == (1,)
        if name is not None and name not in _CARRIES and name not in _MASKS_AGAIN and name != "tanh":
            break
    return False


@dataclass(eq=False)
class _Unmasked(Suspicion):
    """It is a bug if the softmax of these scores weighs values, with no other mask in between."""

    is_added: bool
    mask: Shape
    is_normalised: bool = False

    def follow(self, operation: Operation, result: Flow, monitor: Monitor) -> Suspicion | None:
        name = operation.name
        others = [flow for flow in operation.operands if self not in flow.suspicions and flow.shape]
        if self.is_normalised:
            if name in families.PRODUCTS or (name == "mul" and any(each.traits & LEARNED for each in others)):
                self.confirm(monitor)
                return None
            return self if (name in _CARRIES or name == "getitem") and not others else None
        if isinstance(result.known.elements, ProbsType):
            # A mask that is the same for all keys only blanks out the queries of the padding.
            keys = [at - len(result.shape) for at in result.known.normalised_axes]
            tells_keys_apart = any(-at <= len(self.mask) and self.mask[at] > 1 for at in keys)
            return replace(self, is_normalised=True) if tells_keys_apart else None
        if name in families.SCALINGS and (others or _is_negative(operation.argument(1))):
            return self if self.is_added else None
        if name == "squeeze" and self.mask[-1:] == (1,) and len(result.shape) < len(operation.shape):
            return replace(self, mask=self.mask[:-1])
        # `scores * mask - 1e9 * (1 - mask)` is sound. But a second mask does not repair an added one.
        return self if name in _CARRIES or name == "exp" or (self.is_added and name in _MASKS_AGAIN) else None


def _is_negative(factor: object) -> bool:
    return isinstance(factor, int | float) and factor < 0
